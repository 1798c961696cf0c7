"""The experts in PyTorch, for any device and shape."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard._calls.routed import Plan, Routed
from tokenyard._experts.grouped import grouped_linear
from tokenyard._experts.quantised import from_fp8, quantised_linear
from tokenyard._experts.weights import BLOCK, ExpertWeights, is_gated

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu_squared": lambda x: x.relu().square(),
}


def activate(outputs: Tensor, experts: ExpertWeights) -> Tensor:
    if not is_gated(experts):
        return _FUNCTIONS[experts.activation](outputs)
    gate, up = (outputs[:, ::2], outputs[:, 1::2]) if experts.interleaved else outputs.chunk(2, 1)
    if experts.activation != "clamped_swiglu":
        return _FUNCTIONS[experts.activation](gate) * up
    gate, up = gate.clamp(max=experts.limit), up.clamp(-experts.limit, experts.limit)
    return gate * torch.sigmoid(experts.alpha * gate) * (up + 1)


def _project(
    rows: Tensor,
    routed: Plan,
    matrix: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    gated: bool = False,
) -> Tensor:
    if scales is None:
        return grouped_linear(rows, routed, matrix, bias)

    def widen(seat: int) -> Tensor:
        return from_fp8(matrix[seat], scales[seat], (BLOCK, BLOCK), gated)

    shape = len(matrix), matrix.size(1), matrix.size(2)
    return quantised_linear(rows, routed, widen, shape, bias)


def activations(rows: Tensor, routed: Plan, experts: ExpertWeights) -> Tensor:
    """The input of the down projection."""
    halves = is_gated(experts) and not experts.interleaved
    outputs = _project(rows, routed, experts.up, experts.up_scales, experts.up_bias, halves)
    return activate(outputs.float(), experts).to(rows.dtype)


def compute(routed: Routed, experts: ExpertWeights) -> Tensor:
    """FP8 is widened to bfloat16."""
    rows = routed.rows
    if routed.scales is not None:
        factors = routed.scales.repeat_interleave(BLOCK, 1)[:, : rows.size(1)]
        rows = (rows.float() * factors).bfloat16()
    inner = activations(rows, routed, experts)
    return _project(inner, routed, experts.down, experts.down_scales, experts.down_bias)
