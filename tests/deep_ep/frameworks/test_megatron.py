"""Megatron-Core's own token dispatcher, forward and backward. All of the package is real."""

import sys
import types
import typing
from functools import partial

import pytest
import torch
import torch.distributed as dist
import typing_extensions

from contract import Traffic, drop_beyond, gain, up
from stubs import cuda_on_cpu
from test_call_sequences import check_gradients

pytestmark = pytest.mark.slow


def make_dispatcher(world, folder, backend, experts=32, **settings):
    """The `settings` are made afterwards, since the checks of some ask for Transformer Engine."""
    sys.path.append(folder)
    typing.override = typing_extensions.override  # all that it needs of Python 3.12
    from megatron.core.transformer.moe import fused_a2a
    from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher
    from megatron.core.transformer.transformer_config import TransformerConfig

    world.closing.enter_context(cuda_on_cpu())
    world.closing.enter_context(torch.compiler.set_stance("force_eager"))
    world.closing.callback(fused_a2a.reset_fused_a2a_buffers)
    config = TransformerConfig(
        num_layers=1, hidden_size=256, num_attention_heads=4, num_moe_experts=experts,
        moe_router_topk=4, expert_model_parallel_size=world.size, moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=backend, moe_router_dtype="fp32", add_bias_linear=False,
    )  # fmt: skip
    vars(config).update(settings)
    everyone, (alone, _) = world.process_group, dist.new_subgroups(1)
    groups = types.SimpleNamespace(ep=everyone, expt_tp=alone, tp_ep=everyone)
    mine = torch.arange(experts).chunk(world.size)[world.rank].tolist()
    return MoEFlexTokenDispatcher(len(mine), mine, config, groups)


def dense(traffic, values):
    columns = traffic.experts + 1
    return values.new_zeros(len(values), columns).scatter(1, traffic.ids % columns, values)[:, :-1]


def layer(dispatcher, traffic, routing, wanted_counts, overlaps, x, weights):
    sent = dispatcher.dispatch_preprocess(x[:, None], routing, dense(traffic, weights))
    arrived = dispatcher.token_dispatch(*sent, overlaps, overlaps)
    rows, counts, probs = dispatcher.dispatch_postprocess(*arrived)
    assert counts.tolist() == wanted_counts
    places = torch.arange(len(rows), device=rows.device)
    experts = torch.searchsorted(counts.cumsum(0).to(rows.device), places, right=True)
    results = rows * (probs * gain(experts + traffic.first))[:, None]
    results = dispatcher.combine_preprocess(results.bfloat16())
    y = dispatcher.token_combine(results, overlaps, overlaps)
    return dispatcher.combine_postprocess(y)[:, 0]


def train(world, folder, backend, overlaps):
    dispatcher = make_dispatcher(world, folder, backend)
    for seed, tokens in enumerate((24, 700, 1100)):
        traffic = Traffic(world, [tokens], seed=seed)
        step = partial(layer, dispatcher, traffic, traffic.ids, traffic.counts, overlaps)
        check_gradients(traffic, step)


@pytest.mark.parametrize("overlaps, island", [(False, None), (True, None), (True, 2)])
@pytest.mark.parametrize("backend", ["deepep", "deepepv2", "hybridep"])
def test_forward_and_backward(run_framework, backend, overlaps, island):
    run_framework(train, backend, overlaps, island=island)


def within_a_budget(world, folder, mode, factor):
    """Experts are padded, and a rank has room for `factor` times its share of the choices."""
    dispatcher = make_dispatcher(
        world, folder, "hybridep", moe_hybridep_routing_map_mode=mode, moe_use_grouped_tensor=True,
        moe_expert_rank_capacity_factor=factor,
    )  # fmt: skip
    from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization

    traffic, pad = Traffic(world, [700]), get_align_size_for_quantization(dispatcher.config)
    routing = dense(traffic, traffic.ids >= 0)
    room = up(int(700 * 4 * factor), pad) if factor else None
    counts, dropped = drop_beyond(traffic, pad, room)
    check_gradients(traffic, partial(layer, dispatcher, traffic, routing, counts, False))
    assert dispatcher._comm_manager.over_budget.item() == dropped == (factor == 0.6)


@pytest.mark.parametrize(
    "mode, factor", [("bool", None), ("indices", 2.0), ("indices", 0.6), ("bool", 0.6)]
)
def test_hybridep_with_padding_and_a_budget(run_framework, mode, factor):
    run_framework(within_a_budget, mode, factor)


def padded_to_capacity(world, folder):
    """The first tokens fill every expert's spare room, so they have far more than 32 experts."""
    settings = {"moe_expert_capacity_factor": 4.0, "moe_pad_expert_input_to_capacity": True}
    dispatcher = make_dispatcher(world, folder, "hybridep", 64, **settings)
    traffic, capacity = Traffic(world, [128], experts=64), 32
    chosen = dense(traffic, traffic.ids >= 0)
    routing = chosen | ((~chosen).cumsum(0) <= capacity - chosen.sum(0))
    assert routing.sum(1).max() > 32 and routing.sum(0).eq(capacity).all()
    counts = [capacity * world.size] * traffic.local
    check_gradients(traffic, partial(layer, dispatcher, traffic, routing, counts, False))


def test_hybridep_padded_to_capacity(run_framework):
    run_framework(padded_to_capacity)
