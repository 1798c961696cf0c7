"""A dispatch of opaque rows, as V1's normal mode and V2 both make it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import tokenyard
from deep_ep._common.checks import check_not_capturing, matrix, require
from tokenyard._drop_in import counts_of

Rows = Tensor | tuple[Tensor, Tensor]
"""Rows alone, or with their scales."""

_NATIVE = (torch.bfloat16, torch.float16, torch.float32)


class Payload:
    """The `x` of a dispatch. A dtype that Tokenyard does not know travels as one that it does."""

    __slots__ = ("_given", "device", "hidden", "rows", "scales", "tokens")

    def __init__(self, x: Rows) -> None:
        paired = isinstance(x, tuple | list)
        require(not paired or len(x) == 2, "x must be a tensor, or a pair of rows and scales")
        rows = matrix("x", x[0] if paired else x)
        scales = matrix("the scales in x", x[1]) if paired and x[1] is not None else None
        self._given = rows.dtype, None if scales is None else scales.dtype
        self.device = rows.device
        self.tokens, columns = rows.shape
        self.hidden = columns * ((rows.itemsize + 1) // 2)
        """The bfloat16 elements that hold a row, both going out and coming back."""
        known = rows.dtype in _NATIVE or (rows.itemsize == 1 and rows.dtype != torch.bool)
        self.rows = rows if known else rows.view(torch.uint8)
        unsigned = scales is not None and scales.dtype == torch.uint32
        self.scales = scales.view(torch.int32) if scales is not None and unsigned else scales

    def as_given(self, routed: tokenyard.Routed) -> Rows:
        dtype, scale_dtype = self._given
        rows, scales = routed.rows, routed.scales
        if rows.dtype != dtype:
            rows = rows.view(dtype)
        if scales is None or scale_dtype is None:
            return rows
        return rows, scales if scales.dtype == scale_dtype else scales.view(scale_dtype)


class Arrival(NamedTuple):
    """Ids and weights are tensors of their own, where Tokenyard's may be views of the plan's
    memory: callers return them from autograd functions and custom operators, which forbid aliases.
    """

    x: Rows
    ids: Tensor | None
    weights: Tensor | None
    routed: tokenyard.Routed
    counts: tokenyard.Counts | None
    """If the host waited for them."""

    def memories(self) -> tuple[tokenyard.Routed, Tensor | None, Tensor | None]:
        return self.routed, self.ids, self.weights


def _detached(weights: Tensor | None) -> Tensor | None:
    """The plan keeps its weights. Were that very tensor returned from an autograd function that
    keeps the handle, each would hold the other for ever."""
    return None if weights is None else weights.detach()


class Transfer:
    """One dispatch. `finish` makes it whole, unless `start` has already sent its first half.

    Args:
        capacity: the rows of the output, or None for the host to wait for the exact number.
        ids_like: [tokens, top_k], if local expert ids are wanted in layout "rank".
        route: the arguments of `Group.dispatch` that say where rows go.
    """

    def __init__(
        self,
        group: tokenyard.Group,
        payload: Payload,
        weights: Tensor | None,
        capacity: int | None,
        ids_like: Tensor | None = None,
        column_major: bool = False,
        **route: Any,
    ) -> None:
        if capacity is None:
            advice = "pass num_worst_tokens to a Buffer, and do_cpu_sync=False to the others"
            check_not_capturing(group.device, "make the host wait for the counts", advice)
        self._group = group
        self._payload = payload
        self._weights = weights
        self._capacity = capacity
        self._ids_like = ids_like
        self._column_major = bool(column_major) and payload.scales is not None
        self._replays = "replay" in route
        self._source: dict[str, Any] = route | {
            "x": payload.rows,
            "scales": payload.scales,
            "topk_weights": weights,
        }
        self._pending: tokenyard.PendingDispatch | None = None
        self._counts: tokenyard.Counts | None = None

    def start(self) -> tokenyard.PendingDispatch:
        if self._pending is None:
            self._pending = self._group.dispatch_send(lend=True, **self._source)
        return self._pending

    def count(self) -> int:
        """The rows of the output."""
        if self._capacity is None:
            self._counts = self.start().counts()
            self._capacity = self._counts.rows
        return self._capacity

    def finish(self) -> Arrival:
        if self._capacity is None and self._pending is None:
            return self._wait_within_one_call()
        rows = self.count()
        out = self._labels(rows)
        target: dict[str, Any] = {
            "capacity": None if self._replays else rows,
            "column_major_scales": self._column_major,
            "out": out,
        }
        if self._pending is None:
            routed = self._group.dispatch(**self._source, **target)
        else:
            routed = self._pending.receive(**target)
        weights = _detached(out.weights)
        return Arrival(self._payload.as_given(routed), out.ids, weights, routed, self._counts)

    def _wait_within_one_call(self) -> Arrival:
        """The GPU idles from the counts to the receive half, so no Python runs in between."""
        routed = self._group.dispatch(**self._source, column_major_scales=self._column_major)
        ids = None if self._ids_like is None else routed.ids
        weights = _detached(routed.weights)
        return Arrival(self._payload.as_given(routed), ids, weights, routed, counts_of(routed))

    def _labels(self, rows: int) -> tokenyard.Outputs:
        like = self._ids_like
        shape = (rows,) if like is None else (rows, like.shape[1])
        ids = None
        if like is not None:
            ids = like.new_empty(shape, dtype=None if like.dtype is torch.int32 else torch.int64)
        if self._weights is None:
            return tokenyard.Outputs(ids=ids)
        weights = torch.empty(shape, dtype=torch.float32, device=self._group.device)
        return tokenyard.Outputs(ids=ids, weights=weights)
