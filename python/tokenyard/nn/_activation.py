"""The router's weights, applied between an expert's two projections.

The second projection is linear, so the result is that of weighting its output, unless it has a
bias. Rows are narrower here, and the backward pass need not keep the experts' outputs.

Rows that hold no token may hold anything. Their results and their gradients are zeros.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard import _native
from tokenyard._calls.library import register_autograd
from tokenyard._calls.routed import Routed
from tokenyard._errors import ArgumentError
from tokenyard._experts.grouped import define_operator, gpu_and_stream, is_spare

# ty_dtype
_KERNEL_DTYPES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


def weighted(inner: Tensor, routed: Routed) -> Tensor:
    """`inner * routed.weights[:, None]`, rounded once."""
    weights = router_weights(inner, routed)[:, None]
    if routed.host_counts is None:
        inner, weights = _without_spare_rows(routed.offsets, inner, weights)
    return (inner * weights).to(inner.dtype)


def weighted_swiglu(gate_up: Tensor, routed: Routed) -> Tensor:
    """`weighted(silu(gate) * up, routed)` in float32, from [rows, 2 * inner], gate first."""
    if gate_up.size(1) % 2:
        raise ArgumentError(f"gate_up has {gate_up.size(1)} columns, but must have an even number")
    inputs = gate_up, router_weights(gate_up, routed), routed.offsets
    if torch.compiler.is_compiling():
        return _swiglu_op(*inputs)  # type: ignore[no-any-return]
    return _Swiglu.apply(*inputs) if torch.is_grad_enabled() else _swiglu(*inputs)


def router_weights(rows: Tensor, routed: Routed) -> Tensor:
    weights = routed.weights
    if weights is None:
        raise ArgumentError("topk_weights is None, but experts need their weights")
    if rows.size(0) != weights.size(0) or rows.device != weights.device:
        raise ArgumentError(
            f"the activation has {rows.size(0)} rows on {rows.device}, but the dispatch gave "
            f"{weights.size(0)} on {weights.device}"
        )
    return weights


def _without_spare_rows(offsets: Tensor, *matrices: Tensor) -> list[Tensor]:
    spare = is_spare(matrices[0], offsets)
    return [matrix.masked_fill(spare, 0) for matrix in matrices]


# ---- In PyTorch ----


def _widened(offsets: Tensor, *matrices: Tensor) -> list[Tensor]:
    dtype = torch.promote_types(matrices[0].dtype, torch.float32)
    return [matrix.to(dtype) for matrix in _without_spare_rows(offsets, *matrices)]


def _plain_swiglu(gate_up: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    wide, weight = _widened(offsets, gate_up, weights[:, None])
    gate, up = wide.chunk(2, dim=1)
    return (functional.silu(gate) * up * weight).to(gate_up.dtype)


def _plain_gradients(
    grad: Tensor, gate_up: Tensor, weights: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Autograd can differentiate this in turn."""
    grad, wide, weight = _widened(offsets, grad, gate_up, weights[:, None])
    gate, up = wide.chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    silu, scaled = gate * sigmoid, grad * weight
    halves = scaled * up * (sigmoid + silu * (1 - sigmoid)), scaled * silu
    return torch.cat(halves, dim=1).to(gate_up.dtype), (grad * silu * up).sum(1).to(weights.dtype)


# ---- On a GPU, in one pass each way ----


def _has_kernel(gate_up: Tensor) -> bool:
    return gate_up.is_cuda and gate_up.dtype in _KERNEL_DTYPES


def _launch(gate_up: Tensor, weights: Tensor, offsets: Tensor, *others: Tensor | None) -> None:
    """`others` are the fields of `ty_swiglu` from `inner` on. The kernel gets only addresses."""
    rows, columns = gate_up.shape
    inputs = gate_up.contiguous(), weights.contiguous(), offsets.contiguous()
    _native.swiglu(
        gpu_and_stream(gate_up),
        (_KERNEL_DTYPES[gate_up.dtype], rows, columns // 2, offsets.size(0) - 1),
        tuple(tensor.data_ptr() for tensor in inputs),
        tuple(0 if tensor is None else tensor.data_ptr() for tensor in others),
    )


def _swiglu(gate_up: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    if not _has_kernel(gate_up):
        return _plain_swiglu(gate_up, weights, offsets).contiguous()
    inner = _empty_inner(gate_up)
    _launch(gate_up, weights, offsets, inner, None, None, None)
    return inner


def _gradients(
    grad: Tensor, gate_up: Tensor, weights: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    if not _has_kernel(gate_up):
        return _plain_gradients(grad, gate_up, weights, offsets)
    gradients = _empty_gradients(grad, gate_up, weights)
    _launch(gate_up, weights, offsets, None, grad.contiguous(), *gradients)
    return gradients


# ---- For autograd and the compiler ----


def _empty_inner(gate_up: Tensor, *_: Tensor) -> Tensor:
    return gate_up.new_empty(gate_up.size(0), gate_up.size(1) // 2)


def _empty_gradients(
    grad: Tensor, gate_up: Tensor, weights: Tensor, *_: Tensor
) -> tuple[Tensor, Tensor]:
    return gate_up.new_empty(gate_up.shape), weights.new_empty(weights.shape)


_swiglu_op = define_operator("swiglu", _swiglu, _empty_inner)
_gradients_op = define_operator("swiglu_backward", _gradients, _empty_gradients)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor | None = None) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor, fused: Any = _gradients_op) -> tuple[Tensor | None, ...]:
    gradients = _plain_gradients if torch.is_grad_enabled() else fused
    return *gradients(grad, *ctx.saved_tensors), None


register_autograd(_swiglu_op, _backward, _save)
register_autograd(_gradients_op)


class _Swiglu(torch.autograd.Function):
    """For eager mode, where it takes less of the host's time than the operator."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        _save(ctx, inputs)
        return _swiglu(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        fused = _gradients_op if torch.compiler.is_compiling() else _gradients
        return _backward(ctx, gradients[0], fused)
