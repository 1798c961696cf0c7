"""The arithmetic of a `transformers` experts module, on the rows of a dispatch.

Since version 5, one module has a layer's experts as stacked weights, and attributes that describe
their layout. Nothing else is assumed, and `transformers` is not imported.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard._calls.routed import Routed
from tokenyard._errors import ArgumentError
from tokenyard._experts.grouped import grouped_linear, is_spare
from tokenyard._experts.quantised import SUFFIXES, from_fp8, from_mxfp4, quantised_linear
from tokenyard._experts.weights import BLOCK, FLOATS, Activation, ExpertWeights, check_gate_blocks
from tokenyard.nn._activation import weighted, weighted_swiglu

Local = Callable[[str], Tensor]
"""Gives a weight's slice for each seat."""

_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")

_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLUSquaredActivation": "relu_squared",
}
"""By the class of an `act_fn`."""


def is_experts(module: Any) -> bool:
    return {"has_gate", "has_bias", "is_transposed"}.issubset(vars(module))


def projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def stacked_names(experts: Any) -> list[str]:
    """The parameters that have a slice for each expert."""
    names = (name + end for name in projections(experts) for end in ("", "_bias", *SUFFIXES))
    return [name for name in names if experts._parameters.get(name) is not None]


def top_ks(experts: Any) -> list[int]:
    """Some configs list one for each layer."""
    values = (getattr(experts.config, name, None) or [] for name in _TOP_K_NAMES)
    return [k for value in values for k in ([value] if isinstance(value, int) else value)]


def width(experts: Any) -> int:
    return experts.down_proj.size(2 if experts.is_transposed else 1)  # type: ignore[no-any-return]


def check_joined_gates(name: str, experts: Any, block: Sequence[int]) -> None:
    """For an FP8 `gate_up_proj` that was not put together from two matrices here."""
    gates = experts.gate_up_proj.size(2 if experts.is_transposed else 1) // 2
    check_gate_blocks(name, gates, block[0], "load a checkpoint that stores the gates apart")


def has_own_arithmetic(experts: Any) -> bool:
    """Whether it overrides the interface's `forward`, or holds what that would not use."""
    extras = {name.split(".")[0] for name in experts.state_dict(keep_vars=True)}
    extras -= {*stacked_names(experts), "act_fn"}
    if getattr(experts, "has_post_expert_norm", False):
        extras.discard("post_expert_norm")
    return bool(extras) or not hasattr(type(experts).forward, "__wrapped__")


def _activation(experts: Any) -> Activation | None:
    if experts.has_gate and experts._apply_gate.__name__ != "_default_apply_gate":
        is_gpt_oss = experts._apply_gate.__qualname__ == "GptOssExperts._apply_gate"
        return "clamped_swiglu" if is_gpt_oss else None
    return _ACTIVATIONS.get(type(getattr(experts, "act_fn", None)).__name__)


def is_swiglu(experts: Any) -> bool:
    return bool(experts.has_gate) and _activation(experts) == "silu"


def describe(experts: Any, local: Local) -> ExpertWeights | None:
    """None unless that says all there is to the module's arithmetic."""
    (first, second), activation = projections(experts), _activation(experts)
    fp8 = hasattr(experts, f"{first}_scale_inv")
    if getattr(experts, "has_post_expert_norm", False) or hasattr(experts, f"{first}_blocks"):
        return None
    if activation is None or (fp8 and tuple(experts.block_size) != (BLOCK, BLOCK)):
        return None

    def matrices(name: str) -> Tensor:
        return local(name).mT if experts.is_transposed else local(name)

    def bias(name: str) -> Tensor | None:
        return local(f"{name}_bias") if experts.has_bias else None

    # In the order of `compute`.
    up_bias, up, down_bias, down = bias(first), matrices(first), bias(second), matrices(second)
    described = ExpertWeights(up, down, None, None, up_bias, down_bias, activation)
    if fp8:
        up, down = matrices(f"{first}_scale_inv"), matrices(f"{second}_scale_inv")
        if up.dtype not in FLOATS or described.down.size(2) % BLOCK:
            return None
        described = described._replace(up_scales=up, down_scales=down)
    if activation == "clamped_swiglu":
        return described._replace(interleaved=True, alpha=experts.alpha, limit=experts.limit)
    return described


def compute(
    experts: Any, routed: Routed, local: Local, ids: Callable[[], Tensor]
) -> tuple[Tensor, bool]:
    """`ids` gives each row's expert, as the module numbers them."""
    first, second = projections(experts)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    linear = not (experts.has_bias or has_norm)  # so the router's weights can come before it
    inner = _project(experts, routed.rows, routed, local, first)
    if linear and is_swiglu(experts):
        inner = weighted_swiglu(inner, routed)
    else:
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
        inner = weighted(inner, routed) if linear else inner.to(routed.rows.dtype)
    outputs = _project(experts, inner, routed, local, second)
    if has_norm:
        outputs = experts._apply_post_expert_norm(outputs, ids()).to(inner.dtype)
        outputs = outputs.masked_fill(is_spare(outputs, routed.offsets), 0)
    return outputs, linear


def _project(experts: Any, rows: Tensor, routed: Routed, local: Local, name: str) -> Tensor:
    bias = local(f"{name}_bias") if experts.has_bias else None
    if hasattr(experts, f"{name}_blocks"):
        blocks, exponents = local(f"{name}_blocks"), local(f"{name}_scales")
        shape = len(blocks), blocks.size(1), rows.size(1)
        return quantised_linear(
            rows, routed, lambda seat: from_mxfp4(blocks[seat], exponents[seat]), shape, bias
        )
    weight = local(name).mT if experts.is_transposed else local(name)
    if not hasattr(experts, f"{name}_scale_inv"):
        return grouped_linear(rows, routed, weight, bias)
    if name not in experts._parameters or weight.requires_grad:
        raise ArgumentError(f"{name} is in FP8, so it can be neither trained nor given an adapter")
    scales, block = local(f"{name}_scale_inv"), experts.block_size
    scales = scales.mT if experts.is_transposed else scales
    shape, gated = (len(weight), weight.size(1), weight.size(2)), name == "gate_up_proj"
    return quantised_linear(
        rows, routed, lambda seat: from_fp8(weight[seat], scales[seat], block, gated), shape, bias
    )


def compute_with_own_forward(
    forward: Callable[..., Tensor], routed: Routed, ids: Tensor, weights: list[Tensor]
) -> tuple[Tensor, bool]:
    """Each row is a token with one expert, of weight 1. The host waits for their number."""
    count, rows = int(routed.offsets[-1]), routed.rows
    used = rows[:count]
    outputs = forward(used, ids[:count, None], used.new_ones(count, 1)) if count else used
    outputs = functional.pad(outputs.to(rows.dtype), (0, 0, 0, len(rows) - count))
    if torch.is_grad_enabled():
        # Even with no rows, this rank takes part in every collective of the backward pass.
        outputs = outputs + sum(tensor.flatten()[:0].sum() for tensor in (rows, *weights))
    return outputs, False
