"""V1's handles.

Dispatch and combine need only the plan. DeepEP's fields are computed from it when they are read,
which keeps kernels off the hot path. None is kept, since replaying a graph changes the plan.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tokenyard
from deep_ep._common.dispatch import Handle, version_of
from deep_ep._common.events import EventHandle, current_raw_stream
from tokenyard._drop_in import DropInGroup


class TupleHandle(Handle, Sequence[Any]):
    """Reads like the tuple that DeepEP returns."""

    _FIELDS: tuple[str, ...]

    def __len__(self) -> int:
        return len(self._FIELDS)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return tuple(getattr(self, name) for name in self._FIELDS[index])
        return getattr(self, self._FIELDS[index])


class NormalHandle(TupleHandle):
    _FIELDS: tuple[str, ...] = (
        "_prefixes", "_channels", "_channels", "_source_tokens", "_in_rank", "_queues",
    )  # fmt: skip

    def __init__(self, group: DropInGroup, in_rank: Tensor, num_sms: int) -> None:
        super().__init__(group)
        self._in_rank = in_rank
        self._num_sms = num_sms
        self._callers_stream = current_raw_stream(group.device)
        """The plan's memory may belong to it, so only its wait for a combine frees that safely."""

    @property
    def _prefix(self) -> Tensor:
        return self._readable().source_counts.cumsum(0, dtype=torch.int32)

    @property
    def _prefixes(self) -> Tensor:
        return self._prefix.unsqueeze(1).repeat(1, self._group.ranks)

    @property
    def _source_tokens(self) -> Tensor:
        return self._readable().origins[:, 1].clone(memory_format=torch.contiguous_format)

    # DeepEP's private fields, which describe queues that Tokenyard does not have.

    @property
    def _channels(self) -> Tensor:
        return self._in_rank.new_zeros((self._group.ranks, self._num_sms // 2), dtype=torch.int32)

    @property
    def _queues(self) -> Tensor:
        return torch.zeros_like(self._in_rank, dtype=torch.int32)


class InternodeHandle(NormalHandle):
    _FIELDS = ("_in_rank", *5 * ["_channels"], "_prefix", "_source_tokens", "_queues", "_queues")


Compute = Callable[["LowLatencyHandle"], Tensor]


class LowLatencyHandle(TupleHandle):
    _FIELDS = ("_source_tokens", "_ranges", "_max_tokens", "_hidden", "_num_experts")

    def __init__(
        self, group: DropInGroup, topk_idx: Tensor, shape: torch.Size, num_experts: int
    ) -> None:
        super().__init__(group)
        self._topk_idx = topk_idx
        self._topk_version = version_of(topk_idx)
        self._shape = shape
        self._max_tokens, self._hidden = shape[1] // group.ranks, shape[2]
        self._num_experts = num_experts
        self._deferred: dict[Compute, Tensor] = {}

    def _set_plan(self, routed: tokenyard.Routed, ready: EventHandle | None) -> None:
        super()._set_plan(routed, ready)
        while self._deferred:
            compute, field = self._deferred.popitem()
            field.copy_(compute(self))

    def _field(self, compute: Compute, columns: int, dtype: torch.dtype) -> Tensor:
        """A field that is read before the hook has run is filled in by the hook."""
        if self._plan is not None:
            return compute(self)
        field = self._topk_idx.new_empty((self._shape[0], columns), dtype=dtype)
        return self._deferred.setdefault(compute, field)

    def _was_routed_by(self, topk_idx: Tensor) -> bool:
        """As far as the host can tell."""
        known = self._topk_idx
        same = topk_idx is known or topk_idx.is_set_to(known)
        return same and version_of(topk_idx) == self._topk_version

    @property
    def _source_tokens(self) -> Tensor:
        return self._field(LowLatencyHandle._find_tokens, self._shape[1], torch.int32)

    @property
    def _ranges(self) -> Tensor:
        return self._field(LowLatencyHandle._find_ranges, self._group.ranks, torch.int64)

    def _origins(self, column: int) -> Tensor:
        return self._readable().origins[:, column].view(self._shape[:2])

    def _find_tokens(self) -> Tensor:
        return self._origins(1).clone(memory_format=torch.contiguous_format)

    def _find_ranges(self) -> Tensor:
        """For each expert and source, the first row in the upper half and the count below."""
        sources = self._origins(0).long() + 1  # empty rows go to a column of their own
        counts = sources.new_zeros((len(sources), self._group.ranks + 1))
        counts = counts.scatter_add_(1, sources, torch.ones_like(sources))[:, 1:]
        return ((counts.cumsum(1) - counts) << 32) + counts
