"""The GPU time of dispatch and combine through whichever `deep_ep` is installed.

    python benchmarks/drop_in.py             # DeepEP or Tokenyard, with V1's interface
    python benchmarks/drop_in.py --native    # also V2, HybridEP, and the native call beside each
    python benchmarks/drop_in.py --shrink    # also what `enable_shrink` adds in a graph

Ranks are processes, dealt out over the GPUs; those that share one need MPS. A time is that of a
burst of calls over their number, on the slowest rank, as the median of the repeats. Bursts are
queued while the GPU sleeps, so the host's time counts only where a call makes it wait. The time
that the host takes to queue a call is reported apart.

DeepEP's own low-latency mode needs NVSHMEM and a GPU for each rank. A bare `--decode` skips it.
"""

import argparse
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import deep_ep

BURST = 10
PADDING = 16
HEAD_START = 20_000_000  # cycles: about 10 ms

Call = Callable[[], Any]
Cases = Iterator[tuple[str, Call]]
Times = dict[str, float]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--decode", type=int, nargs="*", default=[1, 16, 128], metavar="TOKENS")
    parser.add_argument("--prefill", type=int, nargs="*", default=[4096], metavar="TOKENS")
    parser.add_argument("--sms", type=int, default=16, help="each rank's budget in prefill")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--native", action="store_true", help="time tokenyard's own calls too")
    parser.add_argument("--shrink", action="store_true", help="time `enable_shrink` in a graph")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.shrink and options.device != "cuda":
        parser.error(f"--shrink times CUDA graphs, but --device is {options.device}")
    return options


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor

    @staticmethod
    def uniform(options: argparse.Namespace, tokens: int) -> "Batch":
        x = torch.randn(tokens, options.hidden, dtype=torch.bfloat16, device=options.device)
        scores = torch.rand(tokens, options.experts, device=options.device)
        weights, ids = scores.topk(options.top_k)
        return Batch(x, ids, weights)

    def quantised(self) -> tuple[Tensor, Tensor]:
        scales = self.weights.new_ones(len(self.x), (self.x.shape[1] + 127) // 128)
        return self.x.to(torch.float8_e4m3fn), scales

    def check(self, y: Tensor, factors: Tensor | int) -> None:
        """The experts returned their rows unchanged."""
        torch.testing.assert_close(y.float(), self.x.float() * factors, rtol=0.02, atol=1e-3)


@functools.cache
def low_latency_buffer(
    cap: int, hidden: int, ranks: int, experts: int, **more: Any
) -> deep_ep.Buffer:
    """DeepEP allows a process only one."""
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(cap, hidden, ranks, experts)
    return deep_ep.Buffer(dist.group.WORLD, 0, size, True, experts // ranks, **more)


def low_latency(options: argparse.Namespace, batch: Batch) -> Cases:
    (x, ids, weights), experts, cap = batch, options.experts, max(options.decode)
    buffer = low_latency_buffer(cap, options.hidden, options.ranks, experts)
    dispatch = functools.partial(buffer.low_latency_dispatch, x, ids, cap, experts)
    rows, _, handle, _, _ = dispatch(use_fp8=False)
    combine = functools.partial(buffer.low_latency_combine, rows, ids, weights, handle)
    batch.check(combine()[0], weights.sum(1, True))
    yield "V1 low-latency dispatch", dispatch
    yield "V1 low-latency combine", combine
    yield "V1 low-latency combine with a hook", lambda: combine(return_recv_hook=True)[2]()


def native_low_latency(options: argparse.Namespace, batch: Batch) -> Iterator[Call]:
    (x, ids, weights), cap = batch, max(options.decode)
    group, stride = native_group(options, cap), options.ranks * cap
    routed = group.dispatch(x, ids, weights, expert_stride=stride)
    manner = {"expert_stride": stride, "cast": "fp8_per_128", "column_major_scales": True}
    yield lambda: group.dispatch(x, ids, **manner)
    yield lambda: group.combine(routed.rows, routed)
    yield lambda: group.combine_send(routed.rows, routed).receive()


def layer_in_a_graph(options: argparse.Namespace, batch: Batch, shrinks: bool) -> Call:
    """A dispatch and a combine with no experts between them, which would hide any difference."""
    (x, ids, weights), experts, cap = batch, options.experts, max(options.decode)
    buffer = low_latency_buffer(cap, options.hidden, options.ranks, experts, enable_shrink=shrinks)

    def layer() -> Any:
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, cap, experts, use_fp8=False)
        return buffer.low_latency_combine(rows, ids, weights, handle)[0]

    layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer()
    graph.replay()
    batch.check(y, weights.sum(1, True))
    return graph.replay


def normal(options: argparse.Namespace, batch: Batch) -> Cases:
    (x, ids, weights), fp8, ranks = batch, batch.quantised(), options.ranks
    deep_ep.Buffer.set_num_sms(options.sms)
    configs = deep_ep.Buffer.get_dispatch_config(ranks), deep_ep.Buffer.get_combine_config(ranks)
    size = max(config.get_nvl_buffer_size_hint(2 * options.hidden, ranks) for config in configs)
    buffer = deep_ep.Buffer(dist.group.WORLD, size)

    def lay_out() -> tuple[Any, ...]:
        layout = buffer.get_dispatch_layout(ids, options.experts)
        return layout[0], layout[1], layout[3], layout[2], ids, weights

    route = lay_out()
    rows, _, arrived, _, handle, _ = buffer.dispatch(x, None, *route)
    combine = functools.partial(buffer.combine, rows, handle)
    batch.check(combine()[0], route[2].sum(1, True))
    yield "V1 dispatch", lambda: buffer.dispatch(fp8, None, *route)
    yield "V1 layout and dispatch", lambda: buffer.dispatch(fp8, None, *lay_out())
    yield "V1 cached dispatch", lambda: buffer.dispatch(fp8, handle)
    yield "V1 combine", combine
    yield "V1 combine, async", lambda: combine(async_finish=True)[2].current_stream_wait()
    yield "V1 combine with topk_weights", lambda: combine(arrived)


def native_normal(options: argparse.Namespace, batch: Batch) -> Iterator[Call]:
    (x, ids, weights), (fp8, scales) = batch, batch.quantised()
    group = native_group(options, 512, options.sms)
    routed = group.dispatch(x, ids, weights, layout="rank")
    yield from 2 * [lambda: group.dispatch(fp8, ids, weights, scales=scales, layout="rank")]
    yield lambda: group.dispatch(fp8, scales=scales, replay=routed)
    yield from 2 * [lambda: group.combine(routed.rows, routed)]
    yield lambda: group.combine(routed.rows, routed, side=routed.weights)


def elastic(options: argparse.Namespace, batch: Batch) -> Cases:
    """Expanded. Only prefill waits for the counts."""
    (x, ids, weights), fp8, prefill = batch, batch.quantised(), len(batch.x) in options.prefill
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, None, 0, *x.shape, options.top_k)
    manner = {"num_experts": options.experts, "do_expand": True, "do_cpu_sync": prefill}
    manner["num_sms"] = options.sms if prefill else 0
    rows, _, _, handle, _ = buffer.dispatch(x, ids, weights, **manner)
    batch.check(buffer.combine(rows, handle)[0], options.top_k)
    yield "V2 dispatch", lambda: buffer.dispatch(fp8, ids, weights, do_handle_copy=False, **manner)
    yield "V2 dispatch with do_handle_copy", lambda: buffer.dispatch(fp8, ids, weights, **manner)
    yield "V2 combine", lambda: buffer.combine(rows, handle)


def native_elastic(options: argparse.Namespace, batch: Batch) -> Iterator[Call]:
    (x, ids, weights), (fp8, scales) = batch, batch.quantised()
    prefill = len(x) in options.prefill
    group = native_group(options, min(max(len(x), 16), 512), options.sms if prefill else None)
    capacity = "exact" if prefill else options.ranks * len(x) * options.top_k
    routed = group.dispatch(x, ids, capacity=capacity)
    yield from 2 * [lambda: group.dispatch(fp8, ids, weights, scales=scales, capacity=capacity)]
    yield lambda: group.combine(routed.rows, routed, sum="per_rank")


def hybrid(options: argparse.Namespace, batch: Batch) -> Cases:
    """As Megatron calls it, with ids and dense probs, and then as torchtitan does."""
    from deep_ep.hybrid_ep_buffer import indices_to_map

    (x, ids, weights), experts, sms = batch, options.experts, options.sms
    shape = options.hidden, len(x), experts // options.ranks
    buffer = deep_ep.HybridEPBuffer(dist.group.WORLD, *shape, False, sms, sms)
    routing_map, probs = indices_to_map(ids, weights, len(x), experts)
    dispatch = functools.partial(buffer.dispatch_with_permute, hidden=x, pad_multiple=PADDING)
    by_ids = functools.partial(dispatch, topk_idx=ids.short(), num_of_experts=experts, probs=probs)
    static = {"num_permuted_tokens": hybrid_capacity(options, batch), "non_blocking": True}
    rows, row_probs, _, _, handle = by_ids()
    combine = functools.partial(buffer.combine_with_unpermute, hidden=rows, handle=handle)
    batch.check(combine()[0], options.top_k)
    unknown = routing_map.clone()
    yield "HybridEP dispatch", by_ids
    yield "HybridEP dispatch by any map", lambda: dispatch(routing_map=unknown, probs=probs)
    yield (
        "HybridEP dispatch, no wait",
        lambda: dispatch(routing_map=routing_map, probs=probs, **static),
    )
    yield "HybridEP cached dispatch", lambda: dispatch(handle=handle)
    yield "HybridEP combine", combine
    yield "HybridEP combine with probs", lambda: combine(probs=row_probs)


def native_hybrid(options: argparse.Namespace, batch: Batch) -> Iterator[Call]:
    group = native_group(options, 512, options.sms)
    dispatch = functools.partial(group.dispatch, *batch, alignment=PADDING)
    routed = dispatch()
    combine = functools.partial(group.combine, routed.rows, routed, sum="per_rank", weights=False)
    yield from 2 * [dispatch]
    yield lambda: dispatch(capacity=hybrid_capacity(options, batch), overflow="drop")
    yield lambda: group.dispatch(batch.x, replay=routed)
    yield combine
    yield lambda: combine(side=routed.weights)


def hybrid_capacity(options: argparse.Namespace, batch: Batch) -> int:
    return (batch.ids.numel() * 5 // 4 // PADDING + options.experts // options.ranks) * PADDING


def native_group(options: argparse.Namespace, window: int, sms: int | None = None) -> Any:
    import tokenyard

    shape = {"hidden": options.hidden, "num_experts": options.experts, "top_k": options.top_k}
    return tokenyard.Group(**shape, max_tokens=window, device=options.device, sms=sms)


def queue_burst(call: Call) -> float:
    began = time.perf_counter()
    for _ in range(BURST):
        call()
    return (time.perf_counter() - began) * 1e6 / BURST


def time_burst(call: Call, device: str) -> tuple[float, float]:
    """Microseconds for a call, on the device and on the host."""
    dist.barrier()
    if device == "cpu":
        host = queue_burst(call)
        return host, host
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START)
    call()  # brings the ranks together
    start.record()
    host = queue_burst(call)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / BURST, host


def measure(options: argparse.Namespace, calls: dict[str, Call]) -> Times:
    """The calls take turns, so that any drift touches all alike."""
    repeats = range(options.repeats + 1)
    times = torch.tensor([[time_burst(c, options.device) for c in calls.values()] for _ in repeats])
    dist.all_reduce(times, dist.ReduceOp.MAX)
    columns = times[1:].flatten(1).T.tolist()
    names = [name + clock for name in calls for clock in ("", "_host")]
    return {n: round(statistics.median(c), 1) for n, c in zip(names, columns, strict=True)}


@torch.inference_mode()
def measure_all(options: argparse.Namespace) -> dict[str, Times]:
    work = [(low_latency, native_low_latency, tokens) for tokens in options.decode]
    work += [(normal, native_normal, tokens) for tokens in options.prefill]
    if options.native:
        work += [(elastic, native_elastic, tokens) for tokens in options.decode + options.prefill]
        work += [(hybrid, native_hybrid, tokens) for tokens in options.prefill]
    results = {}
    for cases, native_cases, tokens in work:
        batch = Batch.uniform(options, tokens)
        natives = native_cases(options, batch)
        for name, call in cases(options, batch):
            calls = {"deep_ep": call} | ({"tokenyard": next(natives)} if options.native else {})
            results[f"{name}, {tokens} tokens"] = measure(options, calls)
    for tokens in options.decode if options.shrink else ():
        layer = functools.partial(layer_in_a_graph, options, Batch.uniform(options, tokens))
        calls = {"deep_ep": layer(True), "without": layer(False)}
        results[f"V1 layer with enable_shrink, {tokens} tokens"] = measure(options, calls)
    return results


def describe(times: Times) -> str:
    device, host = f"{times['deep_ep']:9.1f} us", f"   host {times['deep_ep_host']:7.1f} us"
    for other in times.keys() & {"tokenyard", "without"}:
        device += f", {other} {times[other]:9.1f} us {times['deep_ep'] / times[other] - 1:+7.1%}"
        host += f", {other} {times[other + '_host']:7.1f} us"
    return device + host


def main(rank: int, options: argparse.Namespace, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=options.ranks)
    if options.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.manual_seed(rank)
    results = measure_all(options)
    low_latency_buffer.cache_clear()
    dist.barrier()
    dist.destroy_process_group()

    machine = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    if rank == 0 and options.json:
        print(json.dumps({"device": machine, "ranks": options.ranks, "us": results}))
    elif rank == 0:
        print(f"{machine}, {options.ranks} ranks, deep_ep {getattr(deep_ep, '__version__', 1)}")
        for name, times in results.items():
            print(f"  {name:<48}{describe(times)}")


if __name__ == "__main__":
    arguments = parse()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (arguments, f"{folder}/store"), arguments.ranks)
