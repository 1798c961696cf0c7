"""What `torch.compile` sees of a call: its operator.

A call that no operator covers, or with bad input, breaks the graph and runs eagerly.
"""

from typing import Any

import torch
from torch import Tensor

from tokenyard._calls import autograd, ops
from tokenyard._calls.arguments import Bias, Capacity, Combined, Packed, Results, Tokens
from tokenyard._calls.routed import CASTS, SCALE_FORMATS, Plan, Routed, Shape
from tokenyard._calls.sizes import GroupSizes
from tokenyard._runtime.placement import Placement


def _choose(operator: Any) -> Any:
    from tokenyard._calls.dynamo import in_checkpoint  # importing Dynamo takes seconds

    repeats = torch.compiler.is_dynamo_compiling() and in_checkpoint()
    return operator.repeatable if repeats else operator.default


def _is_matrix(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dim() == 2


def _shape(group: GroupSizes, tokens: Tokens, choices: Tensor, capacity: Capacity) -> Shape:
    masked, drops = tokens.mask is not None, tokens.overflow == "drop"
    top_k = group.top_k if masked else choices.shape[1]
    experts = group._count_local(tokens.num_experts, tokens.placement)
    stride = tokens.expert_stride or 0
    if not (capacity is None or isinstance(capacity, str)):
        rows = capacity
    elif stride:
        rows = experts * stride
    else:
        rows = group.worst_case_rows(
            tokens.x.shape[0],
            top_k=top_k,
            layout="rank" if tokens.layout == "rank" else "expert",
            alignment=tokens.alignment,
            num_experts=tokens.num_experts,
            placement=tokens.placement,
        )
    return Shape(
        group._handle, tokens.x.shape[0], top_k, tokens.num_experts or group.num_experts, experts,
        4 if masked or choices.dtype == torch.int32 else 8, int(tokens.layout == "rank"),
        tokens.alignment, stride, int(masked), rows, 0, 0,
        0 if tokens.placement is None else tokens.placement._name.shape[0], tokens.tag,
        group.ranks * max(group.max_tokens, tokens.x.shape[0]) if drops else 0,
    )  # fmt: skip


def _fits_operator(group: GroupSizes, tokens: Tokens, capacity: Capacity) -> bool:
    """The operators check the rest when they run."""
    if not _is_matrix(tokens.x):
        return False
    if tokens.cast not in CASTS or tokens.scale_format not in SCALE_FORMATS:
        return False
    if tokens.overflow not in ("raise", "drop"):
        return False
    if (tokens.scales if tokens.cast else tokens.global_scale) is not None:
        return False
    if tokens.placement is not None and (
        not isinstance(tokens.placement, Placement) or tokens.topk_idx is None
    ):
        return False
    if not isinstance(tokens.tag, int | torch.SymInt):
        return False
    spaced = tokens.alignment != 1 or tokens.expert_stride or tokens.num_experts
    if tokens.replay is not None:
        plain = tokens.topk_idx is None and tokens.mask is None and capacity is None
        plain = plain and tokens.layout == "expert" and not spaced and not tokens.tag
        plain = plain and tokens.overflow == "raise"
        return plain and _is_ours(group, tokens.replay)
    if isinstance(capacity, str):
        sized = capacity in ("exact", "worst_case")
    else:
        sized = capacity is None or capacity >= 0
    routed_once = _is_matrix(tokens.topk_idx) != _is_matrix(tokens.mask)
    return sized and routed_once and tokens.layout in ("expert", "rank") and tokens.alignment > 0


def _is_ours(group: GroupSizes, plan: object) -> bool:
    return isinstance(plan, Plan) and plan._state[0][0] == group._handle


def dispatch(group: GroupSizes, tokens: Tokens, target: Packed) -> Routed:
    capacity, scale_layout, out, _, waits = target
    if out is not None or waits is not None or not _fits_operator(group, tokens, capacity):
        return torch.compiler.disable(dispatch_eagerly)(group, tokens, target)  # type: ignore[no-any-return]
    inputs = (tokens.x, tokens.topk_weights, tokens.scales)
    needs_grad = tokens.grad and any(t is not None and t.requires_grad for t in inputs[:2])
    if tokens.cast:  # its gradient takes another operator
        inputs = (
            tokens.x.detach(),
            None if inputs[1] is None else inputs[1].detach(),
            tokens.global_scale,
        )
    encoding = (
        tokens.cast, tokens.scale_format, scale_layout, tokens.grad, tokens.in_layer, tokens.sms,
    )  # fmt: skip
    if tokens.replay is not None:
        state, labels = tokens.replay._state, tokens.replay._labels[1:]
        rows, scales, weights = _choose(ops.replay)(
            *inputs, state[1], state[2], state[0], *encoding
        )
    else:
        choices = tokens.topk_idx if tokens.mask is None else tokens.mask
        assert choices is not None
        shape = _shape(group, tokens, choices, capacity)
        if (capacity is None or capacity == "exact") and not tokens.expert_stride:
            counted = _choose(ops.count)(
                *inputs, choices, list(shape), capacity == "exact", *encoding
            )
            shape = shape._replace(capacity=counted.shape[0], dense=counted.shape[1])
        sizes = (group.ranks, *group._plan_words)
        rows, scales, weights, *arrays, routing, arrivals = _choose(ops.dispatch)(
            *inputs, choices, list(shape), sizes, *encoding
        )
        ids, origins, counts, offsets, source_counts, dropped = arrays
        state = (tuple(shape), routing, arrivals)
        labels = (
            ids, origins, counts, None if shape.by_rank else offsets, source_counts,
            dropped if tokens.overflow == "drop" else None,
        )  # fmt: skip

    weighted, scaled = tokens.topk_weights is not None, tokens.cast or tokens.scales is not None
    at_home = weighted and not Shape(*state[0]).by_rank
    routed = Routed(
        state, (weights if weighted else None, *labels), at_home, None, weights, rows,
        scales if scaled else None, 0, CASTS.index(tokens.cast), tokens.global_scale, None,
    )  # fmt: skip
    if tokens.cast and needs_grad:
        autograd.track_dispatch(routed, tokens)
    if at_home and tokens.replay is not None and tokens.topk_weights is not None:
        routed._home_weights = tokens.topk_weights
    if at_home:
        # As in `track_dispatch`. The compiler drops this copy unless it is needed.
        routed._labels = (routed._link.clone(), *labels)  # type: ignore[union-attr]
    return routed


def combine(
    group: GroupSizes, results: Results, bias: Bias, out: Any, waits: Any, lost: Any
) -> Combined:
    fits = _is_matrix(results.expert_outputs) and _is_ours(group, results.plan)
    fits = fits and results.cast in (None, "mxfp8")
    writes = out is not None or waits is not None or lost is not None
    if writes or results.buffer is not None or not fits:
        return torch.compiler.disable(_combine_eagerly)(group, results, (bias, out, waits, lost))  # type: ignore[no-any-return]
    sums, side = _choose(ops.combine)(*autograd.combine_inputs(results, bias))
    return sums if results.side is None else (sums, side)


def dispatch_eagerly(group: GroupSizes, tokens: Tokens, target: Packed) -> Routed:
    return autograd.routed_from(group._native.dispatch(tokens, target), tokens)


def _combine_eagerly(group: GroupSizes, results: Results, target: Packed) -> Any:
    result, tracked = group._native.combine(results, target)
    return autograd.track_combine(result, results, target[0]) if tracked else result
