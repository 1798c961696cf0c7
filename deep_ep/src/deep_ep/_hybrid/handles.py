"""HybridEP's handles. The fields that describe its own kernels are None."""

import torch
from torch import Tensor

from deep_ep._hybrid.routing import Routing
from deep_ep._v1.handles import TupleHandle
from tokenyard._drop_in import DropInGroup


class HybridHandle(TupleHandle):
    _private = None

    def __init__(self, group: DropInGroup, routing: Routing, rows: int) -> None:
        super().__init__(group)
        self._routing, self._rows = routing, rows


class PermutedHandle(HybridHandle):
    _FIELDS = (*10 * ["_private"], "_overflow")
    _alignment: int
    _counts: Tensor

    @property
    def _overflow(self) -> Tensor:
        dropped = self._received_plan().dropped
        return self._routing.ids.new_zeros(1) if dropped is None else dropped.clamp(max=1)


class CompactHandle(HybridHandle):
    _FIELDS = (*3 * ["_private"], "_count", "_local_map", *2 * ["_private"])
    _local: Routing
    """The rows' local experts."""
    _in_island: Routing
    """The same, numbered among all the experts of this rank's island."""

    @property
    def _count(self) -> Tensor:
        return self._received_plan().source_counts.sum(0, keepdim=True, dtype=torch.int32)

    @property
    def _local_map(self) -> Tensor:
        return self._local.spread(None)[0]

    def _number_experts(self, local_ids: Tensor) -> None:
        group = self._group
        island, local = group.island_of[group.rank], self._routing.experts // group.ranks
        first = group.island_of[: group.rank].count(island) * local
        ids = torch.where(local_ids < 0, local_ids, local_ids + first)
        self._local = Routing(local_ids, local)
        self._in_island = Routing(ids, group.island_of.count(island) * local)
