"""SGLang's own dispatchers, for V1 in both modes and for V2."""

import contextlib
import functools
import logging
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import stubs
from contract import (
    CAP,
    Traffic,
    capture,
    close,
    dequantise,
    dequantise_fp4,
    exponent_bytes,
    gain,
    quantise,
    quantise_fp4,
    untile,
    up,
)
from stubs import returning
from test_call_sequences import PREFILL, interleave
from test_combine_options import Gemm

pytestmark = pytest.mark.slow

DISPATCHERS = "sglang.srt.layers.moe.token_dispatcher"
REAL = {
    "sglang._logging_once",
    "sglang.srt.environ",
    "sglang.srt.layers.moe.utils",
    *(f"{DISPATCHERS}.{name}" for name in ("base", "deepep", "deepep_v2")),
}
HIDDEN = 512

server = SimpleNamespace()
"""Its arguments, its buffers and the kind of its batch."""


def quantise_groups(x, group, column_major_scales, scale_tma_aligned, scale_ue8m0):
    values, scales = quantise(x, round_scale=scale_ue8m0)
    scales = exponent_bytes(scales) if scale_ue8m0 else scales
    return values, scales.T.contiguous().T if column_major_scales else scales


@functools.cache
def load(folder):
    platforms = "is_npu is_hip is_sail is_cuda is_flashinfer_available"
    context = "get_exec get_flags get_resources get_server_args"
    one_of_many = SimpleNamespace(attn_dp_size=2, tp_group=None)
    given = {
        "msgspec": {"Struct": type("Struct", (), {"__init_subclass__": returning(None)})},
        "sglang.kernels.ops.quantization.fp8_kernel": {
            "sglang_per_token_group_quant_fp8": quantise_groups
        },
        "sglang.srt.eplb.expert_distribution": {
            "get_global_expert_distribution_recorder": mock.Mock
        },
        "sglang.srt.layers.deep_gemm_wrapper": {"ENABLE_JIT_DEEPGEMM": True},
        "sglang.srt.layers.dp_attention": {"get_is_extend_in_batch": lambda: server.prefills},
        "sglang.srt.runtime_context": dict.fromkeys(context.split(), returning(server))
        | {"get_parallel": returning(one_of_many)},
        "sglang.srt.utils": dict.fromkeys(platforms.split(), returning(False)),
        "sglang.srt.utils.aiter": {"use_aiter": returning(False)},
    }
    stubs.install(folder, REAL, given)
    from sglang._logging_once import install_logging_once

    install_logging_once()
    logging.getLogger("sglang").setLevel(logging.ERROR)


def start(world, folder, wire, **variables):
    """`wire` is "bf16", "fp8", "nvfp4", or "ue8m0" for FP8 as on Blackwell."""
    load(folder)
    from sglang.srt.layers import deep_gemm_wrapper as gemm

    gemm.DEEPGEMM_BLACKWELL = gemm.DEEPGEMM_SCALE_UE8M0 = wire == "ue8m0"
    gemm.DEEPGEMM_NEED_TMA_ALIGNED_SCALES = wire == "fp8"
    server.buffers = {}
    server.moe = SimpleNamespace(
        deepep_config="", tbo_enabled=True, deepep_v2_mode="hybrid",
        deepep_dispatcher_output_dtype="fp8" if wire == "ue8m0" else wire,
    )  # fmt: skip
    gpu = SimpleNamespace(multi_processor_count=132)
    world.closing.enter_context(stubs.cuda_on_cpu(get_device_properties=returning(gpu)))
    world.closing.enter_context(mock.patch.dict(os.environ, variables))
    world.closing.callback(server.buffers.clear)


def routing(traffic):
    return SimpleNamespace(topk_ids=traffic.ids.int(), topk_weights=traffic.weights)


def rows_of(arrived):
    rows, scales = arrived.hidden_states, arrived.hidden_states_scale
    return rows if scales is None else dequantise(rows, scales)


def expected(traffic, wire):
    rounded = dequantise(*quantise(traffic.all_x, wire == "ue8m0"))
    return traffic.layer(traffic.all_x if wire == "bf16" else rounded)


def make_v1(world, folder, mode, wire, hooks):
    """Two dispatchers, which share a buffer."""
    start(world, folder, wire, SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=str(CAP))
    from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPDispatcher
    from sglang.srt.layers.moe.utils import DeepEPMode

    options = {"deepep_mode": DeepEPMode(mode), "async_finish": True, "return_recv_hook": hooks}
    shape = 4, True, 32, 32 // world.size, HIDDEN, torch.bfloat16
    dispatchers = [DeepEPDispatcher(world.process_group, *shape, **options) for _ in range(2)]
    dispatchers[0].prebuild()
    server.prefills = False
    return dispatchers


def v1(world, folder, mode, wire, hooks):
    def layer(dispatcher, traffic):
        """It yields wherever two-batch overlap turns to the other batch."""
        yield dispatcher.dispatch_a(traffic.x, routing(traffic))
        arrived = dispatcher.dispatch_b()
        if server.prefills:
            assert arrived.num_recv_tokens_per_expert == [up(n, 128) for n in traffic.counts]
            results = traffic.run_compact(rows_of(arrived), arrived.topk_ids, arrived.topk_weights)
        else:
            assert arrived.masked_m.tolist() == traffic.counts
            results = traffic.run_packed(rows_of(arrived))
        yield dispatcher.combine_a((results, arrived.topk_ids, arrived.topk_weights))
        yield dispatcher.combine_b()

    dispatchers = make_v1(world, folder, mode, wire, hooks)
    for step in range(4):
        server.prefills = {"normal": True, "low_latency": False, "auto": step % 2 == 0}[mode]
        tokens = (PREFILL,) if server.prefills else ()
        halves = [Traffic(world, *tokens, hidden=HIDDEN, seed=2 * step + half) for half in range(2)]
        y = interleave(map(layer, dispatchers, halves))
        close(y, torch.cat([expected(traffic, wire) for traffic in halves]))


@pytest.mark.parametrize(
    "mode, wire, hooks, island",
    [
        ("auto", "bf16", True, None),
        ("auto", "fp8", True, 2),
        ("auto", "ue8m0", False, None),
        ("normal", "fp8", False, None),
        ("low_latency", "ue8m0", True, None),
    ],
)
def test_v1_with_two_batch_overlap(run_framework, mode, wire, hooks, island):
    run_framework(v1, mode, wire, hooks, island=island)


def decode(dispatcher, traffic, rows_of=rows_of):
    arrived = dispatcher.dispatch(traffic.x, routing(traffic))
    results = traffic.run_packed(rows_of(arrived))
    return dispatcher.combine((results, arrived.topk_ids, arrived.topk_weights))


def captured_first(world, folder):
    dispatcher, _ = make_v1(world, folder, "auto", "fp8", True)
    traffic = Traffic(world, hidden=HIDDEN)
    replay = capture(world, functools.partial(decode, dispatcher, traffic), warm=False)
    traffic.refill(other := Traffic(world, hidden=HIDDEN, seed=1))
    close(replay(), expected(other, "fp8"))


def test_cuda_graph_persistence(run_framework):
    run_framework(captured_first)


def nvfp4(world, folder, per_token):
    dispatcher, _ = make_v1(world, folder, "low_latency", "nvfp4", True)
    from sglang.srt.layers.moe.token_dispatcher import deepep

    def quantise_tokens(x):
        """In place of FlashInfer's."""
        values, scales = quantise_fp4(x, 8.0)
        return values, scales.view(torch.uint8), x.new_full((len(x),), 1 / 8, dtype=torch.float32)

    def rows_of(arrived):
        values, tiles = arrived.hidden_states, arrived.hidden_states_scale
        scales = untile(tiles, world.size * CAP)
        if per_token:
            return dequantise_fp4(values, scales) * arrived.per_token_scale[..., None]
        return dequantise_fp4(values.permute(2, 0, 1), scales, 8.0)

    traffic, scale = Traffic(world, hidden=HIDDEN), torch.tensor(8.0, device=world.device)
    dispatcher.set_quant_config(
        {"input_global_scale": scale, "nvfp4_per_token_activation": per_token}
    )
    with mock.patch.object(deepep, "_quantize_per_token_nvfp4", quantise_tokens):
        y = decode(dispatcher, traffic, rows_of)
    close(y, traffic.layer(dequantise_fp4(*quantise_fp4(traffic.all_x, 8.0), 8.0)))


@pytest.mark.parametrize("per_token", [False, True])
def test_nvfp4(run_framework, per_token):
    run_framework(nvfp4, per_token)


def single_batch_overlap(world, folder, blackwell, overlaps):
    """Its combine goes to a second stream, and with `overlaps` starts as the down GEMM does."""
    dispatcher, _ = make_v1(world, folder, "low_latency", "fp8", True)
    from sglang.srt.layers.moe.token_dispatcher import deepep

    traffic, on_gpu = Traffic(world, hidden=HIDDEN), world.device.type == "cuda"
    arrived = dispatcher.dispatch(traffic.x, routing(traffic))
    counters = (world.size * CAP, torch.uint32) if blackwell else (64, torch.int32)
    gemm = Gemm(traffic, rows_of(arrived), *counters)
    stream, start = (torch.cuda.Stream(), torch.cuda.Event()) if on_gpu else 2 * [mock.Mock()]
    arguments = SimpleNamespace(
        overlap=overlaps, stream=stream, wait_event=start, num_sms=3, threshold=7,
        signal=gemm.signal if overlaps else None,
    )  # fmt: skip
    dispatcher.set_overlap_args(arguments, {"block_m": 64, "threshold": 7})
    if not on_gpu:
        dispatcher._low_latency_dispatcher.device_module = mock.Mock()
    if not overlaps:
        gemm.run()
    start.record()
    with (
        mock.patch.object(deepep, "is_blackwell", returning(blackwell)),
        stubs.cuda_on_cpu(stream=contextlib.nullcontext),
        gemm.running(),
    ):
        y = dispatcher.combine((gemm.output, arrived.topk_ids, arrived.topk_weights))
    close(y, expected(traffic, "fp8"))


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("blackwell", [False, True], ids=["hopper", "blackwell"])
def test_single_batch_overlap(run_framework, blackwell, overlaps):
    run_framework(single_batch_overlap, blackwell, overlaps)


def v2(world, folder, mode, wire):
    """Prefill is compact with "ue8m0", and otherwise expanded, as decode is."""
    start(world, folder, wire, SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK=str(max(PREFILL)))
    from sglang.srt.layers.moe.token_dispatcher import deepep_v2

    server.moe.deepep_v2_mode = mode
    shape = 4, 32, 32 // world.size, HIDDEN, torch.bfloat16
    dispatcher = deepep_v2.DeepEPv2Dispatcher(world.process_group, *shape, wire != "bf16")
    dispatcher.prebuild()
    for step in range(4):
        server.prefills = step % 2 == 0
        traffic = Traffic(world, *[PREFILL] * server.prefills, hidden=HIDDEN, seed=step)
        arrived = dispatcher.dispatch(traffic.x, routing(traffic))
        rows, weights = rows_of(arrived), arrived.topk_weights
        assert arrived.is_expanded == (wire != "ue8m0" or not server.prefills)
        if arrived.is_expanded:
            ends = arrived.psum_num_recv_tokens_per_expert
            experts = torch.searchsorted(
                ends, torch.arange(len(rows), device=ends.device), right=True
            )
            results = (rows * (weights * gain(experts + traffic.first))[:, None]).bfloat16()
        else:
            results = traffic.run_compact(rows, arrived.topk_ids, weights)
        y = dispatcher.combine(deepep_v2.DeepEPv2CombineInput(results, None))
        close(y, expected(traffic, wire))


@pytest.mark.parametrize(
    "mode, wire, island",
    [("direct", "bf16", None), ("hybrid", "fp8", 2), ("direct", "ue8m0", None)],
)
def test_v2(run_framework, mode, wire, island):
    run_framework(v2, mode, wire, island=island)
