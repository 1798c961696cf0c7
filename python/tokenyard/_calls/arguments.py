"""A call's arguments as the extension takes them: a tuple of inputs, and one of output options.

Tuples are the cheapest thing to build. The extension checks every item, since it is what keeps the
peers in step when one is bad.
"""

from typing import Any, Literal, NamedTuple

from torch import Tensor

from tokenyard._calls.routed import Plan

Capacity = Literal["exact", "worst_case"] | int | None
Layout = Literal["expert", "rank"]
Overflow = Literal["raise", "drop"]
Cast = Literal["fp8_per_128", "fp8_per_token", "mxfp8", "nvfp4"] | None
ScaleFormat = Literal["float", "power_of_two", "ue8m0"]
Sum = Literal["exact", "per_rank"]
CombineCast = Literal["mxfp8"] | None
Ready = tuple[Tensor, int, int] | None
Bias = Tensor | tuple[Tensor, Tensor] | None
CombineOut = Tensor | tuple[Tensor, Tensor] | None
Combined = Tensor | tuple[Tensor, Tensor]
Packed = tuple[Any, ...]

SEPARATE_SLOTS, SEPARATE_ALL = 1, 2
"""Which labels get tensors of their own: the weights and ids, or all. None is the fewest."""

COLUMN_MAJOR, BLOCKED = 1, 2
"""Layouts of scales beside the row-major one. The extension refuses their sum."""


def scale_layout(column_major: bool, blocked: bool) -> int:
    return COLUMN_MAJOR * bool(column_major) + BLOCKED * bool(blocked)


OWN_TAG = 2**31 - 1
"""Of the dispatches that carry the library's own data, and no layer's tokens."""


class Tokens(NamedTuple):
    """A dispatch's source. Its target is (capacity, scale layout, out, separate, waits)."""

    x: Tensor
    topk_idx: Tensor | None = None
    topk_weights: Tensor | None = None
    mask: Tensor | None = None
    replay: Plan | None = None
    layout: str = "expert"
    alignment: int = 1
    expert_stride: int | None = None
    num_experts: int | None = None
    cast: str | None = None
    scale_format: str = "float"
    scales: Tensor | None = None
    sms: int | None = None
    placement: Any = None
    tag: int = 0
    overflow: str = "raise"
    global_scale: Tensor | None = None
    in_layer: bool = False
    """Every rank follows this call with a combine, which a rank where it fails must abandon."""
    most_tokens: int | None = None
    """The largest batch of any rank, which a dispatch that drops keeps records for."""
    grad: bool = False
    """It is last, here and in `Results`, where a pending call looks for it."""


class Results(NamedTuple):
    """The source of a combine. Its target is (bias, out, waits, lost)."""

    expert_outputs: Tensor
    plan: Plan
    sum: str
    weights: Tensor | bool | None
    side: Tensor | None
    buffer: Any = None
    sms: int | None = None
    cast: str | None = None
    ready: Ready = None
    grad: bool = False
