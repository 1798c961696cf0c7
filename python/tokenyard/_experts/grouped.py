"""A linear layer for each expert, over rows grouped by expert.

This is PyTorch's grouped GEMM with its gaps closed. Alone, it compiles only for bfloat16, refuses
rows that are not a multiple of 16 bytes, leaves rows past the last group uninitialised, and reads
the offsets on the host, which a CUDA graph forbids, unless it has a kernel for the dtype and GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard import _native
from tokenyard._calls.library import define, register_autograd
from tokenyard._calls.routed import DENSE, Plan


def grouped_linear(rows: Tensor, routed: Plan, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` is [experts, out, in]. In grad mode, rows that hold no token come out as zeros."""
    weight = weight.to(rows.dtype)
    training = torch.is_grad_enabled()
    if training or torch.compiler.is_compiling():
        counts = routed.host_counts
        spare, idle = 1 - routed._state[0][DENSE] if training else 0, counts is None or 0 in counts
        linear = _linear_op if torch.compiler.is_compiling() else _Linear.apply
        out: Tensor = linear(rows, weight, routed.offsets, spare, idle)
    else:
        out = _linear(rows, weight, routed.offsets, 0, False)
    if bias is None:
        return out
    # Spare rows have id -1, so they take the added row of zeros, whose gradient is dropped. The
    # other rows' gradients are sums over many tokens, too many for 16 bits.
    table = functional.pad(bias.float() if training else bias, (0, 0, 0, 1))
    return (out + table[routed.ids]).to(rows.dtype)


def _grouped_mm_serves(rows: Tensor, experts: int, other_width: int) -> bool:
    per_16_bytes = 16 // rows.itemsize
    if not experts or not rows.numel() or rows.size(1) % per_16_bytes or other_width % per_16_bytes:
        return False
    if rows.is_cuda and torch.cuda.is_current_stream_capturing():
        major, _ = torch.cuda.get_device_capability(rows.device)
        return rows.dtype == torch.bfloat16 and major in (9, 10)
    return True


def _row_major(rows: Tensor) -> Tensor:
    """A single row counts as contiguous whatever its stride, but the GEMM looks at the stride."""
    return rows.contiguous().view(-1).view(rows.shape) if rows.size(0) == 1 else rows.contiguous()


def _positions(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), dtype=torch.int32, device=rows.device)[:, None]


def is_spare(rows: Tensor, offsets: Tensor) -> Tensor:
    """bool [rows, 1]: those past the last expert's, which hold no token."""
    return _positions(rows) >= offsets[-1]


def gpu_and_stream(tensor: Tensor) -> tuple[int, int]:
    index = tensor.get_device()
    return index, torch._C._cuda_getCurrentRawStream(index)


def clear(out: Tensor, offsets: Tensor, per_expert: bool) -> Tensor:
    """The slices of idle experts, or else the spare rows. A mask would pass over all of `out`."""
    if out.is_cuda:
        offsets, count = offsets.contiguous(), out.size(0)
        slices = out.data_ptr(), count, out.nbytes // count
        experts = offsets.data_ptr(), offsets.size(0) - 1
        _native.clear(gpu_and_stream(out), slices, experts, per_expert)
    elif per_expert:
        out[(offsets.diff() == 0).nonzero()[:, 0]] = 0
    else:
        # Not in place, since a selective checkpoint may have kept `out`.
        out = out.masked_fill(is_spare(out, offsets), 0)
    return out


def _membership(rows: Tensor, offsets: Tensor) -> Tensor:
    """bool [experts, rows, 1]"""
    position = _positions(rows)
    return (offsets[:-1, None, None] <= position) & (position < offsets[1:, None, None])


def _linear(rows: Tensor, weight: Tensor, offsets: Tensor, spare: int, idle: bool) -> Tensor:
    """Clearing takes a launch, so it is done only if there may be `spare` rows, and in the
    backward pass only if an expert may be `idle`."""
    experts, width, _ = weight.shape
    if _grouped_mm_serves(rows, experts, width):
        out = functional.grouped_mm(_row_major(rows), weight.mT, offs=offsets[1:])
        return clear(out, offsets, per_expert=False) if spare else out
    # Without the counts on the host, every expert has to take every row.
    out = rows.new_zeros(len(rows), width)
    for matrix, mine in zip(weight, _membership(rows, offsets), strict=True):
        out = torch.where(mine, rows @ matrix.T, out)
    return out


def weight_gradient(grad: Tensor, rows: Tensor, offsets: Tensor, idle: bool) -> Tensor:
    experts = offsets.size(0) - 1
    if _grouped_mm_serves(rows, experts, grad.size(1)):
        # Only in this layout does the GPU kernel take groups of any size. For an empty group it
        # leaves garbage on some GPUs.
        out = functional.grouped_mm(_row_major(grad).T, _row_major(rows), offs=offsets[1:])
        return clear(out, offsets, per_expert=True) if idle else out
    out = rows.new_empty(experts, grad.size(1), rows.size(1))
    for matrix, mine in zip(out, _membership(rows, offsets), strict=True):
        torch.mm(grad.where(mine, 0).T, rows.where(mine, 0), out=matrix)
    return out


def _linear_fake(rows: Tensor, weight: Tensor, offsets: Tensor, *_: int) -> Tensor:
    return rows.new_empty(rows.size(0), weight.size(1))


def _weight_gradient_fake(grad: Tensor, rows: Tensor, offsets: Tensor, idle: bool) -> Tensor:
    return rows.new_empty(offsets.size(0) - 1, grad.size(1), rows.size(1))


def define_operator(name: str, real: Any, fake: Any) -> Any:
    """Without the tag, the compiler may pad or permute a weight's strides."""
    schema = torch.library.infer_schema(real, mutates_args=())
    return define(name, schema, real, fake, torch.Tag.needs_exact_strides)


_linear_op = define_operator("grouped_linear", _linear, _linear_fake)
weight_gradient_op = define_operator(
    "grouped_weight_gradient", weight_gradient, _weight_gradient_fake
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    rows, weight, offsets, ctx.spare, ctx.idle = inputs
    ctx.save_for_backward(rows if weight.requires_grad else None, weight, offsets)


def _backward(
    ctx: Any, grad: Tensor, linear: Any = _linear_op, of_weight: Any = weight_gradient_op
) -> tuple[Tensor | None, ...]:
    rows, weight, offsets = ctx.saved_tensors
    for_rows, for_weight = ctx.needs_input_grad[:2]
    return (
        linear(grad, weight.mT, offsets, ctx.spare, ctx.idle) if for_rows else None,
        of_weight(grad, rows, offsets, ctx.idle) if for_weight else None,
        *(None,) * 3,
    )


register_autograd(_linear_op, _backward, _save)
register_autograd(weight_gradient_op)


class _Linear(torch.autograd.Function):
    """For eager mode, where each call of an operator would cost the host as much as the GEMM's."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _linear(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return _backward(ctx, gradients[0])
        return _backward(ctx, gradients[0], _linear, weight_gradient)
