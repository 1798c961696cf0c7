"""`Group.layer`, against a loop over experts in float32. A Hopper GPU runs our own kernels."""

import itertools

import pytest
import torch
from torch.nn import functional

import tokenyard
from ranks import die
from reference import dequantise, experts_of, quantise, same

FP8 = torch.float8_e4m3fn
EXPERTS, TOP_K = 5, 3
FUNCTIONS = {
    "silu": lambda g: g / (1 + (-g).exp()),
    "gelu": lambda g: g * (1 + (g / 2**0.5).erf()) / 2,
    "gelu_tanh": lambda g: g * (1 + (0.7978846 * (g + 0.044715 * g**3)).tanh()) / 2,
    "relu_squared": lambda g: g.clamp(min=0) ** 2,
}
GPT_OSS = {"activation": "clamped_swiglu", "alpha": 1.3, "limit": 1.5, "interleaved": True}


def in_blocks(matrices):
    """In FP8, its scales, and what those two stand for."""
    rows, columns = matrices.shape[1:]
    scales = functional.max_pool2d(matrices.abs(), 128, ceil_mode=True) / 448
    scales *= 1 + torch.rand(scales.shape, generator=torch.Generator().manual_seed(3))
    factors = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :rows, :columns]
    stored = (matrices / factors).to(FP8)
    return stored, scales, stored.float() * factors


class Model:
    """All ranks' experts, from one seed."""

    def __init__(
        self, hidden=256, inner=128, fp8=False, gated=True, bias=False, transposed=False,
        dtype=torch.bfloat16, **options,
    ):  # fmt: skip
        generator = torch.Generator().manual_seed(1)
        self.hidden, self.gated, self.fp8, self.dtype = hidden, gated, fp8, dtype
        self.transposed, self.options, self.stored, self.meant = transposed, options, {}, {}
        for name, *shape in ("up", inner * (1 + gated), hidden), ("down", hidden, inner):
            matrices = torch.randn(EXPERTS, *shape, generator=generator) / shape[1] ** 0.5
            self.stored[name] = self.meant[name] = matrices.to(dtype)
            if fp8:
                apart = name == "up" and gated and not options.get("interleaved")
                halves = map(in_blocks, matrices.chunk(1 + apart, 1))
                parts = [torch.cat(each, 1) for each in zip(*halves, strict=True)]
                self.stored[name], self.stored[f"{name}_scales"], self.meant[name] = parts
            if bias:
                values = torch.randn(EXPERTS, shape[0], generator=generator).to(dtype)
                self.stored[f"{name}_bias"] = values

    def local(self, world, seats=None):
        seats = experts_of(world.rank, world.size, EXPERTS) if seats is None else list(seats)
        mine = {k: v.float()[seats].to(world.device, v.dtype) for k, v in self.stored.items()}
        if self.transposed:
            mine |= {name: mine[name].mT.contiguous().mT for name in ("up", "down")}
        return tokenyard.ExpertWeights(**mine, **self.options)

    def group(self, world, max_tokens, **options):
        shape = {"hidden": self.hidden, "num_experts": EXPERTS, "top_k": TOP_K, "dtype": self.dtype}
        return world.group(**shape, max_tokens=max_tokens, **options)

    def batch(self, tokens, seed=0):
        """Ids repeat, some are -1, and expert 0 is the busiest."""
        generator = torch.Generator().manual_seed(100 + seed)
        x = torch.randn(tokens, self.hidden, generator=generator).to(self.dtype)
        ids = torch.randint(-1, EXPERTS + 2, (tokens, TOP_K), generator=generator)
        return x, ids.where(ids < EXPERTS, 0), torch.rand(tokens, TOP_K, generator=generator)

    def project(self, name, expert, rows):
        if self.fp8:
            rows = dequantise(rows, "fp8_per_128")
        bias = self.stored.get(f"{name}_bias")
        return rows @ self.meant[name][expert].float().T + (0 if bias is None else bias[expert])

    def activate(self, outputs):
        name = self.options.get("activation", "silu")
        if not self.gated:
            return FUNCTIONS[name](outputs)
        pairs = self.options.get("interleaved")
        g, u = (outputs[:, ::2], outputs[:, 1::2]) if pairs else outputs.chunk(2, 1)
        if name in FUNCTIONS:
            return FUNCTIONS[name](g) * u
        alpha, limit = self.options["alpha"], self.options["limit"]
        g = g.clamp(max=limit)
        return g / (1 + (-alpha * g).exp()) * (u.clamp(-limit, limit) + 1)

    def expected(self, x, ids, weights):
        sums = torch.zeros(x.shape)
        for expert in range(EXPERTS):
            inner = self.activate(self.project("up", expert, x.float()))
            share = (weights * (ids == expert)).sum(1, keepdim=True)
            sums = sums + share * self.project("down", expert, inner)
        return sums

    def check(self, y, x, ids, weights):
        """Each token is judged alone, so that one wrong row cannot hide."""
        expected = self.expected(x, ids, weights)
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        tolerance = 0.06 if self.fp8 else 2 * torch.finfo(self.dtype).eps + 1e-5
        errors = (y.cpu() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
        assert (errors <= tolerance).all(), (self.options, errors.max(), errors.median())


def to(world, batch):
    return [tensor.to(world.device) for tensor in batch]


def is_hopper(world):
    return world.device.type == "cuda" and torch.cuda.get_device_capability()[0] == 9


def run_and_check(world, group, model, tokens, experts=None, **options):
    batch = model.batch(tokens[world.rank], world.rank)
    y = group.layer(*to(world, batch), experts or model.local(world), **options)
    group.synchronize()
    model.check(y, *batch)
    return y


FOR_KERNELS = [
    {},
    {"hidden": 200, "inner": 136, "activation": "gelu"},
    {"hidden": 72, "inner": 264, "activation": "gelu_tanh", "transposed": True},
    {"inner": 328, "activation": "relu_squared", "gated": False, "bias": True},
    {"hidden": 320, "inner": 200, "transposed": True, "bias": True, **GPT_OSS},
    {"hidden": 384, "inner": 256, "fp8": True},
    {"inner": 384, "fp8": True, "activation": "relu_squared", "gated": False},
    {"fp8": True, "bias": True, **GPT_OSS},
]
FOR_PYTORCH = [
    {"hidden": 37, "inner": 21},
    {"hidden": 136, "inner": 40, "fp8": True},
    {"hidden": 64, "inner": 32, "dtype": torch.float32},
]


CALLS = [
    (7, [7, 0], "kernels"),
    (302, [3, 160], "kernels"),
    (None, [1, 300], "fused"),
    (800, [800, 300], "fused"),
]
"""With a window of 300: most_tokens, each rank's tokens, and the path that the kernels take."""


def forms(world):
    for form in FOR_KERNELS + FOR_PYTORCH:
        model = Model(**form)
        experts, own = model.local(world), is_hopper(world) and form in FOR_KERNELS
        with model.group(world, 300) as group:
            for most, tokens, path in CALLS if own else CALLS[:2]:
                assert group.layer_path(experts, most_tokens=most) == (path if own else "pytorch")
                run_and_check(world, group, model, tokens, experts, most_tokens=most)


def test_every_form_of_expert(ranks, device):
    ranks.run(2, device, forms)


def already_cast(world):
    model = Model(fp8=True)
    with model.group(world, 260) as group:
        for most in (9, 520):
            y = run_and_check(world, group, model, [most, 0], most_tokens=most)
            x, ids, weights = model.batch(len(y), world.rank)
            values, scales = to(world, quantise(x, "fp8_per_128", "float"))
            tokens = values.view(FP8), *to(world, (ids.short(), weights.double()))
            same(group.layer(*tokens, model.local(world), scales=scales, most_tokens=most), y)


def test_tokens_may_come_in_fp8(ranks, device):
    ranks.run(2, device, already_cast)


def bits(world, fp8):
    """Rank 0's results, in every way that they can be computed. With 6 ranks, one has no expert."""
    model, results = Model(hidden=512, inner=384, fp8=fp8), []
    batch = to(world, model.batch(4096 if world.rank == 0 else 700, world.rank))
    few = [tensor[:5] for tensor in batch]
    for limits in {"max_tokens": 4096}, {"max_tokens": 1000}, {"max_tokens": 4096, "lanes": 1}:
        with model.group(world, spare_experts=1, **limits) as group:
            results.append(group.layer(*batch, model.local(world), most_tokens=4096))
            same(group.layer(*few, model.local(world), most_tokens=5), results[0][:5])
            seats = [(3 * seat + 1) % EXPERTS for seat in range(EXPERTS + world.size)]
            placement = group.placement(seats)
            moved = model.local(world, placement.local_experts)
            results.append(group.layer(*batch, moved, most_tokens=4096, placement=placement))
            group.synchronize()
    model.check(results[0], *(tensor.cpu() for tensor in batch))
    for result in results:
        same(result, results[0])
    return results[0].cpu() if is_hopper(world) else None


@pytest.mark.cuda
@pytest.mark.parametrize("fp8", [False, True])
def test_a_token_has_the_same_bits_anywhere(ranks, fp8):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only the library's kernels promise that")
    results = [ranks.run(size, "cuda", bits, fp8)[0] for size in (1, 2, 6)]
    for a, b in itertools.pairwise(results):
        same(a, b)


def refusals(world, most):
    """Rank 0 has bad input. The other learns so, and the next call works."""
    model = Model()
    experts, good = model.local(world), to(world, model.batch(most, world.rank))
    (x, ids, weights), in_fp8 = good, Model(fp8=True).local(world)
    cases = {
        rf"x has {most + 1} tokens": ([torch.cat([t, t[:1]]) for t in good], experts, {}),
        r"x has shape \[\d+, 8\]": ((x[:, :8], ids, weights), experts, {}),
        r"topk_weights has shape": ((x, ids, weights[:, :1]), experts, {}),
        r"has expert id 9": ((x, torch.full_like(ids, 9), weights), experts, {}),
        r"no backward pass": ((x.clone().requires_grad_(), ids, weights), in_fp8, {}),
        r"has 96 gates": (good, Model(inner=96, fp8=True).local(world), {}),
        r"scales is given": (good, experts, {"scales": weights}),
        r"needs \d+ rows": (good, experts, {"capacity": 1}),
        r"must have \[\d, hidden": (good, experts._replace(down=experts.down[:1]), {}),
        r"experts.up has shape": (good, experts._replace(up=experts.up[:, :9]), {}),
        r"experts.up_bias has shape": (good, experts._replace(up_bias=x), {}),
        r"activation is 'swish'": (good, experts._replace(activation="swish"), {}),
        r"'silu' takes neither": (good, experts._replace(limit=3.0), {}),
    }
    with model.group(world, 260) as group:
        for message, (batch, bad, options) in cases.items():
            if world.rank:
                message, batch, bad, options = "rank 0", good, experts, {}
            with pytest.raises(tokenyard.Error, match=message):
                group.layer(*batch, bad, most_tokens=most, **options)
                group.synchronize()
            drain(group)
            run_and_check(world, group, model, [3, most], most_tokens=most)


def drain(group):
    """A GPU reports each round that failed."""
    for _ in range(8):
        try:
            return group.synchronize()
        except (tokenyard.ArgumentError, tokenyard.CapacityError):
            pass
    raise AssertionError("the errors do not end")


@pytest.mark.parametrize("most", [8, 520])
def test_bad_input_keeps_the_ranks_in_step(ranks, device, most):
    ranks.run(2, device, refusals, most)


def out_of_step(world, wrong):
    """Rank 0 makes one pass where the other makes two. Its next call must not meet the second."""
    model = Model()
    experts, batch = model.local(world), to(world, model.batch(4, world.rank))
    with model.group(world, 8) as group:
        for most in (16 if world.rank else wrong, 16, 16):
            with pytest.raises(tokenyard.Error):
                group.layer(*batch, experts, most_tokens=most)
                group.synchronize()
        group.recover()
        run_and_check(world, group, model, [3, 16], most_tokens=16)


@pytest.mark.parametrize("wrong", [8, -1])
def test_ranks_that_differ_in_their_passes_fail_the_group(ranks, wrong):
    ranks.run(2, "cpu", out_of_step, wrong)


def across_islands(world):
    model = Model(fp8=True)
    try:
        group = model.group(world, 300, island_ranks=1)
    except tokenyard.UnavailableError as error:
        return str(error)
    with group:
        assert group.layer_path(model.local(world)) != "fused"
        run_and_check(world, group, model, [600, 41], most_tokens=600)


def test_across_islands(ranks, device):
    if reason := ranks.run(2, device, across_islands)[0]:
        pytest.skip(reason)


def survives(world):
    model = Model()
    experts, (x, ids, weights) = model.local(world), model.batch(300, world.rank)
    with model.group(world, 300) as group:
        run_and_check(world, group, model, [300] * 3)
        world.meet("before")
        if world.rank == 2:
            die()
        with pytest.raises(tokenyard.PeerError) as raised:
            run_and_check(world, group, model, [300] * 3)
        assert raised.value.rank == 2
        group.recover()
        lost = torch.empty(300, dtype=torch.int32, device=world.device)
        y = group.layer(*to(world, (x, ids, weights)), experts, lost=lost)
        model.check(y, x, ids.where(ids != 4, -1), weights)
        same(lost.long(), ((ids == 4) * 2 ** torch.arange(TOP_K)).sum(1))


def test_the_survivors_go_on(ranks, device):
    ranks.run(3, device, survives, dying=[2])


def replays(world, most):
    model = Model(fp8=True)
    experts, held = model.local(world), to(world, model.batch(most))
    with model.group(world, 300) as group:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = group.layer(*held, experts, most_tokens=most)
        for seed in range(3):
            batch = model.batch(most, 10 * seed + world.rank)
            for tensor, fresh in zip(held, batch, strict=True):
                tensor.copy_(fresh)
            graph.replay()
            model.check(y, *batch)


@pytest.mark.cuda
@pytest.mark.parametrize(("size", "most"), [(1, 600), (2, 600), (2, 16)])
def test_a_graph_replays_it(ranks, size, most):
    ranks.run(size, "cuda", replays, most)


def extra_memory(world, lanes):
    model, peaks = Model(), []
    experts = model.local(world)
    with model.group(world, 512, lanes=lanes) as group:
        for tokens in (512, 5120):
            batch = to(world, model.batch(tokens))
            torch.cuda.reset_peak_memory_stats()
            y = group.layer(*batch, experts, most_tokens=tokens)
            peaks.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
            del y
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.cuda
@pytest.mark.parametrize("lanes", [1, 2])
def test_more_tokens_take_no_more_memory(ranks, lanes):
    ranks.run(1, "cuda", extra_memory, lanes)


def side_by_side(world):
    """Each kernel asks for all SMs, and has to do with those that it gets."""
    model = Model(hidden=1024, inner=512)
    experts, batch = model.local(world), model.batch(3000)
    held, streams = to(world, batch), [torch.cuda.Stream(), torch.cuda.Stream()]
    with model.group(world, 3000) as first, model.group(world, 3000) as second:
        expected, results = first.layer(*held, experts), []
        model.check(expected, *batch)
        pairs = list(zip((first, second), streams, strict=True))
        for group, stream in 20 * pairs:
            with torch.cuda.stream(stream):
                results.append(group.layer(*held, experts))
        torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.cuda
def test_two_groups_run_side_by_side(ranks):
    ranks.run(1, "cuda", side_by_side)
