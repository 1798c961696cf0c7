"""Times a whole MoE layer beside the same layer on PyTorch's permute, all-to-all and unpermute.

torchrun --standalone --nproc-per-node 8 benchmarks/layer.py

Both have the same router, weights and grouped GEMMs, and their results must agree.

With --gemms, one rank times a training step beside its six grouped GEMMs alone, and reports the
memory that the forward pass keeps.
"""

import argparse
import functools
import json
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import functional

import tokenyard
import tokenyard.nn

Step = Callable[[], list[Tensor]]

# Hidden, intermediate, experts, top-k, then the tokens of decode and of a batch. The GPU's layer is
# that of Qwen3-30B-A3B.
DEFAULTS = {"cuda": (2048, 768, 128, 8, 128, 4096), "cpu": (512, 128, 16, 4, 32, 512)}
TOLERANCE = {"bfloat16": 2e-2, "float32": 1e-5}
IN_A_GRAPH = "that in a graph"


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, incoming: list[int], outgoing: list[int]) -> Tensor:
        ctx.splits = outgoing, incoming
        received = rows.new_empty(sum(incoming), rows.size(1))
        dist.all_to_all_single(received, rows.contiguous(), incoming, outgoing)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return AllToAll.apply(grad, *ctx.splits), None, None


def local(tensor: Tensor) -> Tensor:
    """This rank's part of the experts' weights, or of their gradients."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def projections(layer: tokenyard.nn.MoE) -> tuple[Tensor, Tensor]:
    return local(layer.experts.gate_up_proj), local(layer.experts.down_proj)


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def route(layer: tokenyard.nn.MoE, x: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = layer.router(x).softmax(dim=-1, dtype=torch.float32).topk(layer.top_k)
    return ids, weights / weights.sum(dim=-1, keepdim=True)


def pytorch_layer(layer: tokenyard.nn.MoE, exchanges: bool, x: Tensor) -> Tensor:
    """An exchange makes the host wait once, for the split sizes. A lone rank can do without."""
    ranks, top_k = dist.get_world_size(), layer.top_k
    ids, weights = route(layer, x)

    ids, order = ids.flatten().sort(stable=True)
    counts = ids.new_zeros(layer.router.out_features).scatter_add_(0, ids, torch.ones_like(ids))
    rows = x.index_select(0, order // top_k)
    if exchanges:
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts)
        incoming, outgoing = torch.stack([arriving, counts]).view(2, ranks, -1).sum(2).tolist()
        rows = AllToAll.apply(rows, incoming, outgoing)
        # Rows come by source rank, and the GEMM wants them by expert.
        local = torch.arange(len(arriving), device=x.device) % (len(arriving) // ranks)
        regroup = local.repeat_interleave(arriving, output_size=len(rows)).argsort(stable=True)
        rows, counts = rows.index_select(0, regroup), arriving.view(ranks, -1).sum(0)

    ends = counts.cumsum(0, dtype=torch.int32)
    gate_up_proj, down_proj = projections(layer)
    gate, up = functional.grouped_mm(rows, gate_up_proj.mT, offs=ends).chunk(2, -1)
    rows = functional.grouped_mm(functional.silu(gate) * up, down_proj.mT, offs=ends)

    if exchanges:
        rows = AllToAll.apply(rows.index_select(0, inverse(regroup)), outgoing, incoming)
    rows = rows.index_select(0, inverse(order)).view(len(x), top_k, -1)
    return torch.bmm(weights.to(x.dtype)[:, None], rows).squeeze(1)


def inference(forward: Callable[[Tensor], Tensor], x: Tensor) -> Step:
    return torch.no_grad()(lambda: [forward(x)])


def training(forward: Callable[[Tensor], Tensor], x: Tensor, layer: torch.nn.Module) -> Step:
    x, upstream = x.detach().requires_grad_(), x.flip(0)

    def step() -> list[Tensor]:
        y = forward(x)
        return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], upstream)]

    return step


def has_capturable_gemms() -> bool:
    """On other GPUs, PyTorch's grouped GEMM reads its offsets on the host."""
    return torch.cuda.get_device_capability()[0] in (9, 10)


def captured(step: Step) -> Step:
    step()
    settle()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay() -> list[Tensor]:
        graph.replay()
        return results

    return replay


def settle() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def largest(value: float, host: dist.ProcessGroup) -> float:
    values = torch.tensor(value, dtype=torch.float64).nan_to_num(nan=torch.inf)
    dist.all_reduce(values, dist.ReduceOp.MAX, host)
    return values.item()


def microseconds(step: Step, seconds: float, host: dist.ProcessGroup) -> float:
    """The median of five runs of steps back to back, each timed on its slowest rank."""

    def run(steps: int) -> float:
        settle()
        dist.barrier(host)
        start = time.perf_counter()
        for _ in range(steps):
            step()
        settle()
        return largest(time.perf_counter() - start, host) / steps

    steps = max(1, int(seconds / 5 / run(1)))
    return 1e6 * sorted(run(steps) for _ in range(5))[2]


def difference(ours: list[Tensor], theirs: list[Tensor], host: dist.ProcessGroup) -> float:
    differences = [
        torch.dist(a.float(), b.float()) / b.float().norm().clamp(min=1e-30)
        for a, b in zip(map(local, ours), map(local, theirs), strict=True)
    ]
    return largest(torch.stack(differences).max().item(), host)


def compare(ours: Step, theirs: Step, seconds: float, host: dist.ProcessGroup) -> dict[str, float]:
    return {
        "difference": difference(ours(), theirs(), host),
        "tokenyard_us": microseconds(ours, seconds, host),
        "pytorch_us": microseconds(theirs, seconds, host),
    }


def seeded_layer(group: tokenyard.Group, intermediate: int, **options: Any) -> tokenyard.nn.MoE:
    torch.manual_seed(0)
    return tokenyard.nn.MoE(group, intermediate, **options)


def measure(
    group: tokenyard.Group, wide: tokenyard.Group, args: argparse.Namespace, host: dist.ProcessGroup
) -> Any:
    """Yields each case. The window of `group` holds a decode step, and that of `wide` a batch."""
    gpu = group.device.type == "cuda"
    decoder = seeded_layer(group, args.intermediate, decode_capacity="worst_case" if gpu else None)
    layer = seeded_layer(wide, args.intermediate)
    torch.manual_seed(1 + group.rank)
    few, many = (
        torch.randn(tokens, group.hidden, dtype=group.dtype, device=group.device)
        for tokens in (args.decode_tokens, args.batch_tokens)
    )

    def case(name: str, x: Tensor, ours: Step, theirs: Step) -> dict[str, Any]:
        return {"case": name, "tokens": len(x)} | compare(ours, theirs, args.seconds, host)

    for exchanges in [False, True] if group.ranks == 1 else [True]:
        baseline = functools.partial(pytorch_layer, layer, exchanges)
        note = "" if exchanges else ", no exchange"
        ours, theirs = inference(decoder, few), inference(baseline, few)
        yield case("decode" + note, few, ours, theirs)
        yield case("prefill" + note, many, inference(layer, many), inference(baseline, many))
        if exchanges:
            both = inference(decoder, many), inference(baseline, many)
            yield case("prefill, small window", many, *both)
        both = training(layer, many, layer), training(baseline, many, layer)
        yield case("training" + note, many, *both)
        if gpu and group.dtype == torch.bfloat16:
            # PyTorch's layer cannot be captured if it reads split sizes, or the GEMM's offsets.
            if not exchanges and has_capturable_gemms():
                yield case("decode, both captured", few, captured(ours), captured(theirs))
            else:
                yield case("decode, ours captured", few, captured(ours), theirs)


def six_gemms(layer: tokenyard.nn.MoE, x: Tensor, counts: Tensor) -> Step:
    """Those of a training step, on rows that are already grouped."""
    ends, rows = counts.cumsum(0, dtype=torch.int32), len(x) * layer.top_k
    operands = []
    for weight in map(Tensor.detach, projections(layer)):
        grad, inputs = (x.new_empty(rows, width).normal_() for width in weight.shape[1:])
        operands += [(inputs, weight.mT), (grad, weight), (grad.T, inputs)]
    return lambda: [functional.grouped_mm(a, b, offs=ends) for a, b in operands]


def in_one_call(layer: tokenyard.nn.MoE, x: Tensor) -> Tensor:
    """The same layer through `Group.layer`."""
    experts = layer.experts.expert_weights()
    assert experts is not None
    return layer.experts.group.layer(x, *route(layer, x), experts)


def kept_mib(forward: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """The result, and all that its backward pass needs."""
    before = torch.cuda.memory_allocated()
    y = forward(x.detach().requires_grad_())
    return (torch.cuda.memory_allocated(y.device) - before) / 2**20


def measure_gemms(
    group: tokenyard.Group, wide: tokenyard.Group, args: argparse.Namespace, host: dist.ProcessGroup
) -> Any:
    layer, narrow = seeded_layer(wide, args.intermediate), seeded_layer(group, args.intermediate)
    narrow.router = layer.router
    compiled = torch.compile(layer, fullgraph=True)
    forwards = {"eager": layer, "compiled": compiled, "eager, small window": narrow}
    forwards["Group.layer"] = functools.partial(in_one_call, layer)
    if wide.dtype == torch.bfloat16 and wide.device.type == "cuda" and has_capturable_gemms():
        forwards[IN_A_GRAPH] = forwards["Group.layer"]
    x = torch.randn(args.batch_tokens, wide.hidden, dtype=wide.dtype, device=wide.device)
    for silenced in (slice(0), slice(0, None, 2)):
        with torch.no_grad():
            layer.router.weight[silenced] = 0  # enough of the other logits are positive
            ids = layer.router(x).topk(layer.top_k).indices
        counts = ids.flatten().bincount(minlength=args.experts)
        # PyTorch may leave garbage in an idle expert's gradients, so those are left out.
        expected = training(functools.partial(pytorch_layer, layer, False), x, layer.router)
        for name, forward in forwards.items():
            step = training(forward, x, narrow if forward is narrow else layer)
            step = captured(step) if name == IN_A_GRAPH else step
            yield {
                "case": name,
                "idle_experts": int((counts == 0).sum()),
                "difference": difference(step()[:3], expected(), host),
                "tokenyard_us": microseconds(step, args.seconds, host),
                "gemms_us": microseconds(six_gemms(layer, x, counts), args.seconds, host),
                "kept_mib": kept_mib(forward, x) if x.is_cuda else None,
            }


def verdict(group: tokenyard.Group, backend: str) -> tuple[bool, str]:
    if group.ranks == 1:
        return True, (
            f"Fair: no row crosses a link. PyTorch's lone rank sends to itself over {backend}, "
            'or with "no exchange" only permutes and unpermutes.'
        )
    if backend == "nccl":
        return True, "Fair: each rank has its own GPU, and PyTorch uses NCCL."
    if group.device.type == "cpu":
        return False, (
            "Not like for like: Gloo, PyTorch's usual transport on CPUs, sends rows through "
            "sockets, and Tokenyard through shared memory."
        )
    return False, (
        "UNFAIR to PyTorch: ranks share a GPU, so its rows go through the host and Gloo's sockets, "
        "not NCCL. Do not quote these ratios; run one rank, or one for each GPU."
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    best = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=DEFAULTS, default=best)
    parser.add_argument("--dtype", choices=TOLERANCE, default="bfloat16")
    sizes = ["hidden", "intermediate", "experts", "top_k", "decode_tokens", "batch_tokens"]
    for name in sizes:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int)
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend on each figure")
    parser.add_argument("--gemms", action="store_true", help="compare with the GEMMs alone")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(**dict(zip(sizes, DEFAULTS[parser.parse_args().device], strict=True)))
    args = parser.parse_args()
    if min(getattr(args, name) for name in sizes) < 1 or args.hidden % 8 or args.intermediate % 8:
        parser.error("sizes must be positive, and --hidden and --intermediate multiples of 8")
    if args.experts % int(os.environ.get("WORLD_SIZE", 1)):
        parser.error(f"PyTorch's layer needs --experts, {args.experts}, to divide among the ranks")
    if args.gemms and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error(f"--gemms takes one rank, but there are {os.environ['WORLD_SIZE']}")
    return args


def print_heading(group: tokenyard.Group, args: argparse.Namespace, machine: str) -> None:
    print(
        f"{machine}, ranks: {group.ranks}. {args.dtype}, hidden {args.hidden}, intermediate "
        f"{args.intermediate}, top-{args.top_k} of {args.experts}. Tokens are per rank.\n"
    )
    if args.gemms:
        print(f"{args.batch_tokens} tokens, forward and backward")
        print(f"{'':20}  idle experts  Tokenyard µs  six GEMMs µs  ratio  MiB kept  difference")
    else:
        print(f"{'':22} tokens  Tokenyard µs    PyTorch µs  PyTorch/Tokenyard  difference")


def print_gemms_case(case: dict[str, Any]) -> None:
    ours, gemms, kept = case["tokenyard_us"], case["gemms_us"], case["kept_mib"]
    print(
        f"{case['case']:20}{case['idle_experts']:14}{ours:14,.0f}{gemms:14,.0f}{ours / gemms:7.2f}"
        f"{'' if kept is None else round(kept):>10}{case['difference']:12.1e}",
        flush=True,
    )


def print_case(case: dict[str, Any]) -> None:
    ours, theirs = case["tokenyard_us"], case["pytorch_us"]
    print(
        f"{case['case']:22}{case['tokens']:7}{ours:14,.0f}{theirs:14,.0f}{theirs / ours:19.2f}"
        f"{case['difference']:12.1e}",
        flush=True,
    )


def main() -> None:
    args, backend = parse_arguments(), "gloo"
    if args.device == "cuda":
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
        backend = "nccl" if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus else "gloo"
    dist.init_process_group(backend)
    host = dist.new_group(backend="gloo")
    shape = {"hidden": args.hidden, "num_experts": args.experts, "top_k": args.top_k}
    shape |= {"dtype": getattr(torch, args.dtype), "device": args.device}
    cases = []
    with (
        tokenyard.Group(host, **shape, max_tokens=args.decode_tokens) as group,
        tokenyard.Group(host, **shape, max_tokens=args.batch_tokens) as wide,
    ):
        machine = tokenyard.device_info(group.device).name
        table = group.rank == 0 and not args.json
        if table:
            print_heading(group, args, machine)
        cases_of, show = (measure_gemms, print_gemms_case) if args.gemms else (measure, print_case)
        for case in cases_of(group, wide, args, host):
            cases.append(case)
            if table:
                show(case)
    fair, note = verdict(group, backend)
    if group.rank == 0:
        report = {"machine": machine, "ranks": group.ranks, "fair": fair, "note": note}
        if args.json:
            print(json.dumps(vars(args) | report | {"cases": cases}))
        elif not args.gemms:
            print(f"\n{note}")
    dist.destroy_process_group()
    if any(case["difference"] > TOLERANCE[args.dtype] for case in cases):
        raise SystemExit(f"the layers differ by more than {TOLERANCE[args.dtype]}")


if __name__ == "__main__":
    main()
