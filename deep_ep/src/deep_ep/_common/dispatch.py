"""What V1's normal mode and V2 share: a dispatch of opaque rows, and the base of its handle."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import tokenyard
from deep_ep._common.checks import UsageError, check_not_capturing, matrix, require
from deep_ep._common.events import EventHandle
from tokenyard._drop_in import DropInGroup, Tokens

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
    x: Rows
    routed: tokenyard.Routed
    ids: Tensor | None
    weights: Tensor | None
    tokens: int
    """The number that came, if the host waited for the counts."""


def check_may_wait(device: torch.device, advice: str) -> None:
    check_not_capturing(device, "make the host wait for the counts", advice)


def dispatch(
    group: DropInGroup,
    payload: Payload,
    source: Tokens,
    capacity: int | None,
    labelled: bool,
    column_major: bool = False,
    sent: Any = None,
) -> Arrival:
    """`DropInGroup.dispatch_packed`, in the dtypes that the payload had."""
    column_major = column_major and payload.scales is not None
    results = group.dispatch_packed(source, capacity, labelled, column_major, sent)
    return Arrival(payload.as_given(results[0]), *results)


class Handle:
    def __init__(self, group: DropInGroup) -> None:
        self._group = group
        self._plan: tokenyard.Plan | None = None
        self._ready: EventHandle | None = None

    def _set_plan(self, routed: tokenyard.Routed, ready: EventHandle | None) -> None:
        self._plan, self._ready = routed.plan, ready

    def _received_plan(self) -> tokenyard.Plan:
        if self._plan is None:
            raise UsageError("the handle's dispatch has not been received: call its hook first")
        return self._plan

    def _readable(self) -> tokenyard.Plan:
        """In DeepEP, a field may be read before the wait for its dispatch, and used after."""
        if self._ready is not None:
            self._ready._wait_unless_awaited()
        return self._received_plan()


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
