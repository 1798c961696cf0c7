"""The experts on the library's own kernels, which a Hopper GPU runs."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from tokenyard import _native
from tokenyard._calls.arguments import Packed
from tokenyard._calls.library import register_autograd
from tokenyard._calls.routed import Plan, Routed, Shape
from tokenyard._experts.grouped import define_operator
from tokenyard._experts.weights import (
    ACTIVATIONS,
    BLOCK,
    FP8,
    Activation,
    ExpertWeights,
    check,
    check_shape,
    is_gated,
)
from tokenyard._runtime.lifetime import find

_FIRST_HALF, _INTERLEAVED, _NO_GATE = range(3)


def suit(experts: ExpertWeights) -> bool:
    """Whether the kernels can read these weights where they lie."""
    up, down = experts.up, experts.down
    unit = BLOCK if up.dtype == FP8 else 8
    if up.dtype not in (torch.bfloat16, FP8) or down.dtype != up.dtype:
        return False
    if down.size(1) % unit or down.size(2) % unit:
        return False
    if up.is_contiguous() and down.is_contiguous():
        return True
    return up.dtype != FP8 and up.mT.is_contiguous() and down.mT.is_contiguous()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def readable(tensor: Tensor) -> Tensor:
    return _aligned(tensor.contiguous())


def _as(dtype: torch.dtype, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else readable(tensor.to(dtype))


def pack(experts: ExpertWeights) -> tuple[Packed, list[Tensor | None]]:
    """The fields of a `ty_experts`, and the tensors to hold on to while those are in use."""
    tensors = [
        _aligned(experts.up), _aligned(experts.down),
        _as(torch.float32, experts.up_scales), _as(torch.float32, experts.down_scales),
        _as(torch.bfloat16, experts.up_bias), _as(torch.bfloat16, experts.down_bias),
    ]  # fmt: skip
    gate = _INTERLEAVED if experts.interleaved else _FIRST_HALF if is_gated(experts) else _NO_GATE
    clamps = experts.activation == "clamped_swiglu"
    fields = (
        *experts.down.shape, experts.up.dtype == FP8, not experts.up.is_contiguous(), gate,
        ACTIVATIONS.index(experts.activation), *(experts[-2:] if clamps else (0, 0)),
        *map(address, tensors),
    )  # fmt: skip
    return fields, tensors


def _empty(group: int, rows: Tensor, *_: object) -> Tensor:
    return rows.new_empty(rows.shape, dtype=torch.bfloat16)


def _run(
    group: int, rows: Tensor, scales: Tensor | None, offsets: Tensor, weights: Tensor | None,
    up: Tensor, down: Tensor, up_scales: Tensor | None, down_scales: Tensor | None,
    up_bias: Tensor | None, down_bias: Tensor | None,
    activation: str, interleaved: bool, alpha: float, limit: float,
) -> Tensor:  # fmt: skip
    tensors = up, down, up_scales, down_scales, up_bias, down_bias
    experts = ExpertWeights(*tensors, cast(Activation, activation), interleaved, alpha, limit)
    check(experts, rows.device, len(offsets) - 1)
    check_shape("x", rows, (len(rows), down.size(1)))
    fields, _held = pack(experts)
    count, width, out = len(rows), down.size(2), _empty(group, rows)
    inner = rows.new_empty(count, width)
    inner_scales = None if scales is None else scales.new_empty(width // BLOCK, count)
    arrays = offsets, rows, scales, weights, inner, inner_scales, out
    find(group).run_experts(fields, (count, *map(address, arrays)))
    return out


_operator = define_operator("experts", _run, _empty)
register_autograd(_operator)


def compute(group: int, routed: Routed, experts: ExpertWeights, weights: Tensor | None) -> Tensor:
    """For rows in the matrices' dtype. `weights` multiply their activations."""
    run = _operator if torch.compiler.is_compiling() else _run
    return run(group, routed.rows, routed.scales, routed.offsets, weights, *experts)


# ---- Training. Fused, the kernel fills `rows` itself, and sends its results straight home ----


def _train(
    group: int, experts: ExpertWeights, fused: Plan | None, rows: Tensor, offsets: Tensor,
    weights: Tensor | None, inner: Tensor, *training: Tensor,
) -> Tensor:  # fmt: skip
    """Returns the rows for the combine, of which a fused one reads only the shape."""
    fields, _held = pack(experts)
    out, fusion = rows if fused else torch.empty_like(rows), ()
    if fused:
        size = _native.fusion_bytes(len(rows), len(experts.up))
        memory, top_k = rows.new_empty(size, dtype=torch.uint8), Shape(*fused._state[0]).top_k
        fusion = top_k, address(fused.origins), address(memory)  # type: ignore[assignment]
    arrays = offsets, rows, None, weights, inner, None, out, *training
    find(group).run_experts(fields, (len(rows), *map(address, arrays)), *fusion)
    return out


def forward(
    group: int, routed: Routed, weights: Tensor | None, experts: ExpertWeights, fused: bool
) -> tuple[Tensor, ...]:
    """Returns the rows for the combine, and the preactivations."""
    rows = routed.rows
    inner, kept = (rows.new_empty(len(rows), n) for n in (experts.down.size(2), experts.up.size(1)))
    arrays = rows, routed.offsets, weights, inner, kept
    return _train(group, experts, routed if fused else None, *arrays), kept


class Gradients(NamedTuple):
    """Each has a row for each of the plan's. Those that hold no token are not written."""

    rows: Tensor
    weights: Tensor
    """Of the router's, without the part that comes from the down projection's bias."""
    preactivations: Tensor
    activations: Tensor
    """Not a gradient: what that of the down projection needs, times the router's weights."""


def backward(
    group: int, grad: Tensor, offsets: Tensor, weights: Tensor | None, kept: Tensor,
    experts: ExpertWeights, fused: Plan | None,
) -> Gradients:  # fmt: skip
    """`grad` is that of the results times their `weights`. Fused, it follows that plan."""
    count, width = len(kept), experts.down.size(2)
    of_kept, activations = torch.empty_like(kept), kept.new_empty(count, width)
    dots = kept.new_empty(count, -(-width // BLOCK), dtype=torch.float32)
    of_rows = _train(
        group, experts, fused, grad, offsets, weights, of_kept, kept, activations, dots
    )
    return Gradients(of_rows, dots.sum(1), of_kept, activations)
