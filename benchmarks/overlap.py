"""How much a combine beside the down GEMM hides, on one GPU.

    python benchmarks/overlap.py

The window lies in host memory, so every row crosses PCIe on its way home. The GEMM is a plain one
in Triton, which takes experts in order and raises a counter for each block of rows. "Hidden" is
what running both together saves, over the shorter of the two. Times are medians, in microseconds.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
import triton
import triton.language as tl

import tokenyard

TOP_K = 8
BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_DEPTH = 64, 128, 64
HEAD_START = 2_000_000  # cycles, in which the host queues both kernels
CASES = (
    (7168, 2048, 32, 32),
    (7168, 2048, 32, 128),
    (7168, 2048, 32, 256),
    (7168, 2048, 8, 128),
    (4096, 1536, 16, 128),
    (2048, 768, 128, 128),
)
"""Hidden, inner, experts and tokens."""


@triton.jit
def down_gemm(  # type: ignore[no-untyped-def]
    rows, weights, out, blocks, num_blocks, counters, stride,
    HIDDEN: tl.constexpr, INNER: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """`blocks` lists the blocks of `M` rows that hold tokens. Each expert has `stride` rows."""
    for tile in range(tl.program_id(0), num_blocks * (HIDDEN // N), tl.num_programs(0)):
        block = tl.load(blocks + tile // (HIDDEN // N))
        row, column = block * M + tl.arange(0, M), tile % (HIDDEN // N) * N + tl.arange(0, N)
        left = rows + row[:, None] * INNER + tl.arange(0, K)
        right = weights + (block * M // stride * HIDDEN + column) * INNER + tl.arange(0, K)[:, None]
        sums = tl.zeros((M, N), tl.float32)
        for depth in range(0, INNER, K):
            sums = tl.dot(tl.load(left + depth), tl.load(right + depth), sums)
        tl.store(out + row[:, None] * HIDDEN + column, sums.to(tl.bfloat16))
        tl.debug_barrier()
        tl.atomic_add(counters + block, 1, sem="release", scope="gpu")


def median_time(prepare: Callable[[], object], run: Callable[[], Callable[[], object]]) -> float:
    """`run` returns what has to follow it, untimed."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    times = []
    for _ in range(15):
        prepare()
        torch.cuda._sleep(HEAD_START)
        start.record()
        finish = run()
        end.record()
        finish()
        torch.cuda.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times)


def measure(hidden: int, inner: int, experts: int, tokens: int, sms: int) -> tuple[float, ...]:
    """The GEMM, the send half, and both."""
    limits = {"hidden": hidden, "num_experts": experts, "top_k": TOP_K, "max_tokens": tokens}
    with tokenyard.Group(window_memory="host", **limits) as group:  # type: ignore[arg-type]
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
        weights, ids = torch.rand(tokens, experts, device="cuda").topk(TOP_K)
        stride = -(-tokens // BLOCK_ROWS) * BLOCK_ROWS
        routed = group.dispatch(x, ids, weights, expert_stride=stride)
        rows, out = torch.randn_like(routed.rows[:, :inner]), torch.empty_like(routed.rows)
        down = torch.randn(experts, hidden, inner, dtype=torch.bfloat16, device="cuda")
        firsts = torch.arange(0, stride, BLOCK_ROWS, device="cuda")
        blocks = (firsts < routed.counts[:, None]).flatten().nonzero().flatten()
        counters = torch.zeros(len(out) // BLOCK_ROWS, dtype=torch.int32, device="cuda")
        tiles, side = hidden // BLOCK_COLUMNS, torch.cuda.Stream()
        others = torch.cuda.get_device_properties().multi_processor_count - sms
        sums = []

        def multiply() -> Callable[[], object]:
            shape = hidden, inner, BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_DEPTH
            arguments = rows, down, out, blocks, len(blocks), counters, stride, *shape
            down_gemm[others,](*arguments, num_stages=6)
            return lambda: None

        def send(beside: Callable[[], object] = lambda: None) -> Callable[[], object]:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                ready = counters, BLOCK_ROWS, tiles
                pending = group.combine_send(out, routed, ready=ready, sms=sms)
            beside()
            torch.cuda.current_stream().wait_stream(side)
            return lambda: sums.append(pending.receive())

        def clear() -> None:
            out.fill_(torch.nan)
            counters.zero_()

        alone = median_time(clear, multiply), median_time(lambda: counters.fill_(tiles), send)
        both = median_time(clear, lambda: send(multiply))
        if not all(torch.equal(each, sums[0]) for each in sums):
            raise SystemExit("an overlapped combine has given other sums")
        return *alone, both


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sms", type=int, default=3, help="for the send half; SGLang gives 3")
    sms = parser.parse_args().sms
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print(torch.cuda.get_device_name())
    print(f"{'hidden, inner, experts, tokens':32}    GEMM Sending    Both  Hidden")
    for case in CASES:
        gemm, sending, both = measure(*case, sms)
        hidden = (gemm + sending - both) / min(gemm, sending)
        print(f"{str(case)[1:-1]:32}{gemm:8.0f}{sending:8.0f}{both:8.0f}{hidden:8.0%}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
