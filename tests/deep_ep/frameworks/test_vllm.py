"""vLLM's own all-to-all managers, its prepare and finalize steps and its dual-batch overlap."""

import contextlib
import datetime
import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import stubs
from contract import (
    CAP,
    FP8,
    Traffic,
    capture,
    close,
    dequantise,
    dequantise_fp4,
    gain,
    quantise,
    quantise_fp4,
    untile,
)
from ranks import PATIENCE, die
from stubs import returning
from test_shrink import check_sums

pytestmark = pytest.mark.slow

MOE = "vllm.model_executor.layers.fused_moe"
REAL = {
    "vllm.distributed.device_communicators.all2all",
    "vllm.distributed.device_communicators.base_device_communicator",
    "vllm.distributed.utils",
    "vllm.envs",
    "vllm.utils.import_utils",
    "vllm.utils.math_utils",
    "vllm.v1.worker.ubatching",
    f"{MOE}.modular_kernel",
    f"{MOE}.topk_weight_and_reduce",
    *(f"{MOE}.prepare_finalize.deepep_{mode}" for mode in ("ht", "ll", "v2")),
}
HIDDEN = 2048

engine = SimpleNamespace(all2all_timeout_seconds=None, stream=None)
"""Its parallel configuration, its forward context and its current stream."""


def quantise_input(x, scale, quant_dtype, *_, **__):
    return (x, None) if quant_dtype is None else quantise(x)


@functools.cache
def load(folder):
    on_gpu = torch.cuda.is_available()
    os.environ["TRITON_INTERPRET"] = str(int(not on_gpu))  # for its one kernel here
    stream = torch.cuda.current_stream if on_gpu else lambda: engine.stream
    import triton
    import triton.language

    group = returning(SimpleNamespace(rank_in_group=0, world_size=1))
    given = {
        "vllm.config": {"get_current_vllm_config": lambda: SimpleNamespace(parallel_config=engine)},
        "vllm.distributed.parallel_state": {
            "get_dp_group": group,
            "get_tp_group": group,
            "in_the_same_node_as": returning([True]),
        },
        "vllm.forward_context": {
            "get_forward_context": returning(engine),
            "is_forward_context_available": returning(True),
        },
        "vllm.logger": {"init_logger": returning(mock.Mock())},
        "vllm.platforms": {"current_platform": SimpleNamespace(is_rocm=returning(False))},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.system_utils": {"suppress_stdout": contextlib.nullcontext},
        "vllm.utils.torch_utils": {"current_stream": stream, "PIN_MEMORY": False},
        f"{MOE}.utils": {"moe_kernel_quantize_input": quantise_input},
    }
    stubs.install(folder, REAL, given)


def make_step(world, folder, backend, fp8, group=None, tolerant=False, **layout):
    """The manager, and what prepares and finalizes a layer."""
    load(folder)
    from vllm.distributed.device_communicators import all2all
    from vllm.model_executor.layers.fused_moe.prepare_finalize import (
        deepep_ht,
        deepep_ll,
        deepep_v2,
    )

    enter = world.closing.enter_context
    enter(
        stubs.cuda_on_cpu(
            is_current_stream_capturing=returning(False),
            set_stream=functools.partial(setattr, engine, "stream"),
            stream=contextlib.nullcontext,
        )
    )
    engine.enable_fault_tolerance = tolerant
    group, local = group or world.process_group, 32 // world.size
    place = world.size, world.size, world.rank * local
    if backend == "high_throughput":
        manager = all2all.DeepEPHTAll2AllManager(group)
        step = deepep_ht.DeepEPHTPrepareAndFinalize(manager.get_handle({}), *place)
    elif backend == "low_latency":
        manager = all2all.DeepEPLLAll2AllManager(group)
        shape = {"max_num_tokens_per_dp_rank": CAP, "token_hidden_size": HIDDEN}
        shape.update(num_ep_ranks=world.size, num_global_experts=32, num_local_experts=local)
        step = deepep_ll.DeepEPLLPrepareAndFinalize(manager.get_handle(shape), CAP, world.size, fp8)
    else:
        enter(mock.patch.dict(os.environ, EP_DISABLE_GIN="1"))
        enter(mock.patch("vllm.utils.import_utils._get_runtime_nccl_version", returning(23004)))
        manager = all2all.DeepEPV2All2AllManager(group)
        shape = {"num_max_tokens_per_rank": 2048, "hidden": HIDDEN}
        shape.update(num_topk=4, use_fp8_dispatch=fp8)
        step = deepep_v2.DeepEPV2PrepareAndFinalize(
            manager.get_handle(shape), *place, 32, 4, **layout
        )
    world.closing.callback(manager.destroy)
    return manager, step


def layer(step, traffic, fp8, global_scale=None):
    from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reductions
    from vllm.v1.worker import ubatching

    def complete(started):
        hook, receive = started if isinstance(started, tuple) else (None, started)
        if hook and ubatching.dbo_enabled():
            ubatching.dbo_register_recv_hook(hook)
            ubatching.dbo_yield()
        elif hook:
            hook()
        return receive()

    engine.dp_metadata = SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor(traffic.tokens))
    quantisation = SimpleNamespace(
        quant_dtype=FP8 if fp8 else None, is_block_quantized=fp8, block_shape=[128, 128],
        a1_scale=None, a2_scale=None, per_act_token_quant=False, is_scale_swizzled=False,
        mx_alignment=0, act_scale_is_tensor_wide=returning(False),
    )  # fmt: skip
    if global_scale is not None:
        quantisation.quant_dtype, quantisation.a1_gscale = "nvfp4", global_scale
    routing = traffic.weights, traffic.ids
    ubatching.dbo_maybe_run_recv_hook()
    started = step.prepare_async(traffic.x, *routing, 32, None, False, quantisation)
    rows, scales, _, ids, weights = complete(started)
    rows = dequantise(rows, scales) if fp8 else rows
    if global_scale is not None:
        rows = dequantise_fp4(rows, untile(scales, rows.shape[1]), global_scale[0])
    if ids is None:
        results, reduction = traffic.run_packed(rows), reductions.TopKWeightAndReduceDelegate()
    else:
        here = (traffic.first <= ids) & (ids < traffic.first + traffic.local)
        results = (rows * torch.where(here, weights * gain(ids), 0).sum(1, True)).bfloat16()
        reduction = reductions.TopKWeightAndReduceNoOP()
    y = torch.full_like(traffic.x, torch.nan)
    complete(step.finalize_async(y, results, *routing, False, reduction))
    return y


def overlapped(work, batches):
    """The two threads take turns. Without a GPU, streams and events do nothing."""
    from vllm.v1.worker.ubatching import make_ubatch_contexts

    def thread(context, batch):
        with context:
            return work(batch)

    ready = threading.Barrier(3, timeout=PATIENCE)
    with contextlib.ExitStack() as stack:
        if torch.cuda.is_available():
            streams = torch.cuda.current_stream(), torch.cuda.Stream()
        else:
            streams = mock.Mock(), mock.Mock()
            stack.enter_context(mock.patch.object(torch, "Event", mock.Mock))
            stack.enter_context(mock.patch.object(torch.Tensor, "record_stream"))
        contexts = make_ubatch_contexts(2, *streams, [engine] * 2, ready)
        threads = stack.enter_context(ThreadPoolExecutor(2))
        outputs = threads.map(thread, contexts, batches)
        ready.wait()
        contexts[0].cpu_wait_event.set()
        return list(outputs)


def serve(world, folder, backend, fp8, layout):
    _, step = make_step(world, folder, backend, fp8, **layout)
    tokens = () if backend == "low_latency" else ((600, 31, 0, 70),)
    batches = [Traffic(world, *tokens, hidden=HIDDEN, seed=seed) for seed in range(3)]
    work = functools.partial(layer, step, fp8=fp8)
    for y, traffic in zip([work(batches[0]), *overlapped(work, batches[1:])], batches, strict=True):
        close(y, traffic.layer(dequantise(*quantise(traffic.all_x)) if fp8 else None))


@pytest.mark.parametrize("fp8, island", [(False, None), (True, 2)])
@pytest.mark.parametrize(
    "backend, layout",
    [
        ("high_throughput", {}),
        ("low_latency", {}),
        ("v2", {}),
        ("v2", {"do_expand": True, "do_cpu_sync": True, "expert_alignment": 8}),
    ],
)
def test_alone_and_with_dual_batch_overlap(run_framework, backend, layout, fp8, island):
    run_framework(serve, backend, fp8, layout, island=island)


def nvfp4(world, folder):
    _, step = make_step(world, folder, "low_latency", False)
    traffic = Traffic(world, hidden=HIDDEN)
    with mock.patch.dict(os.environ, VLLM_DEEPEPLL_NVFP4_DISPATCH="1"):
        y = layer(step, traffic, False, torch.full((traffic.local,), 8.0, device=world.device))
    close(y, traffic.layer(dequantise_fp4(*quantise_fp4(traffic.all_x, 8.0), 8.0)))


def test_nvfp4(run_framework):
    run_framework(nvfp4)


def survive(world, folder, deaths):
    """In a group that it has made by hand, as in its elastic mode, and on a GPU in a graph."""
    load(folder)
    from vllm.distributed.utils import init_gloo_process_group

    store = dist.PrefixStore("elastic", world.process_group.get_group_store())
    patience = datetime.timedelta(seconds=PATIENCE)
    group = init_gloo_process_group(store, world.rank, world.size, patience)
    manager, step = make_step(world, folder, "low_latency", False, group, tolerant=True)
    type(manager)._mask = type(manager)._last_mask = None
    traffic, on_gpu = Traffic(world, hidden=HIDDEN), world.device.type == "cuda"
    replay = capture(world, lambda: layer(step, traffic, False))
    check_sums(traffic, replay(), ())
    assert not manager.query_fault()
    if not on_gpu:
        world.closing.enter_context(mock.patch.object(torch.accelerator, "synchronize"))
    gone = set()

    def retry():
        """What a worker's sentinel does."""
        manager.clean_buffers()
        for rank in sorted(gone):
            manager.update_mask(rank)
        check_sums(traffic, replay(), gone)
        assert not manager.query_fault()

    for dead in deaths:
        world.meet(f"before/{dead}", set(range(world.size)) - gone)
        if world.rank == dead:
            return manager.destroy() if on_gpu else die()  # a kill can hang the others on its GPU
        gone.add(dead)
        replay()
        assert manager.query_fault()
        assert manager.query_active_mask().tolist() == [rank in gone for rank in range(world.size)]
        retry()
        manager.update_mask(1)  # it is alive, and so comes back
        retry()


@pytest.mark.parametrize("deaths", [(0, 3), (2, 0)])
def test_fault_tolerance(run_framework, deaths):
    run_framework(survive, deaths, dying=[] if torch.cuda.is_available() else deaths)
