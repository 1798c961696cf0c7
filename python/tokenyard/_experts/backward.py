"""The backward pass of a whole layer's call.

Each pass replays its dispatch with the gradients of the tokens' sums, and combines those of the
rows. It needs no expert's result: a router weight's gradient is `(grad @ down) . activations`, and
all others follow from that product.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard._calls import tracing
from tokenyard._calls.arguments import Packed, Results, Tokens
from tokenyard._calls.routed import Outputs, Plan, Routed, Shape
from tokenyard._calls.sizes import GroupSizes
from tokenyard._errors import ArgumentError
from tokenyard._experts import kernels, plain
from tokenyard._experts.call import Call, abandon, path_of, rounds
from tokenyard._experts.grouped import grouped_linear, is_spare, weight_gradient, weight_gradient_op
from tokenyard._experts.weights import FP8, ExpertWeights

T = TypeVar("T")

PARAMETERS = ("up", "down", "up_bias", "down_bias")


class Pass(NamedTuple):
    """What the forward pass keeps of one pass."""

    plan: Plan
    rows: Tensor
    preactivations: Tensor | None
    """Without the kernels, they are computed again."""

    def split(self) -> tuple[Packed, Packed]:
        """Its tensors and the rest, each with None in the other's places."""
        (shape, *memories), labels = self.plan._state, self.plan._labels
        # A hook may bring the memories back on any stream.
        shape = tuple(Shape(*shape)._replace(on_default_stream=0))
        parts = self.rows, self.preactivations, shape, *memories, *labels
        tensors = tuple(part if isinstance(part, Tensor) else None for part in parts)
        return tensors, tuple(None if isinstance(part, Tensor) else part for part in parts)

    @classmethod
    def join(cls, tensors: Iterator[Tensor | None], rest: Packed) -> "Pass":
        parts: list[Any] = [b if a is None else a for b, a in zip(rest, tensors, strict=False)]
        rows, preactivations, shape, routing, arrivals, *labels = parts
        plan = Plan((shape, routing, arrivals), tuple(labels), False, None, None)
        return cls(plan, rows, preactivations)


Passes = list[Pass]


def is_wanted(call: Call) -> bool:
    tensors = (call.x, call.scales, call.weights, *call.experts[:6])
    wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    if wanted and call.experts.up.dtype == FP8:
        raise ArgumentError(
            "Group.layer has no backward pass for experts in FP8, but an argument requires grad: "
            "call it under torch.no_grad(), or train with tokenyard.nn.Experts"
        )
    return wanted


def track(group: GroupSizes, call: Call, passes: Passes, out: Tensor) -> Tensor:
    """Tells autograd of a call that has been made."""
    parameters = (getattr(call.experts, name) for name in PARAMETERS)
    tracked: Tensor = _Layer.apply((group, call, passes, out), call.x, call.weights, *parameters)
    return tracked


def _seating(group: GroupSizes, call: Call) -> Packed:
    """What decides where a token goes, beside its ids."""
    return group._epoch, call.placement and call.placement.experts


def _with_bias(dots: Tensor, grad: Tensor, plan: Plan, experts: ExpertWeights) -> Tensor:
    """Each row's result times its token's gradient, from the same without the down bias."""
    if experts.down_bias is None:
        return dots
    biases = functional.pad(experts.down_bias.float(), (0, 0, 0, 1))  # for spare rows, of id -1
    return dots + (biases[plan.ids] * grad).sum(1)


def _matrix_gradient(matrix: Tensor, grad: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
    """Laid out as the matrix is, or autograd would copy it."""
    run = weight_gradient_op if torch.is_grad_enabled() else weight_gradient
    if matrix.is_contiguous():
        return run(grad, rows, offsets, True)
    return run(rows, grad, offsets, True).mT


def _bias_gradient(bias: Tensor, grad: Tensor, plan: Plan, offsets: Tensor) -> Tensor:
    ids = plan.ids.masked_fill(is_spare(grad, offsets)[:, 0], -1)
    sums = grad.new_zeros(len(bias) + 1, bias.size(1))
    return sums.index_put_((ids,), grad, accumulate=True)[:-1].to(bias.dtype)


def parameter_gradient(
    name: str, parameter: Tensor, kept: Pass, offsets: Tensor, weights: Tensor | None, grad: Tensor,
    of: kernels.Gradients,
) -> Tensor:  # fmt: skip
    """Of one of `PARAMETERS`, from the arguments and the result of `kernels.backward`."""
    if name == "up":
        return _matrix_gradient(parameter, of.preactivations, kept.rows, offsets)
    if name == "down":
        return _matrix_gradient(parameter, grad, of.activations, offsets)
    if name == "up_bias":
        return _bias_gradient(parameter, of.preactivations.float(), kept.plan, offsets)
    weighted = grad.float() if weights is None else grad * weights[:, None]
    return _bias_gradient(parameter, weighted, kept.plan, offsets)


class _Backward:
    """One backward pass, of two rounds for each pass. Parameters' gradients gather in `.grad`."""

    def __init__(self, group: GroupSizes, passes: int, fused: bool) -> None:
        self._group, self._fused, self.rounds_left = group, fused, 2 * passes

    def _round(self, call: Callable[..., T], *arguments: Any) -> T:
        self.rounds_left -= 1  # a call that raises has made its round too
        return call(*arguments)

    def _replay(self, grad: Tensor, kept: Pass) -> Routed:
        """Its offsets are its own, so that if it fails no row counts as written."""
        tokens = Tokens(grad, replay=kept.plan)
        target = None, False, Outputs(offsets=torch.empty_like(kept.plan.offsets)), None, None
        return self._round(tracing.dispatch_eagerly, self._group, tokens, target)

    def _combine(self, of_rows: Tensor, dots: Tensor, plan: Plan) -> Packed:
        """Returns the gradients of the pass's tokens, and of their weights."""
        results = Results(of_rows, plan, "exact", False, dots)
        gradients: Packed = self._round(self._group._native.combine, results, (None,) * 4)[0]
        return gradients

    def _on_pytorch(self, kept: Pass, grad: Routed, experts: ExpertWeights) -> Packed:
        plan, rows = kept.plan, kept.rows.detach().requires_grad_()
        of_sums = grad.rows.masked_fill(is_spare(grad.rows, grad.offsets), 0)
        with torch.enable_grad():
            product = grouped_linear(of_sums, plan, experts.down.mT, None).float()
            dots = (product * plain.activations(rows, plan, experts)).sum(1)
            dots = _with_bias(dots, of_sums, plan, experts)
        torch.autograd.backward(dots, plan.weights)
        assert rows.grad is not None
        return self._combine(rows.grad, dots.detach(), plan)

    def _on_kernels(self, kept: Pass, grad: Routed, experts: ExpertWeights) -> Packed:
        plan, _, preactivations = kept
        assert preactivations is not None
        offsets, weights, fused = grad.offsets, plan.weights, plan if self._fused else None
        of = kernels.backward(
            self._group._handle, grad.rows, offsets, weights, preactivations, experts, fused
        )
        of_tokens = self._combine(of.rows, _with_bias(of.weights, grad.rows, plan, experts), plan)
        for name in PARAMETERS:
            if (leaf := getattr(experts, name)) is not None and leaf.requires_grad:
                more = parameter_gradient(name, leaf, kept, offsets, weights, grad.rows, of)
                leaf.grad = more if leaf.grad is None else leaf.grad.add_(more)
        return of_tokens

    def run(self, ctx: Any, grad: Tensor, experts: ExpertWeights, passes: Passes) -> Packed:
        each = []
        for part, kept in zip(ctx.call.parts(self._group.max_tokens), passes, strict=True):
            run = self._on_pytorch if kept.preactivations is None else self._on_kernels
            each.append(run(kept, self._replay(grad[part], kept), experts))
        of_tokens = each[0] if len(each) == 1 else map(torch.cat, zip(*each, strict=True))
        leaves = (getattr(experts, name) for name in PARAMETERS)
        return *of_tokens, *(None if leaf is None else leaf.grad for leaf in leaves)


def _restore(ctx: Any) -> tuple[ExpertWeights, Passes]:
    if torch.is_grad_enabled():
        raise ArgumentError("Group.layer has no second derivative, but create_graph is set")
    if _seating(ctx.group, ctx.call) != ctx.seating:
        raise ArgumentError(
            "the group's ranks or the placement have changed since this layer's forward pass; "
            "repeat that"
        )
    saved, count = ctx.saved_tensors, len(PARAMETERS)
    leaves = {
        name: None if tensor is None else tensor.detach().requires_grad_(wanted)
        for name, tensor, wanted in zip(PARAMETERS, saved, ctx.needs_input_grad[3:], strict=False)
    }
    tensors = iter(saved[count:])
    return ctx.call.experts._replace(**leaves), [Pass.join(tensors, rest) for rest in ctx.passes]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        (ctx.group, call, passes, out), _x, _weights, *parameters = inputs
        # Only autograd holds tensors, so that a checkpoint or a hook can take them away. One that
        # computes them again may route otherwise, so rows and their plan come back together.
        tensors, ctx.passes = zip(*map(Pass.split, passes), strict=True)
        ctx.save_for_backward(*parameters, *(tensor for each in tensors for tensor in each))
        ctx.seating = _seating(ctx.group, call)
        ctx.call = call._replace(
            x=None, ids=None, weights=None, lost=None,
            experts=call.experts._replace(**dict.fromkeys(PARAMETERS)),
        )  # fmt: skip
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Packed:
        group, most = ctx.group, ctx.call.most_tokens
        try:
            experts, passes = _restore(ctx)
            top_k = Shape(*passes[0].plan._state[0]).top_k
            fused = passes[0].preactivations is not None and (
                path_of(group, experts, most, top_k, ctx.call.placement) == "fused"
            )
        except Exception:
            with rounds(group, most) as count:
                abandon(group, 2 * count)
            raise
        with rounds(group, most, fused) as count, torch.autocast(group.device.type, enabled=False):
            backward = _Backward(group, count, fused)
            try:
                of_inputs = backward.run(ctx, gradients[0], experts, passes)
            except Exception:
                abandon(group, backward.rounds_left)
                raise
        group._native.check()
        return None, *of_inputs
