"""A rank's experts, as a layer's call takes them."""

import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from tokenyard._errors import ArgumentError, ArgumentTypeError
from tokenyard._runtime.checks import dense

Activation = Literal["silu", "gelu", "gelu_tanh", "relu_squared", "clamped_swiglu"]
ACTIVATIONS = get_args(Activation)
"""In the order of TY_ACTIVATION_*."""

FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
BLOCK = 128
"""The channels that share a scale in FP8, and the side of a block of weights that do."""


class ExpertWeights(NamedTuple):
    """This rank's experts, or with a placement its seats, for `Group.layer`. Nothing is copied.

    If `up` has twice the outputs that `down` has inputs, half of them are gates. The activation is
    applied to those, and multiplies the others.
    """

    up: Tensor
    """[experts, inner or 2 * inner, hidden]. Pass `.mT` of matrices that are stored transposed."""
    down: Tensor
    """[experts, hidden, inner]"""
    up_scales: Tensor | None = None
    """If the matrices are float8_e4m3fn: a factor for each 128 x 128 weights."""
    down_scales: Tensor | None = None
    up_bias: Tensor | None = None
    """[experts, outputs]"""
    down_bias: Tensor | None = None
    activation: Activation = "silu"
    interleaved: bool = False
    """The gates are the even outputs, and not the first half."""
    alpha: float = 1.702
    """With `limit`, for "clamped_swiglu": `g * sigmoid(alpha * g) * (u + 1)`, as in GPT-OSS."""
    limit: float = 7.0
    """`g` is at most this, and `u` within it either way."""


def is_gated(experts: ExpertWeights) -> bool:
    return experts.up.size(1) != experts.down.size(2)


def check_shape(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        choices = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise ArgumentError(f"{name} has shape {list(tensor.shape)}, but must have {choices}")


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


def check_gate_blocks(name: str, gates: int, block: int, remedy: str) -> None:
    """For gates and up projections in one matrix, with a scale for each `block` of outputs."""
    if gates % block > block // 2:
        raise ArgumentError(
            f"{name} has {gates} gates, so its scales would have the same shape whether or not "
            f"the gates have blocks of their own; pad the experts to a multiple of {block}, or "
            + remedy
        )


def _check_extras(name: str, matrix: Tensor, scales: object, bias: object, halves: int) -> None:
    count, outputs, inputs = matrix.shape
    if matrix.dtype == FP8:
        given = dense(f"{name}_scales", scales, matrix.device, FLOATS)
        height = halves * _blocks(outputs // halves)
        check_shape(f"{name}_scales", given, (count, height, _blocks(inputs)))
        if halves > 1:
            check_gate_blocks(name, outputs // halves, BLOCK, "interleave the gates")
    elif scales is not None:
        raise ArgumentError(f"{name}_scales is given, but {name} is {matrix.dtype}, not {FP8}")
    if bias is not None:
        given = dense(f"{name}_bias", bias, matrix.device, FLOATS)
        check_shape(f"{name}_bias", given, (count, outputs))


def _check_activation(experts: ExpertWeights) -> None:
    name, clamps = experts.activation, experts.activation == "clamped_swiglu"
    if name not in ACTIVATIONS:
        choices = " or ".join(map(repr, ACTIVATIONS))
        raise ArgumentError(f"experts.activation is {name!r}, but must be {choices}")
    if (clamps or experts.interleaved) and not is_gated(experts):
        what = repr(name) if clamps else "interleaved"
        raise ArgumentError(
            f"{what} needs gates, but experts.up has only {experts.up.size(1)} outputs"
        )
    numbers, defaults = experts[-2:], ExpertWeights._field_defaults
    if not clamps and numbers != (defaults["alpha"], defaults["limit"]):
        raise ArgumentError(f"alpha and limit are {numbers}, but {name!r} takes neither")
    if not (0 < experts.alpha < math.inf and experts.limit > 0):
        raise ArgumentError(f"alpha and limit are {numbers}, but must be positive")


def check(experts: ExpertWeights, device: torch.device, count: int) -> None:
    if not isinstance(experts, ExpertWeights):
        raise ArgumentTypeError(f"experts must be an ExpertWeights, but is a {type(experts)}")
    up = dense("experts.up", experts.up, device, (*FLOATS, FP8))
    down = dense("experts.down", experts.down, device, (up.dtype,))
    if down.dim() != 3 or len(down) != count or 0 in down.shape[1:]:
        raise ArgumentError(
            f"experts.down has shape {list(down.shape)}, but must have [{count}, hidden, inner]"
        )
    _, hidden, inner = down.shape
    check_shape("experts.up", up, (count, inner, hidden), (count, 2 * inner, hidden))
    halves = 2 if is_gated(experts) and not experts.interleaved else 1
    _check_extras("experts.up", up, experts.up_scales, experts.up_bias, halves)
    _check_extras("experts.down", down, experts.down_scales, experts.down_bias, 1)
    _check_activation(experts)
