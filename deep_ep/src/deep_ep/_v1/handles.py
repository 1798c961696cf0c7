"""V1's handles, and what V2's has in common with them.

Dispatch and combine need only the plan. DeepEP's fields are worked out from it when they are read,
which keeps kernels off the hot path. None is kept, since replaying a graph changes the plan.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tokenyard
from deep_ep._common.checks import UsageError
from deep_ep.utils.event import EventHandle


class Handle:
    def __init__(self, group: tokenyard.Group) -> None:
        self._group = group
        self._plan: tokenyard.Plan | None = None
        self._rows = 0
        self._ready: EventHandle | None = None

    def _land(self, routed: tokenyard.Routed, ready: EventHandle | None) -> None:
        self._plan, self._rows, self._ready = routed.plan, routed.rows.shape[0], ready

    def _landed(self) -> tokenyard.Plan:
        if self._plan is None:
            raise UsageError("the handle's dispatch has not been received: call its hook first")
        return self._plan

    def _readable(self) -> tokenyard.Plan:
        """In DeepEP, a field may be picked up before the wait for its dispatch, and used after."""
        if self._ready is not None:
            self._ready._hold_back_unless_awaited()
        return self._landed()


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

    def __init__(self, group: tokenyard.Group, in_rank: Tensor, num_sms: int) -> None:
        super().__init__(group)
        self._in_rank = in_rank
        self._num_sms = num_sms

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


WorkOut = Callable[["LowLatencyHandle"], Tensor]


class LowLatencyHandle(TupleHandle):
    _FIELDS = ("_source_tokens", "_ranges", "_max_tokens", "_hidden", "_num_experts")

    def __init__(
        self, group: tokenyard.Group, topk_idx: Tensor, shape: torch.Size, num_experts: int
    ) -> None:
        super().__init__(group)
        self._topk_idx = topk_idx
        self._topk_version = version_of(topk_idx)
        self._shape = shape
        self._max_tokens, self._hidden = shape[1] // group.ranks, shape[2]
        self._num_experts = num_experts
        self._promised: dict[WorkOut, Tensor] = {}

    def _land(self, routed: tokenyard.Routed, ready: EventHandle | None) -> None:
        super()._land(routed, ready)
        while self._promised:
            work_out, field = self._promised.popitem()
            field.copy_(work_out(self))

    def _field(self, work_out: WorkOut, columns: int, dtype: torch.dtype) -> Tensor:
        """A field that is picked up before the hook is filled in by the hook."""
        if self._plan is not None:
            return work_out(self)
        field = self._topk_idx.new_empty((self._shape[0], columns), dtype=dtype)
        return self._promised.setdefault(work_out, field)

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


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
