"""Times `Group.layer` on one Hopper GPU, beside its GEMMs alone and PyTorch's grouped GEMM.

python benchmarks/experts.py

One rank has all the experts, and each token picks 8. "Alone" is both GEMMs and SwiGLU, on rows that
are already grouped. In FP8 the tokens are already cast. Times are medians, in microseconds, of a
graph's replays, with L2 flushed before each.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

import tokenyard
from tokenyard._experts import kernels

SHAPES = (7168, 2048, 32), (7168, 2048, 8), (4096, 1536, 16), (2048, 768, 128)
"""Hidden, inner and experts."""
TOKENS = 1, 128, 4096
TOP_K = 8
COLUMNS = "PyTorch alone", "BF16 alone", "BF16 layer", "FP8 alone", "FP8 layer"
TOLERANCES = {"BF16 layer": 0.01, "FP8 layer": 0.08}
"""Against PyTorch in BF16, so in FP8 they include the rounding of weights and tokens."""

Step = Callable[[], Tensor]


def quantise(values: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """In blocks of `height` rows and 128 columns."""
    blocks = values.unflatten(-1, (-1, 128)).unflatten(-3, (-1, height))
    scales = blocks.abs().amax((-3, -1), keepdim=True).float() / 448
    return (blocks / scales).to(torch.float8_e4m3fn).view(values.shape), scales[..., 0, :, 0]


def steps_of(
    group: tokenyard.Group, wide: tokenyard.ExpertWeights, fp8: tokenyard.ExpertWeights, tokens: int
) -> tuple[list[Step], Tensor]:
    """One for each of the columns, and the layer's result by PyTorch's GEMMs."""
    x = torch.randn(tokens, group.hidden, dtype=torch.bfloat16, device="cuda")
    weights, ids = torch.rand(tokens, group.num_experts, device="cuda").topk(TOP_K)
    values, scales = quantise(x, 1)
    routed, cast = group.dispatch(x, ids, weights), group.dispatch(values, ids, scales=scales)
    ends = routed.offsets[1:]

    def pytorch() -> Tensor:
        gate, up = functional.grouped_mm(routed.rows, wide.up.mT, offs=ends).chunk(2, 1)
        return functional.grouped_mm(functional.silu(gate) * up, wide.down.mT, offs=ends)

    return [
        pytorch,
        lambda: kernels.compute(group._handle, routed, wide, None),
        lambda: group.layer(x, ids, weights, wide, most_tokens=tokens),
        lambda: kernels.compute(group._handle, cast, fp8, None),
        lambda: group.layer(values, ids, weights, fp8, scales=scales, most_tokens=tokens),
    ], group.combine(pytorch(), routed).float()


def captured(step: Step) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        result = step()
        graph.capture_end()
    return graph, result


def medians(steps: list[Step], expected: Tensor) -> list[float]:
    """The steps take turns, with pauses, since a GPU that has just worked hard runs slower."""
    flushed = torch.empty(1 << 24, dtype=torch.int64, device="cuda")
    flush, _ = captured(lambda: torch.stack([flushed.sum() for _ in range(16)]))
    graphs, results = zip(*map(captured, steps), strict=True)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def once(graph: torch.cuda.CUDAGraph) -> float:
        time.sleep(0.003)
        flush.replay()  # is long enough to give the host a head start
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(1e3 * start.elapsed_time(end))

    times = [[once(graph) for graph in graphs] for _ in range(9)]
    for name, tolerance in TOLERANCES.items():
        error = (results[COLUMNS.index(name)] - expected).norm() / expected.norm()
        if not error < tolerance:
            raise SystemExit(f"the {name} differs from PyTorch's by {error}")
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main() -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print(torch.cuda.get_device_name())
    print(f"{'hidden, inner, experts':22}{'tokens':>8}", *(f"{name:>14}" for name in COLUMNS))
    for hidden, inner, experts in SHAPES:
        up, down = (
            torch.randn(experts, *shape, dtype=torch.bfloat16, device="cuda") / shape[1] ** 0.5
            for shape in ((2 * inner, hidden), (hidden, inner))
        )
        matrices, scales = zip(quantise(up, 128), quantise(down, 128), strict=True)
        wide = tokenyard.ExpertWeights(up, down)
        fp8 = tokenyard.ExpertWeights(matrices[0], matrices[1], scales[0], scales[1])
        limits = {"hidden": hidden, "num_experts": experts, "max_tokens": max(TOKENS)}
        with tokenyard.Group(top_k=TOP_K, **limits) as group:  # type: ignore[arg-type]
            if group.layer_path(wide) == "pytorch":
                raise SystemExit("this needs a Hopper GPU")
            for tokens in TOKENS:
                times = medians(*steps_of(group, wide, fp8, tokens))
                shape = f"{hidden}, {inner}, {experts}"
                print(f"{shape:22}{tokens:8}", *(f"{value:14,.0f}" for value in times), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
