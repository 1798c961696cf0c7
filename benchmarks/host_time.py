"""The host's time for one eager decode dispatch, and for one combine.

    python benchmarks/host_time.py
    torchrun --nproc-per-node 8 benchmarks/host_time.py

Calls are timed one by one, in bursts short enough that the GPU's queue never fills. The kinds
of call take turns, since a host's speed drifts. On a CPU the host also moves the rows, so there the
figures are whole calls.
"""

import argparse
import collections
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import tokenyard

BURST = 20


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--bursts", type=int, default=50)
    parser.add_argument("--limit", type=float, help="fail if a decode call takes more microseconds")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def burst(group: tokenyard.Group, call: Callable[[], object]) -> list[int]:
    """Each call's nanoseconds, which include freeing its result."""
    times = []
    dist.barrier()
    for _ in range(BURST):
        start = time.perf_counter_ns()
        call()
        times.append(time.perf_counter_ns() - start)
    group.synchronize()
    return times


def slowest_median(nanoseconds: list[int]) -> float:
    """In microseconds, without the first burst."""
    slowest = torch.tensor(statistics.median(nanoseconds[BURST:]) / 1000)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return round(slowest.item(), 2)


@torch.inference_mode()
def measure_all(group: tokenyard.Group, tokens: int, bursts: int) -> dict[str, float]:
    torch.manual_seed(group.rank)
    x = torch.randn(tokens, group.hidden, dtype=torch.bfloat16, device=group.device)
    weights, ids = torch.rand(tokens, group.num_experts, device=group.device).topk(group.top_k)
    routed = group.dispatch(x, ids, weights, capacity="worst_case")
    rows, y = routed.rows, torch.empty_like(x)

    def with_views() -> object:
        routed = group.dispatch(x, ids, weights, capacity="worst_case")
        return routed.offsets, routed.counts

    calls: dict[str, Callable[[], Any]] = {
        "dispatch": lambda: group.dispatch(x, ids, weights, capacity="worst_case"),
        "combine": lambda: group.combine(rows, routed),
        "dispatch, no weights": lambda: group.dispatch(x, ids, capacity="worst_case"),
        "dispatch, out=": lambda: group.dispatch(x, ids, weights, out=rows),
        "combine, out=": lambda: group.combine(rows, routed, out=y),
        "dispatch, FP8": lambda: group.dispatch(
            x, ids, weights, capacity="worst_case", cast="fp8_per_128"
        ),
        "dispatch, .offsets, .counts": with_views,
        "dispatch, exact (waits)": lambda: group.dispatch(x, ids, weights),
        "torch.empty_like": lambda: torch.empty_like(x),
        "torch.add": lambda: torch.add(weights, weights),
    }
    times, side = collections.defaultdict(list), torch.cuda.Stream() if x.is_cuda else None
    for _ in range(bursts + 1):
        for name, call in calls.items():
            times[name] += burst(group, call)
    for _ in range(bursts + 1 if side else 0):
        with torch.cuda.stream(side):
            for name in ("dispatch", "combine"):
                times[f"{name}, side stream"] += burst(group, calls[name])
    return {name: slowest_median(each) for name, each in times.items()}


def main() -> None:
    options = parse()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    with tokenyard.Group(
        hidden=options.hidden,
        num_experts=options.experts,
        top_k=options.top_k,
        max_tokens=options.tokens,
        device=options.device,
    ) as group:
        times = measure_all(group, options.tokens, options.bursts)
    dist.destroy_process_group()

    machine = tokenyard.device_info(group.device).name
    if group.rank == 0 and options.json:
        print(json.dumps({"device": machine, "ranks": group.ranks, "host_us": times}))
    elif group.rank == 0:
        print(f"{machine}, {group.ranks} ranks of {options.tokens} tokens: host time of one call")
        for name, microseconds in times.items():
            print(f"  {name:<28}{microseconds:9.2f} us")
    if options.limit and max(times["dispatch"], times["combine"]) > options.limit:
        sys.exit(f"a decode call takes more than {options.limit} us")


if __name__ == "__main__":
    main()
