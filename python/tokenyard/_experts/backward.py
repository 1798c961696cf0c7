"""The backward pass of a whole layer's call.

The forward pass is that of inference, bit for bit, and keeps only its inputs. So each pass here
sends the tokens out again, with their gradients, and repeats the first GEMM. It needs no second
one: a router weight's gradient is `(grad @ down) . activations`, and all others follow from that
product.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard._calls import tracing
from tokenyard._calls.arguments import OWN_TAG, Packed, Results, Tokens
from tokenyard._calls.routed import Routed
from tokenyard._calls.sizes import GroupSizes
from tokenyard._errors import ArgumentError
from tokenyard._experts import plain
from tokenyard._experts.call import Call, abandon, rounds
from tokenyard._experts.grouped import grouped_linear
from tokenyard._experts.weights import FP8, ExpertWeights

T = TypeVar("T")

_DEFAULT_TARGET = (None, False, None, None, None)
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


class _Backward:
    """One backward pass, of three rounds for each pass."""

    def __init__(self, group: GroupSizes, passes: int) -> None:
        self._group, self.rounds_left = group, 3 * passes

    def _round(self, call: Callable[..., T], *arguments: Any, **options: Any) -> T:
        self.rounds_left -= 1  # a call that raises has made its round too
        return call(*arguments, **options)

    def _run_pass(self, call: Call, grad: Tensor, part: slice) -> Packed:
        """Returns the gradients of those tokens and their weights, and adds to the experts'."""
        group = self._group
        routed = self._round(call.dispatch, group, part, grad=True)
        replay = Tokens(grad[part], replay=routed, grad=True)
        grad_rows = self._round(tracing.dispatch_eagerly, group, replay, _DEFAULT_TARGET).rows
        rows = routed.rows.detach().requires_grad_()
        with torch.enable_grad(), torch.autocast(group.device.type, enabled=False):
            dots = _dots(rows, grad_rows, routed, call.experts)
        torch.autograd.backward(dots, routed.weights)
        assert rows.grad is not None
        results = Results(rows.grad, routed, "exact", False, dots.detach())
        gradients: Packed = self._round(group._native.combine, results, (None,) * 4)[0]
        return gradients

    def run(self, ctx: Any, grad: Tensor) -> Packed:
        if torch.is_grad_enabled():
            raise ArgumentError("Group.layer has no second derivative, but create_graph is set")
        if _seating(self._group, ctx.call) != ctx.seating:
            raise ArgumentError(
                "the group's ranks or the placement have changed since this layer's forward pass; "
                "repeat that"
            )
        ids, x, weights, *saved = ctx.saved_tensors
        leaves = [
            None if tensor is None else tensor.detach().requires_grad_(wanted)
            for tensor, wanted in zip(saved, ctx.needs_input_grad[4:], strict=True)
        ]
        experts = ctx.call.experts._replace(**dict(zip(_PARAMETERS, leaves, strict=True)))
        call = ctx.call._replace(x=x.detach(), ids=ids, weights=weights.detach(), experts=experts)
        passes = [self._run_pass(call, grad, part) for part in call.parts(self._group.max_tokens)]
        of_tokens = passes[0] if len(passes) == 1 else map(torch.cat, zip(*passes, strict=True))
        return *of_tokens, *(None if leaf is None else leaf.grad for leaf in leaves)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        (ctx.group, call, out), *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.seating = _seating(ctx.group, call)
        # Only autograd holds the tensors, so that a checkpoint or a hook can take them away.
        ctx.call = call._replace(
            x=None, ids=None, weights=None, lost=None,
            experts=call.experts._replace(**dict.fromkeys(_PARAMETERS)),
            tag=ctx.group._layers_in_grad_mode % OWN_TAG,
        )  # fmt: skip
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Packed:
        with rounds(ctx.group, ctx.call.most_tokens) as passes:
            backward = _Backward(ctx.group, passes)
            try:
                return None, None, *backward.run(ctx, gradients[0])
            except Exception:
                abandon(ctx.group, backward.rounds_left)
                raise
