"""The kernels alone under autograd, for a layer that makes its own dispatch and combine."""

from typing import Any

import torch
from torch import Tensor

from tokenyard._calls.arguments import Packed
from tokenyard._calls.routed import DENSE, Plan, Routed
from tokenyard._experts import kernels, plain
from tokenyard._experts.backward import PARAMETERS, Pass, parameter_gradient
from tokenyard._experts.grouped import clear, grouped_linear, is_spare
from tokenyard._experts.weights import ExpertWeights, check, check_shape


def compute(group: int, routed: Routed, experts: ExpertWeights, weights: Tensor | None) -> Tensor:
    """As `kernels.compute` in bfloat16, and with the same bits."""
    check(experts, routed.rows.device, len(routed.offsets) - 1)
    check_shape("x", routed.rows, (len(routed.rows), experts.down.size(1)))
    parameters = (getattr(experts, name) for name in PARAMETERS)
    out: Tensor = _Experts.apply((group, routed, experts), routed.rows, weights, *parameters)[0]
    return out


def _has_spare_rows(plan: Plan, rows: Tensor) -> bool:
    """The kernels leave those unwritten, and anomaly detection would find what lies there."""
    return not plan._state[0][DENSE] and len(rows) > 0


def _on_kernels(
    group: int, kept: Pass, experts: ExpertWeights, weights: Tensor | None, grad: Tensor
) -> kernels.Gradients:
    assert kept.preactivations is not None
    offsets = kept.plan.offsets
    of = kernels.backward(group, grad, offsets, weights, kept.preactivations, experts, None)
    if _has_spare_rows(kept.plan, grad):
        of.weights.masked_fill_(is_spare(grad, offsets)[:, 0], 0)
        of = of._replace(rows=clear(of.rows, offsets, per_expert=False))
    return of


@torch.enable_grad()
def _differentiably(
    kept: Pass, experts: ExpertWeights, weights: Tensor | None, grad: Tensor, of_kept: Tensor | None
) -> kernels.Gradients:
    """The same in PyTorch, for a second derivative. That reaches the preactivations too."""
    assert kept.preactivations is not None
    plan, spare = kept.plan, is_spare(grad, kept.plan.offsets)
    wide = kept.preactivations.masked_fill(spare, 0).float()
    weight = 1.0 if weights is None else weights[:, None].masked_fill(spare, 0)
    activations = plain.activate(wide, experts)
    product = grouped_linear(grad, plan, experts.down.mT, None).float()
    (slopes,) = torch.autograd.grad(activations, wide, product * weight, create_graph=True)
    slopes = (slopes if of_kept is None else slopes + of_kept).to(grad.dtype)
    of_rows = grouped_linear(slopes, plan, experts.up.mT, None)
    weighted = (activations * weight).to(grad.dtype)
    return kernels.Gradients(of_rows, (product * activations).sum(1), slopes, weighted)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        (ctx.group, routed, experts), rows, weights, *parameters = inputs
        out, preactivations = kernels.forward(ctx.group, routed, weights, experts, False)
        if weights is None and _has_spare_rows(routed, rows):  # the combine differentiates by them
            out = clear(out, routed.offsets, per_expert=False)
        tensors, ctx.rest = Pass(routed, rows, preactivations).split()
        tensors = (
            tensors if ctx.needs_input_grad[3] else (None, *tensors[1:])
        )  # only `up` needs rows
        ctx.save_for_backward(weights, *parameters, *tensors)
        ctx.experts, ctx.shape = experts._replace(**dict.fromkeys(PARAMETERS)), out.shape
        ctx.set_materialize_grads(False)
        return out, preactivations

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Packed:
        saved, (grad, of_kept) = iter(ctx.saved_tensors), gradients
        weights = next(saved)
        experts = ctx.experts._replace(**dict(zip(PARAMETERS, saved, strict=False)))
        kept = Pass.join(saved, ctx.rest)
        grad = experts.down.new_zeros(ctx.shape) if grad is None else kernels.readable(grad)
        with torch.autocast(grad.device.type, enabled=False):
            if of_kept is None and not torch.is_grad_enabled():
                of = _on_kernels(ctx.group, kept, experts, weights, grad)
            else:
                of = _differentiably(kept, experts, weights, grad, of_kept)
            arrays = kept, kept.plan.offsets, weights, grad, of
            of_parameters = [
                parameter_gradient(name, getattr(experts, name), *arrays) if wanted else None
                for name, wanted in zip(PARAMETERS, ctx.needs_input_grad[3:], strict=True)
            ]
        return None, of.rows, None if weights is None else of.weights, *of_parameters
