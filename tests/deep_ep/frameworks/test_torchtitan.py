"""torchtitan's own operators for DeepEP and HybridEP, in training and in inference."""

import functools
import typing

import pytest
import torch
from torch._library import infer_schema, opaque_object

import stubs
from contract import Traffic, close, drop_beyond, gain, up
from stubs import returning
from test_call_sequences import check_gradients

pytestmark = pytest.mark.slow

REGION = {"remat_region_name": "moe", "recompute": False}


@functools.cache
def load(folder):
    remat = {
        "region": lambda function, *_, **__: function,
        "recompute_needs_tensor": returning(None),
    }
    real = {f"torchtitan.distributed.deepep.{name}" for name in ("deepep", "hybridep")}
    stubs.install(folder, real, {"torch_remat": remat})
    from torchtitan.distributed.deepep import deepep

    deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
    deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
    return deepep


def with_a_handle(parse_return, annotation, refuse):
    """The schema of an operator's results, the last of which may be an opaque object."""
    *tensors, last = typing.get_args(annotation) or [None]
    if not isinstance(last, type) or not opaque_object.is_opaque_type(last):
        return parse_return(annotation, refuse)
    return f"({'Tensor, ' * len(tensors)}{opaque_object.get_opaque_type_name(last)})"


@functools.cache
def load_hybrid(folder):
    load(folder)
    if not hasattr(opaque_object, "CustomClassBase"):  # it is written for a PyTorch after 2.11
        opaque_object.CustomClassBase = opaque_object.OpaqueBase
        infer_schema.parse_return = functools.partial(with_a_handle, infer_schema.parse_return)
    from torchtitan.distributed.deepep import hybridep

    for name in ("dispatch", "combine", "dispatch_bwd", "combine_bwd"):
        operator = getattr(hybridep, f"_{name}_impl")
        operator.register_kernel("cpu", operator._init_fn)
    return hybridep


def run_experts(traffic, rows, counts):
    places = torch.arange(len(rows), device=rows.device)
    experts = torch.searchsorted(counts.cumsum(0).to(rows.device), places, right=True)
    return (rows * gain(experts + traffic.first)[:, None]).bfloat16()


def layer(deepep, traffic, static, x, weights):
    rows, counts, state = deepep.dispatch_tokens(
        x, traffic.ids, weights, traffic.local, traffic.experts,
        num_tokens_per_rank=max(traffic.tokens), cuda_graph_compatible=static, **REGION,
    )  # fmt: skip
    assert counts.tolist() == traffic.counts
    y = deepep.combine_tokens(run_experts(traffic, rows, counts), state, **REGION)
    deepep.sync_combine()
    return y


def steps(world, folder, trains):
    """The token cap rises from step to step, so the buffer has to be replaced."""
    deepep = load(folder)
    for cap in (512, 1024, 1030):
        deepep.get_buffer(world.process_group, hidden=256, num_max_tokens_per_rank=cap, num_topk=4)
        traffic = Traffic(world, [cap, 31, 0, cap - 1], seed=cap)
        if trains:
            check_gradients(traffic, functools.partial(layer, deepep, traffic, False))
        else:
            with torch.inference_mode():
                close(layer(deepep, traffic, True, traffic.x, traffic.weights), traffic.layer())
    assert not deepep._handle_cache


@pytest.mark.parametrize("island", [None, 2])
@pytest.mark.parametrize("trains", [True, False], ids=["training", "inference"])
def test_a_layer(run_framework, trains, island):
    run_framework(steps, trains, island=island)


def hybrid_steps(world, folder, factor, pad):
    """Its router leaves no slot empty."""
    hybridep = load_hybrid(folder)

    def hybrid_layer(x, weights):
        rows, counts, state = hybridep.dispatch_tokens(
            x, traffic.ids, weights, traffic.local, traffic.experts, world.process_group,
            non_blocking_expert_capacity_factor=factor, pad_multiple=pad,
        )  # fmt: skip
        assert counts.tolist() == wanted_counts
        return hybridep.combine_tokens(run_experts(traffic, rows, counts), state, pad)

    for tokens in (40, 600):
        hybridep.get_buffer(world.process_group, 256, tokens, 32 // world.size)
        hybridep.reset_hybridep_over_budget()
        traffic = Traffic(world, [tokens], seed=tokens, gaps=False)
        room = factor and up(int(tokens * world.size * 4 * factor), pad or 1)
        wanted_counts, dropped = drop_beyond(traffic, pad or 1, room)
        check_gradients(traffic, hybrid_layer)
        if factor:
            assert hybridep.check_hybridep_over_budget().item() == dropped == (factor < 0.25)


@pytest.mark.parametrize(
    "factor, pad, island", [(None, None, None), (None, 32, 2), (1.0, 32, None), (0.15, 8, None)]
)
def test_a_layer_on_hybridep(run_framework, factor, pad, island):
    run_framework(hybrid_steps, factor, pad, island=island)
