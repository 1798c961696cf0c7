"""Gradients. Each call's backward is the other call, on the same plan.

The weights' gradient is found beside the experts, as that of `routed.weights`, and goes home as
the side payload of the dispatch's backward. So a layer's backward takes two rounds, like its
forward.

If any input of a call needs a gradient, its backward runs the same rounds whichever input that is,
since a peer's may differ. The plan is always among the saved tensors, so a checkpoint repeats the
same calls on every rank.
"""

from typing import Any

import torch
from torch import Tensor

from tokenyard._calls import ops
from tokenyard._calls.arguments import Bias, Combined, Packed, Results, Tokens
from tokenyard._calls.library import register_autograd
from tokenyard._calls.routed import WEIGHTS, Plan, Routed, Shape
from tokenyard._errors import ArgumentError
from tokenyard._runtime.limits import SUMMABLE

Gradients = tuple[Tensor | None, ...]


def _send_out(
    x: Tensor, side: Tensor | None, plan: Packed, sms: int | None
) -> tuple[Tensor, Tensor]:
    encoding = (None, "float", 0, True, False, sms)
    rows, _, row_side = ops.replay.default(x, side, None, *plan, *encoding)
    return rows, row_side


def _send_home(rows: Tensor, side: Tensor | None, plan: Packed, sms: int | None) -> Any:
    return ops.combine.default(
        rows, None, None, side, None, None, None, None, *plan, "exact", None, sms
    )


def _no_rows(like: Tensor, count: int) -> Tensor:
    """The narrowest rows, for a round that is run only for its side payload."""
    return like.new_zeros((count, 1), dtype=torch.float32)


# ---- Dispatch ----


def _save_dispatch(ctx: Any, rows: Tensor, weighted: bool, plan: Packed, sms: int | None) -> None:
    routing, arrivals, shape = plan
    ctx.save_for_backward(routing, arrivals)
    ctx.shape = Shape(*shape)._replace(on_default_stream=0)
    ctx.summable, ctx.weighted, ctx.sms = rows.dtype in SUMMABLE, weighted, sms


def _dispatch_backward(ctx: Any, grad_rows: Tensor, grad_weights: Tensor) -> Gradients:
    plan = (*ctx.saved_tensors, ctx.shape)
    rows = grad_rows if ctx.summable else _no_rows(grad_weights, ctx.shape.capacity)
    grad_x, side = _send_home(rows, grad_weights if ctx.weighted else None, plan, ctx.sms)
    return grad_x if ctx.summable else None, side if ctx.weighted else None


def _set_up_dispatch(ctx: Any, inputs: Packed, output: Packed) -> None:
    """For both operators. Only a fresh routing has the plan among its outputs."""
    plan = (*output[-2:], inputs[4]) if len(output) > 3 else inputs[3:6]
    _save_dispatch(ctx, output[0], inputs[1] is not None, plan, inputs[-1])
    ctx.mark_non_differentiable(*output[int(ctx.summable) : 2])
    ctx.others = (None,) * (len(inputs) - 2)


def _dispatch_operator_backward(ctx: Any, *gradients: Tensor) -> Gradients:
    return *_dispatch_backward(ctx, gradients[0], gradients[2]), *ctx.others


def _set_up_straight_through(ctx: Any, inputs: Packed, output: Packed) -> None:
    _save_dispatch(ctx, output[0], inputs[1] is not None, inputs[3:6], inputs[-1])
    ctx.set_materialize_grads(False)
    ctx.outputs = [(tensor.shape, tensor.dtype) for tensor in output]


def _straight_through_backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
    device, capacity = ctx.saved_tensors[1].device, ctx.shape.capacity
    dense = [
        torch.zeros(size, dtype=dtype, device=device) if gradient is None else gradient
        for gradient, (size, dtype) in zip(gradients, ctx.outputs, strict=True)
    ]
    grad_x, grad_weights = _dispatch_backward(ctx, *dense)
    idle = isinstance(capacity, int) and capacity == 0
    if gradients[0] is None and ctx.needs_input_grad[0] and not idle:
        raise ArgumentError(
            "x requires grad, but none has come back through its cast, since FP8 rows cannot carry "
            "one; use routed.dequantize() or routed.grad_rows, or else detach x"
        )
    return grad_x, grad_weights, *(None,) * 5


class _Dispatched(torch.autograd.Function):
    """Records a call that has already been made. Its `anchor` always requires grad."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        _x, _weights, _anchor, routed, sms = inputs
        shape, routing, arrivals = routed._state
        weights = routed.weights
        _save_dispatch(ctx, routed.rows, weights is not None, (routing, arrivals, shape), sms)
        if not ctx.summable:
            ctx.mark_non_differentiable(routed.rows)
        return routed.rows, _no_rows(arrivals, 0) if weights is None else weights

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        return *_dispatch_backward(ctx, *gradients), None, None, None


_anchor = torch.empty(0, device="cpu", requires_grad=True)


def track_dispatch(routed: Routed, tokens: Tokens) -> None:
    x, weights = tokens.x, tokens.topk_weights
    if tokens.cast:
        shape, routing, arrivals = routed._state
        routed.grad_rows, routed._link = ops.straight_through(
            x, weights, routed.weights, routing, arrivals, shape, tokens.sms
        )
    else:
        routed.rows, routed._link = _Dispatched.apply(x, weights, _anchor, routed, tokens.sms)
    if weights is not None:
        # The link keeps the weights as they came, for the backward pass of sum "exact".
        row_weights = routed._link if tokens.in_layer else routed._link.clone()
        routed._labels = (row_weights, *routed._labels[1:])


def routed_from(result: tuple[Packed, bool], source: Packed) -> Routed:
    """Wraps what the extension's dispatch returned, and tells autograd of it if need be."""
    routed = Routed(*result[0])
    if result[1]:
        track_dispatch(routed, Tokens(*source))
    return routed


# ---- Combine ----


def combine_inputs(results: Results, bias: Bias) -> Packed:
    """The arguments of the operator."""
    plan, given = results.plan, results.weights
    shape, routing, arrivals = plan._state
    weights = row_weights = None
    if isinstance(given, Tensor):
        weights, row_weights = (given, None) if results.sum == "exact" else (None, given)
    elif given and plan._home_weights is not False:
        as_dispatched = results.sum == "exact" and plan._link is not None
        weights = plan._home_weights.detach() if isinstance(plan._home_weights, Tensor) else None
        row_weights = plan._link if as_dispatched else plan.weights
    biases = bias if isinstance(bias, tuple) else (bias, None)
    origins = None if weights is None and row_weights is None else plan.origins
    return (
        results.expert_outputs, weights, row_weights, results.side, *biases, plan._link, origins,
        routing, arrivals, shape, results.sum, results.cast, results.sms,
    )  # fmt: skip


def _set_up_combine(ctx: Any, inputs: Packed, output: Packed) -> None:
    rows, weights, row_weights, side, *biases, _, origins, routing, arrivals, shape = inputs[:-3]
    # The rows are needed only for the weights' gradient, but a peer's weights may be the ones.
    saved = (rows, weights if row_weights is None else None, row_weights, origins)
    ctx.save_for_backward(routing, arrivals, *(() if origins is None else saved))
    ctx.shape, ctx.sms = Shape(*shape)._replace(on_default_stream=0), inputs[-1]
    ctx.has_side, ctx.has_biases = side is not None, [bias is not None for bias in biases]
    if side is None:
        ctx.mark_non_differentiable(output[1])


def _weigh(grad: Tensor, plan: Packed, sms: int | None, *saved: Tensor) -> Gradients:
    """From the gradient of each row's token, those of the rows and of both kinds of weights."""
    rows, weights, row_weights, origins = saved
    # Adding to a float32 zero widens the product without a widened copy of either factor.
    dots = torch.addcmul(grad.new_zeros(1, dtype=torch.float32), grad, rows).sum(1)
    dots = torch.where(origins[:, 0] >= 0, dots, 0)  # experts may leave garbage in spare rows
    grad_weights, grad_row_weights = None, dots
    if row_weights is None:
        # The weights were given to the combine, so they need a round each way of their own.
        _, row_weights = _send_out(_no_rows(grad, weights.shape[0]), weights, plan, sms)
        _, grad_weights = _send_home(_no_rows(grad, rows.shape[0]), dots, plan, sms)
        grad_row_weights = None
    scale = torch.where(origins[:, 0] >= 0, row_weights, 0)[:, None]
    scaled = (grad * scale).to(grad.dtype) if torch.is_grad_enabled() else grad.mul_(scale)
    return scaled, grad_weights, grad_row_weights


def _combine_backward(ctx: Any, grad_sums: Tensor, grad_side: Tensor) -> Gradients:
    routing, arrivals, *weighing = ctx.saved_tensors
    plan = (routing, arrivals, ctx.shape)
    grad, side = _send_out(grad_sums, grad_side if ctx.has_side else None, plan, ctx.sms)
    gradients = _weigh(grad, plan, ctx.sms, *weighing) if weighing else (grad, None, None)
    biases = (grad_sums if present else None for present in ctx.has_biases)
    return *gradients, side if ctx.has_side else None, *biases, *(None,) * 8


class _Combined(torch.autograd.Function):
    """Records a call that has already been made, from the operator's inputs and its results."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Packed:
        output = tuple(inputs[-1])
        _set_up_combine(ctx, inputs[:-1], output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        return *_combine_backward(ctx, *gradients), None


def _check_row_weights(plan: Plan) -> None:
    """Without a link, the backward pass has only the row weights that the caller can reach."""
    if plan._link is None and plan._home_weights is not False:
        label = plan._labels[WEIGHTS]
        if (label if isinstance(label, Tensor) else plan._state[2])._version:
            raise ArgumentError(
                "routed.weights, or an array that shares its memory, has been modified in place, "
                "which sum 'exact' would apply only to the gradient; change a copy"
            )


def track_combine(result: Any, results: Results, bias: Bias) -> Combined:
    if results.weights is True and results.sum == "exact":
        _check_row_weights(results.plan)
    if results.buffer is not None and results.weights is not False:
        # The backward needs the rows, and the buffer will have been refilled by then.
        results = results._replace(expert_outputs=results.expert_outputs.clone())
    output = [result, _no_rows(result, 0)] if results.side is None else list(result)
    sums, side = _Combined.apply(*combine_inputs(results, bias), output)
    return sums if results.side is None else (sums, side)


for _operator in (ops.dispatch, ops.replay):
    for _overload in (_operator.default, _operator.repeatable):
        register_autograd(_overload, _dispatch_operator_backward, _set_up_dispatch)
for _overload in (ops.combine.default, ops.combine.repeatable):
    register_autograd(_overload, _combine_backward, _set_up_combine)
register_autograd(ops.straight_through, _straight_through_backward, _set_up_straight_through)
