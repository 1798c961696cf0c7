"""The two calls as PyTorch operators, for compiled graphs and for backward passes.

A plan is passed as its shape and its two memories. An output that a call lacks is an empty tensor.
With a cast, `scales` is its global scale.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from tokenyard import _native
from tokenyard._calls.arguments import BLOCKED, COLUMN_MAJOR, SEPARATE_ALL, Packed, Results, Tokens
from tokenyard._calls.library import define, library
from tokenyard._calls.routed import WEIGHTS, Plan, Shape
from tokenyard._calls.sizes import cast_scales, plan_words
from tokenyard._runtime.lifetime import find
from tokenyard._runtime.placement import find as find_placement

_TOKENS = "Tensor x, Tensor? weights, Tensor? scales"
_PLAN = "Tensor? routing, Tensor arrivals, SymInt[] shape"
_ENCODING = "str? cast, str scale_format, int scale_layout, bool zeroed, bool in_layer, SymInt? sms"
_SCHEMAS = {
    # Sends, waits for the counts, and returns a tensor of [capacity, dense, 0]. The `dispatch` that
    # follows, with the same inputs, only receives. Inductor cannot have one operator do both.
    "count": f"({_TOKENS}, Tensor choices, SymInt[] shape, bool exact, {_ENCODING}) -> Tensor",
    # `sizes` is the rank count, then the extension's `plan_words`. All that decides an output's
    # size is an argument, since that is what compiled graphs are cached by.
    "dispatch": f"({_TOKENS}, Tensor choices, SymInt[] shape, SymInt[] sizes, "
    f"{_ENCODING}) -> ({', '.join(['Tensor'] * 11)})",
    "replay": f"({_TOKENS}, {_PLAN}, {_ENCODING}) -> (Tensor, Tensor, Tensor)",
    "combine": "(Tensor rows, Tensor? weights, Tensor? row_weights, Tensor? side, Tensor? bias0, "
    f"Tensor? bias1, Tensor? link, Tensor? origins, {_PLAN}, str sum, str? cast, "
    "SymInt? sms) -> (Tensor, Tensor)",
    "straight_through": f"(Tensor x, Tensor? weights, Tensor? row_weights, {_PLAN}, SymInt? sms)"
    " -> (Tensor, Tensor)",
}

_sent: dict[tuple[int, int], _native.Call] = {}
"""By group and thread, between `count` and `dispatch`."""


def _or_empty(like: Tensor, dtype: torch.dtype, tensor: Tensor | None) -> Tensor:
    return like.new_empty(0, dtype=dtype) if tensor is None else tensor


def _plan(routing: Tensor | None, arrivals: Tensor, fields: Sequence[int]) -> Plan:
    return Plan((tuple(fields), routing, arrivals), (None,) * 7, True, None, None)


def _tokens(inputs: Packed, shape: Shape, encoding: Packed) -> Tokens:
    x, weights, scales, choices = inputs
    cast, scale_format, _, zeroed, in_layer, sms = encoding
    topk_idx, mask = (None, choices) if shape.masked else (choices, None)
    return Tokens(
        x, topk_idx, weights, mask, None, "rank" if shape.by_rank else "expert", shape.alignment,
        shape.expert_stride or None, shape.num_experts, cast, scale_format,
        None if cast else scales, sms, find_placement(shape.placement) if shape.placement else None,
        shape.tag, "drop" if shape.most_arrivals else "raise", scales if cast else None, in_layer,
        grad=zeroed,
    )  # fmt: skip


def _count(*arguments: Any) -> Tensor:
    """The shape's capacity is the one to use if the host may not wait."""
    x, shape, exact = arguments[0], Shape(*arguments[4]), arguments[5]
    native, rows = find(shape.group), shape.capacity
    capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    call = native.dispatch_send(_tokens(arguments[:4], shape, arguments[6:]), True)
    if waits := exact or not capturing:
        rows, _, _ = call.counts()
    _sent[shape.group, threading.get_ident()] = call
    return torch.empty((rows, int(waits), 0), dtype=torch.int32, device=x.device)


def _dispatch(*arguments: Any) -> tuple[Tensor, ...]:
    x, shape, encoding = arguments[0], Shape(*arguments[4]), arguments[6:]
    native, target = find(shape.group), (shape.capacity, encoding[2], None, SEPARATE_ALL, None)
    # A checkpoint may repeat this without its `count`, whose answer it has kept.
    if call := _sent.pop((shape.group, threading.get_ident()), None):
        result, _ = call.receive(target)
    else:
        result, _ = native.dispatch(_tokens(arguments[:4], shape, encoding), target)
    (_, routing, arrivals), (row_weights, *labels), _, _, _, rows, row_scales, *_ = result
    floats = [_or_empty(x, torch.float32, tensor) for tensor in (row_scales, row_weights)]
    integers = [_or_empty(x, torch.int32, label) for label in labels]
    return (rows, *floats, *integers, routing, arrivals)


def _replay(x: Tensor, weights: Tensor | None, scales: Tensor | None, *rest: Any) -> Packed:
    plan = _plan(*rest[:3])
    cast, scale_format, scale_layout, zeroed, in_layer, sms = rest[3:]
    source = Tokens(
        x, None, weights, replay=plan, cast=cast, scale_format=scale_format,
        scales=None if cast else scales, sms=sms, global_scale=scales if cast else None,
        in_layer=in_layer, grad=zeroed,
    )  # fmt: skip
    result, _ = find(plan._state[0][0]).dispatch(
        source, (None, scale_layout, None, SEPARATE_ALL, None)
    )
    _, labels, _, _, _, rows, row_scales, *_ = result
    return (rows, *(_or_empty(x, torch.float32, t) for t in (row_scales, labels[WEIGHTS])))


def _combine(rows: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """`link` and `origins` serve only the backward pass, as do `row_weights` with sum exact.

    That sum applies the plan's own weights if it has `row_weights` and no `weights`.
    """
    weights, row_weights, side, bias0, bias1, _link, _origins, *state, sum, cast, sms = rest
    plan = _plan(*state)
    if sum != "exact":
        weights = row_weights
    elif weights is None:
        weights = row_weights is not None
    source = Results(rows, plan, sum, weights, side, sms=sms, cast=cast)
    result, _ = find(plan._state[0][0]).combine(source, ((bias0, bias1), None, None, None))
    return result if isinstance(result, tuple) else (result, _or_empty(rows, torch.float32, None))


def _fake_scales(x: Tensor, scales: Tensor | None, shape: Shape, *encoding: Any) -> Tensor:
    cast, scale_format, layout = encoding[:3]
    if cast:
        columns, dtype = cast_scales(x.shape[1], cast, scale_format)
    elif scales is not None:
        columns, dtype = scales.shape[1], scales.dtype
    else:
        return _or_empty(x, torch.float32, None)
    packing = 4 // dtype.itemsize if cast else 1
    rows = shape.expert_stride or shape.capacity
    if layout == BLOCKED:
        experts = (shape.local_experts,) if shape.expert_stride else ()
        return x.new_empty((*experts, (rows + 127) // 128, columns, 32, 4, packing), dtype=dtype)
    if layout != COLUMN_MAJOR:
        return x.new_empty((shape.capacity, columns * packing), dtype=dtype)
    dtype = torch.int32 if packing > 1 else dtype
    pitch = (torch.sym_max(rows, 1) + 3) // 4 * 4
    if not shape.expert_stride:
        return x.new_empty_strided((rows, columns), (1, pitch), dtype=dtype)
    sizes = (shape.local_experts, rows, columns)
    return x.new_empty_strided(sizes, (columns * pitch, 1, pitch), dtype=dtype)


def _fake_replay(x: Tensor, weights: Tensor | None, scales: Tensor | None, *rest: Any) -> Packed:
    shape, encoding = Shape(*rest[2]), rest[3:]
    width, dtype = x.shape[1], torch.float8_e4m3fn if encoding[0] else x.dtype
    if encoding[0] == "nvfp4":
        width, dtype = width // 2, torch.uint8
    return (
        x.new_empty((shape.capacity, width), dtype=dtype),
        _fake_scales(x, scales, shape, *encoding),
        x.new_empty((0,) if weights is None else shape.per_slot(), dtype=torch.float32),
    )


def _fake_count(x: Tensor, *_: Any) -> Tensor:
    size = torch.library.get_ctx().new_dynamic_size
    return x.new_empty((size(), size(), 0), dtype=torch.int32)


def _fake_dispatch(x: Tensor, weights: Tensor | None, scales: Tensor | None, *rest: Any) -> Packed:
    shape, (ranks, *bounds), encoding = Shape(*rest[1]), rest[2], rest[3:]
    int32_sizes = [
        (shape.capacity, 3),
        (shape.local_experts,),
        (0 if shape.by_rank else shape.local_experts + 1,),
        (ranks,),
        (1 if shape.most_arrivals else 0,),
        (plan_words(bounds[:2], x.shape[0]),),
        (plan_words(bounds[2:], shape.most_arrivals or shape.capacity),),
    ]
    return (
        *_fake_replay(x, weights, scales, None, None, shape, *encoding),
        x.new_empty(shape.per_slot(), dtype=torch.int64 if shape.id_bytes == 8 else torch.int32),
        *(x.new_empty(size, dtype=torch.int32) for size in int32_sizes),
    )


def _fake_combine(rows: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    side, shape = arguments[2], Shape(*arguments[-4])
    side_size = (0,) if side is None else (shape.tokens, shape.top_k)
    return (
        rows.new_empty((shape.tokens, rows.shape[1])),
        rows.new_empty(side_size, dtype=torch.float32),
    )


def _define(name: str, real: Any, fake: Any) -> Any:
    """The peers take part in a call, so a compiler may not drop or reorder it.

    The default overload says so by an effect, which unlike a mutated argument goes together with an
    autograd formula. PyTorch cannot recompute an effect, so a compiled checkpoint has `repeatable`.
    """
    for overload in (name, f"{name}.repeatable"):
        define(overload, _SCHEMAS[name], real, fake)
    library._register_effectful_op(f"tokenyard::{name}", EffectType.ORDERED)
    return getattr(torch.ops.tokenyard, name)


def _straight_through(
    x: Tensor, weights: Tensor | None, row_weights: Tensor | None, *plan_and_sms: Any
) -> tuple[Tensor, Tensor]:
    """The differentiable outputs of a dispatch with a cast: its `grad_rows` and its weights."""
    zeros = x.new_zeros(()).expand(Shape(*plan_and_sms[2]).capacity, x.shape[1])
    return zeros, _or_empty(x, torch.float32, row_weights).clone()


straight_through = define(
    "straight_through", _SCHEMAS["straight_through"], _straight_through, _straight_through
)
count = _define("count", _count, _fake_count)
dispatch = _define("dispatch", _dispatch, _fake_dispatch)
replay = _define("replay", _replay, _fake_replay)
combine = _define("combine", _combine, _fake_combine)
