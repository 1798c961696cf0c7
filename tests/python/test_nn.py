"""The layers, against every expert applied to every token in float64."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tokenyard
from tokenyard import nn

EXPERTS, TOP_K, WINDOW = 8, 3, 32
UNUSED_EXPERT = 5
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def difference(ours, theirs):
    """The largest one, as a share of the largest value. NaN fails any comparison."""
    assert ours.shape == theirs.shape
    if not theirs.numel():
        return 0.0
    ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
    return float((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-30))


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def plain_experts(state, x, ids, weights):
    gate, up = torch.einsum("th,eih->tei", x, state["gate_up_proj"]).chunk(2, dim=-1)
    outputs = torch.einsum("tei,ehi->teh", functional.silu(gate) * up, state["down_proj"])
    chosen = ids[:, :, None] == torch.arange(EXPERTS)
    return torch.einsum("tke,teh->th", chosen * weights[:, :, None], outputs)


def plain_moe(state, x, normalize=True):
    logits = x @ state["router.weight"].T
    top, ids = logits.topk(TOP_K)
    weights = top.softmax(-1) if normalize else logits.softmax(-1).gather(1, ids)
    experts = {name.removeprefix("experts."): value for name, value in state.items()}
    return plain_experts(experts, x, ids, weights)


def noise(*shape, dtype=torch.float32, scale=1.0):
    """Values that `dtype` holds exactly."""
    return (scale * torch.randn(shape)).to(dtype).double().requires_grad_()


def expert_weights(hidden, inner, dtype):
    return {
        "gate_up_proj": noise(EXPERTS, 2 * inner, hidden, dtype=dtype, scale=0.2),
        "down_proj": noise(EXPERTS, hidden, inner, dtype=dtype, scale=0.2),
    }


def random_ids(tokens):
    """With repeats, and with -1 in place of one expert, which thus stays empty."""
    ids = torch.randint(EXPERTS, (tokens, TOP_K))
    return ids.masked_fill(ids == UNUSED_EXPERT, -1)


def open_group(world, hidden=32, **options):
    return world.group(
        hidden=hidden, num_experts=EXPERTS, top_k=TOP_K, max_tokens=WINDOW, **options
    )


def seeded_state():
    state = {f"experts.{k}": v for k, v in expert_weights(32, 16, torch.float32).items()}
    return state | {"router.weight": noise(EXPERTS, 32)}


def seeded_moe(group, **options):
    """The layer, and the whole weights that it was loaded from."""
    state = seeded_state()
    layer = nn.MoE(group, 16, dtype=torch.float32, **options)
    layer.load_state_dict(state)
    return layer, state


def leaf(tensor, world, dtype=torch.float32):
    return tensor.detach().to(world.device, dtype).requires_grad_()


@contextlib.contextmanager
def nan_in_fresh_memory():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def experts_match(world, dtype, tokens, hidden=32, inner=16, placement=None, capacity=None):
    state = expert_weights(hidden, inner, dtype)
    batches = [
        (noise(n, hidden, dtype=dtype), random_ids(n), noise(n, TOP_K), torch.randn(n, hidden))
        for n in tokens
    ]
    expected = [plain_experts(state, *batch[:3]) for batch in batches]
    sum((y * batch[3]).sum() for y, batch in zip(expected, batches, strict=True)).backward()
    plain_x, ids, plain_weights, pull = batches[world.rank]
    x, ids, weights = leaf(plain_x, world, dtype), ids.to(world.device), leaf(plain_weights, world)

    with open_group(world, hidden, dtype=dtype, placement=placement) as group:
        layer = nn.Experts(group, inner, decode_capacity=capacity)
        layer.load_state_dict(state)
        with nan_in_fresh_memory():
            with torch.no_grad():
                inferred = layer(x, ids, weights)
            y = layer(x, ids, weights)
            with torch.autograd.set_detect_anomaly(True):
                (y * pull.to(world.device)).sum().backward()
        group.synchronize()

    assert y.dtype == dtype
    assert torch.equal(y, inferred)
    pairs = {
        "y": (y, expected[world.rank]),
        "x": (x.grad, plain_x.grad),
        "weights": (weights.grad, plain_weights.grad),
    }
    for name, parameter in layer.named_parameters():
        pairs[name] = parameter.grad.to_local(), state[name].grad[list(group.local_experts)]
    for name, pair in pairs.items():
        assert difference(*pair) < TOLERANCE[dtype], (name, difference(*pair))


SHAPES = {
    "one rank": {"tokens": [20]},
    "uneven experts and batches": {"tokens": [7, 0, 3 * WINDOW + 1]},
    "spare rows": {"tokens": [7, WINDOW, 0], "capacity": "worst_case"},
    "single rows": {"tokens": [1, 0, 0, 0]},
    "no tokens at all": {"tokens": [0, 0]},
    "placement leaves a rank empty": {"tokens": [9, 5, 12], "placement": [2, 0, 0, 2, 2, 0, 2, 2]},
    "odd widths": {"tokens": [9, 14], "hidden": 21, "inner": 7, "capacity": "worst_case"},
    "several tiles": {"tokens": [300, 211], "hidden": 256, "inner": 136},
}


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_experts_match_in_outputs_and_gradients(ranks, device, shape, dtype):
    ranks.run(len(SHAPES[shape]["tokens"]), device, experts_match, dtype, **SHAPES[shape])


def moe_matches(world, how, ranks_per_group=None, **options):
    """Averaged gradients are those of the mean loss, and the norm is that of the whole layer."""
    experts_group, replicas = world.process_group, None
    if ranks_per_group:
        grid = torch.arange(world.size).view(-1, ranks_per_group)
        experts_group, _ = dist.new_subgroups_by_enumeration(grid.tolist())
        replicas, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
    shape = {"hidden": 32, "num_experts": EXPERTS, "top_k": TOP_K, "max_tokens": WINDOW}
    with tokenyard.Group(experts_group, device=world.device, timeout=50, **shape) as group:
        layer, state = seeded_moe(group, **options)
        inputs = [noise(2, 3 + rank, 32) for rank in range(world.size)]
        expected = [plain_moe(state, x.flatten(0, 1), layer.normalize).view_as(x) for x in inputs]
        (sum(y.square().mean() for y in expected) / world.size).backward()

        torch.compiler.reset()
        x = leaf(inputs[world.rank], world)
        if how == "checkpoint":
            y = checkpoint(layer, x, use_reentrant=False)
        elif how == "with breaks":
            y = torch.compile(layer, backend="aot_eager")(x)
        else:
            y = (layer if how == "eager" else torch.compile(layer, fullgraph=True, backend=how))(x)
        y.square().mean().backward()
        if replicas is not None:
            with pytest.raises(tokenyard.ArgumentError, match="pass as replicas"):
                nn.average_gradients(layer)
        norm = nn.average_gradients(layer, replicas=replicas)

    assert difference(y, expected[world.rank]) < 1e-5
    assert difference(x.grad / world.size, inputs[world.rank].grad) < 1e-5
    assert difference(norm, torch.cat([v.grad.flatten() for v in state.values()]).norm()) < 1e-5
    sharded = nn.sharded_parameters(layer)
    assert list(sharded) == ["experts.gate_up_proj", "experts.down_proj"]
    for name, parameter in layer.named_parameters():
        own = list(group.local_experts) if name in sharded else ...
        assert difference(local(parameter.grad), state[name].grad[own]) < 1e-5, name


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("how", ["eager", "checkpoint"])
def test_moe_matches(ranks, device, how, normalize):
    ranks.run(3, device, moe_matches, how, normalize=normalize)


@pytest.mark.parametrize("how", ["eager", "checkpoint"])
def test_moe_matches_in_one_call(ranks, device, how):
    ranks.run(3, device, moe_matches, how, most_tokens=2 * WINDOW + 10)


@pytest.mark.parametrize("most_tokens", [None, 30])
def test_moe_compiles_with_breaks(ranks, device, most_tokens):
    ranks.run(2, device, moe_matches, "with breaks", most_tokens=most_tokens)


def refusals_of_most_tokens(world):
    with open_group(world) as group:
        with pytest.raises(tokenyard.ArgumentError, match="most_tokens is 0"):
            nn.Experts(group, 16, most_tokens=0)
        with pytest.raises(tokenyard.ArgumentError, match="decode_capacity is 'worst_case'"):
            nn.MoE(group, 16, most_tokens=4, decode_capacity="worst_case")
        layer, _ = seeded_moe(group, most_tokens=4)
        x = torch.randn(5, 32)
        cause = "5 tokens, but most_tokens is 4" if world.rank else "rank 1"
        with pytest.raises(tokenyard.ArgumentError, match=cause):
            layer(x[: 4 + world.rank])
        assert layer(x[:4]).shape == (4, 32)


def test_most_tokens_is_checked(ranks):
    ranks.run(2, "cpu", refusals_of_most_tokens)


def test_gradients_average_over_replicated_groups(ranks, device):
    ranks.run(4, device, moe_matches, "eager", ranks_per_group=2)


@pytest.mark.parametrize("capacity", [None, "worst_case"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_moe_compiles_whole(ranks, device, backend, capacity):
    ranks.run(3 if capacity else 2, device, moe_matches, backend, decode_capacity=capacity)


def compiled_for_any_batch(world):
    with open_group(world, timeout=120) as group, torch.no_grad():
        layer, _ = seeded_moe(group, decode_capacity="worst_case")
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
        for tokens in (4, 9, 2 * WINDOW):
            x = torch.randn(tokens + world.rank, 32).to(world.device)
            ours, theirs = compiled(x, balance_loss=True), layer(x, balance_loss=True)
            torch.testing.assert_close(ours, theirs)


def test_a_compiled_moe_takes_any_batch(ranks):
    ranks.run(2, "cpu", compiled_for_any_batch)


def capacity_of_decode_only(world):
    state = expert_weights(32, 16, torch.float32)
    x, ids, weights = noise(40, 32), torch.zeros(40, TOP_K, dtype=torch.int64), noise(40, TOP_K)
    inputs = [tensor.detach() for tensor in (x.float(), ids, weights)]
    with open_group(world, dtype=torch.float32) as group:
        layer = nn.Experts(group, 16, decode_capacity=TOP_K)
        layer.load_state_dict(state)
        with pytest.raises(tokenyard.CapacityError):
            layer(*(tensor[:2] for tensor in inputs))
        assert difference(layer(*inputs), plain_experts(state, x, ids, weights)) < 1e-5


def test_decode_capacity_binds_only_batches_that_fit_the_window(ranks):
    ranks.run(1, "cpu", capacity_of_decode_only)


def autocast_matches(world):
    state = expert_weights(32, 16, torch.float32)
    x, ids, weights = noise(9, 32), random_ids(9), noise(9, TOP_K)
    expected = plain_experts(state, x, ids, weights)
    (world.size * expected.sum()).backward()
    with open_group(world) as group:
        layer = nn.Experts(group, 16, dtype=torch.float32)
        layer.load_state_dict(state)
        with torch.autocast(world.device.type, torch.bfloat16):
            y = layer(leaf(x, world), ids.to(world.device), leaf(weights, world))
        y.sum().backward()
    assert y.dtype == torch.float32
    assert torch.equal(y, y.bfloat16().float())
    assert difference(y, expected) < 3e-2
    own = state["down_proj"].grad[list(group.local_experts)]
    assert difference(layer.down_proj.grad.to_local(), own) < 3e-2


def test_autocast(ranks, device):
    ranks.run(2, device, autocast_matches)


def replays_match(world, dtype):
    state = expert_weights(32, 16, dtype)
    torch.manual_seed(1 + world.rank)
    x = torch.zeros(8, 32, dtype=dtype, device=world.device)
    ids, weights = random_ids(8).to(world.device), torch.rand(8, TOP_K).to(world.device)
    with open_group(world, dtype=dtype) as group, torch.no_grad():
        layer = nn.Experts(group, 16, decode_capacity="worst_case")
        layer.load_state_dict(state)
        layer(x, ids, weights)  # a library's first call may set things up, which capture forbids
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = layer(x, ids, weights)
        worst = []
        for _ in range(20):
            x.copy_(torch.randn(8, 32))
            ids.copy_(random_ids(8))
            graph.replay()
            group.synchronize()
            expected = plain_experts(state, x.cpu().double(), ids.cpu(), weights.cpu().double())
            worst.append(difference(y, expected))
        assert all(found < TOLERANCE[dtype] for found in worst), worst


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_captured_layer_follows_new_routings(ranks, dtype):
    ranks.run(4, "cuda", replays_match, dtype)


def graphed_by_the_compiler(world):
    with open_group(world, timeout=120) as group, torch.no_grad():
        layer = nn.Experts(group, 16, decode_capacity="worst_case")
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
        torch.manual_seed(1 + world.rank)
        for _ in range(6):
            inputs = torch.randn(8, 32).bfloat16(), random_ids(8), torch.rand(8, TOP_K)
            inputs = [tensor.to(world.device) for tensor in inputs]
            assert difference(compiled(*inputs), layer(*inputs)) < TOLERANCE[torch.bfloat16]
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.cuda
@pytest.mark.slow
def test_reduce_overhead(ranks):
    ranks.run(2, "cuda", graphed_by_the_compiler)


def fresh_state(world):
    with open_group(world) as group:
        layers = torch.nn.Sequential(nn.MoE(group, 16), nn.MoE(group, 16))
        return nn.full_state_dict(layers), layers[1].router.weight.detach().cpu()


def test_initial_weights_do_not_depend_on_the_ranks(ranks, device):
    [(alone, router)] = ranks.run(1, device, fresh_state)
    states, routers = zip(*ranks.run(3, device, fresh_state), strict=True)
    torch.testing.assert_close(states[0], alone, rtol=0, atol=0)
    assert states[1:] == ({}, {})
    assert all(torch.equal(other, router) for other in routers)
    experts = torch.cat([alone["0.experts.down_proj"], alone["1.experts.down_proj"]])
    assert len(experts.float().unique(dim=0)) == 2 * EXPERTS


def seeded_differently(world):
    torch.manual_seed(world.rank)
    with open_group(world, dtype=torch.float32) as group:
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), nn.MoE(group, 16)).to(world.device)
        router, draw = model[1].router.weight.tolist(), torch.rand(()).item()
        model(torch.randn(4, 32).to(world.device)).sum().backward()
        nn.average_gradients(model)
    return router, model[0].weight.tolist(), draw


def test_ranks_with_different_seeds_agree_on_replicated_parameters(ranks, device):
    first, second = ranks.run(2, device, seeded_differently)
    assert first[:2] == second[:2]
    assert first[2] != second[2]


def top_1(world):
    """One expert is right for each of two kinds of token, and the router must find which."""
    with world.group(hidden=32, num_experts=2, top_k=1, dtype=torch.float32) as group:
        layer, x = nn.MoE(group, 16), torch.randn(64, 32)
        ids = layer.router(x).argmax(1, keepdim=True)
        assert torch.equal(layer(x), layer.experts(x, ids, torch.ones(64, 1)))
        outputs = [layer.experts(x, torch.full_like(ids, e), torch.ones(64, 1)) for e in (0, 1)]
        wanted = x[:, :1] > 0
        target = outputs[1].where(wanted, outputs[0]).detach()
        optimizer = torch.optim.Adam(layer.router.parameters(), lr=0.05)
        for _ in range(40):
            optimizer.zero_grad()
            functional.mse_loss(layer(x), target).backward()
            optimizer.step()
        assert (ids == wanted).float().mean() < 0.7
        assert (layer.router(x).argmax(1, keepdim=True) == wanted).float().mean() > 0.9


def test_a_top_1_router_learns(ranks):
    ranks.run(1, "cpu", top_1)


def made_on_meta(world):
    with open_group(world, dtype=torch.float32) as group:
        with torch.device("meta"):
            layer = nn.MoE(group, 16)
        assert all(parameter.is_meta for parameter in layer.parameters())
        state, x = seeded_state(), noise(5, 32)
        layer.to_empty(device=world.device).load_state_dict(state)
        assert len(layer.experts.down_proj.to_local()) == group.num_local_experts
        assert difference(layer(leaf(x, world)), plain_moe(state, x)) < 1e-5


def test_a_layer_can_be_made_on_the_meta_device(ranks, device):
    ranks.run(3, device, made_on_meta)


def balance_losses(world):
    with open_group(world) as group:
        layer, _ = seeded_moe(group)
        x = torch.eye(32, device=world.device)[:EXPERTS]
        in_turn = sum(x.roll(shift, dims=0) for shift in range(TOP_K))
        layer.router.weight.data = 50 * in_turn
        _, even = layer(x, balance_loss=True)
        _, skewed = layer(x[:1].expand(4, -1), balance_loss=True)
        _, empty = layer(x[:0], balance_loss=True)
    assert skewed.requires_grad
    assert [even.item(), skewed.item(), empty.item()] == pytest.approx([1, EXPERTS / TOP_K, 0])


def test_balance_loss(ranks):
    ranks.run(1, "cpu", balance_losses)


def partly_used(world):
    model = torch.nn.ParameterList([torch.ones(2), torch.ones(2)])
    if world.rank == 1:
        model[0].sum().backward()
    nn.average_gradients(model)
    assert model[0].grad.tolist() == [0.5, 0.5]
    assert model[1].grad is None


def test_a_parameter_that_some_ranks_skip_is_still_averaged(ranks):
    ranks.run(2, "cpu", partly_used)
