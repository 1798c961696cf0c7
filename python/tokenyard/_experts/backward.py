"""The backward pass of a whole layer's call.

The forward pass is that of inference, bit for bit, and keeps only its inputs. So each pass here
sends the tokens out again, with their gradients, and repeats the first GEMM. It needs no second
one: a router weight's gradient is `(grad @ down) . activations`, and all others follow from that
product.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard._calls import tracing
from tokenyard._calls.arguments import Packed, Results, Tokens
from tokenyard._calls.routed import Routed
from tokenyard._calls.sizes import GroupSizes
from tokenyard._errors import ArgumentError
from tokenyard._experts import plain
from tokenyard._experts.call import Call
from tokenyard._experts.grouped import grouped_linear
from tokenyard._experts.weights import FP8, ExpertWeights

_PARAMETERS = ("up", "down", "up_bias", "down_bias")


def is_wanted(call: Call) -> bool:
    tensors = (call.x, call.scales, call.weights, *call.experts[:6])
    wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    if wanted and call.experts.up.dtype == FP8:
        raise ArgumentError(
            "Group.layer has no backward pass for experts in FP8, but an argument requires grad: "
            "call it under torch.no_grad(), or train with tokenyard.nn.Experts"
        )
    return wanted


def track(group: GroupSizes, call: Call, out: Tensor) -> Tensor:
    """Tells autograd of a call that has been made."""
    parameters = (getattr(call.experts, name) for name in _PARAMETERS)
    tracked: Tensor = _Layer.apply((group, call, out), call.ids, call.x, call.weights, *parameters)
    return tracked


def _seating(group: GroupSizes, call: Call) -> Packed:
    """What decides where a token goes, beside its ids."""
    return group._epoch, call.placement and call.placement.experts


def _dots(rows: Tensor, grad: Tensor, routed: Routed, experts: ExpertWeights) -> Tensor:
    """Each row's result times its token's gradient."""
    inner = plain.activations(rows, routed, experts)
    dots = (grouped_linear(grad, routed, experts.down.mT, None).float() * inner).sum(1)
    if experts.down_bias is None:
        return dots
    biases = functional.pad(experts.down_bias.float(), (0, 0, 0, 1))  # for spare rows, of id -1
    return dots + (biases[routed.ids] * grad).sum(1)


def _run_pass(group: GroupSizes, call: Call, grad: Tensor, part: slice) -> Packed:
    """Returns the gradients of those tokens and their weights, and adds to the experts'."""
    routed = call.dispatch(group, part, grad=True)
    replay = Tokens(grad[part], replay=routed, grad=True)
    grad_rows = tracing.dispatch_eagerly(group, replay, (None, False, None, None, None)).rows
    rows = routed.rows.detach().requires_grad_()
    with torch.enable_grad(), torch.autocast(group.device.type, enabled=False):
        dots = _dots(rows, grad_rows, routed, call.experts)
    torch.autograd.backward(dots, routed.weights)
    assert rows.grad is not None
    results = Results(rows.grad, routed, "exact", False, dots.detach())
    gradients: Packed = group._native.combine(results, (None, None, None, None))[0]
    return gradients


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        (ctx.group, call, out), *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.seating = _seating(ctx.group, call)
        # Only autograd holds the tensors, so that a checkpoint or a hook can take them away.
        experts = call.experts._replace(**dict.fromkeys(_PARAMETERS))
        ctx.call = call._replace(x=None, ids=None, weights=None, lost=None, experts=experts)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Packed:
        group, (ids, x, weights, *saved) = ctx.group, ctx.saved_tensors
        if _seating(group, ctx.call) != ctx.seating:
            raise ArgumentError(
                "the group's ranks or the placement have changed since this layer's forward pass; "
                "repeat that"
            )
        leaves = [
            None if tensor is None else tensor.detach().requires_grad_(wanted)
            for tensor, wanted in zip(saved, ctx.needs_input_grad[4:], strict=True)
        ]
        experts = ctx.call.experts._replace(**dict(zip(_PARAMETERS, leaves, strict=True)))
        call = ctx.call._replace(x=x.detach(), ids=ids, weights=weights.detach(), experts=experts)
        passes = [_run_pass(group, call, gradients[0], p) for p in call.parts(group.max_tokens)]
        of_tokens = passes[0] if len(passes) == 1 else map(torch.cat, zip(*passes, strict=True))
        return None, None, *of_tokens, *(None if leaf is None else leaf.grad for leaf in leaves)
