"""Layers whose experts move between ranks, against layers whose experts stay."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tokenyard
from ranks import die
from test_nn import EXPERTS, TOP_K, difference, open_group, seeded_moe, seeded_state
from test_streams import capture
from tokenyard import nn


class RowByRow(nn.Experts):
    """A GEMM may sum in another order for another batch. This does not."""

    def compute(self, routed):
        seats = routed.ids.clamp(min=0)
        products = self.local("gate_up_proj")[seats] * routed.rows[:, None]
        gate, up = functools.reduce(torch.add, products.unbind(2)).chunk(2, dim=-1)
        products = self.local("down_proj")[seats] * (functional.relu(gate) * up)[:, None]
        return functools.reduce(torch.add, products.unbind(2)), False


def lopsided(world, tokens=24):
    """Every token wants expert 0, and most want expert 1."""
    generator = torch.Generator().manual_seed(world.rank)
    scores = torch.rand(tokens, EXPERTS, generator=generator)
    weights, ids = (scores + torch.tensor([9, 0.6, *[0] * (EXPERTS - 2)])).topk(TOP_K)
    x = torch.randn(tokens, 32, generator=generator)
    return x.to(world.device), ids.to(world.device), weights.to(world.device)


def busiest(world, layer):
    loads = [None] * world.size
    dist.all_gather_object(loads, int(layer.seat_loads.sum()))
    return max(loads) * world.size / sum(loads)


@torch.no_grad()
def same_bits(world, **options):
    with open_group(world, dtype=torch.float32, spare_experts=1, **options) as group:
        layer, batch = RowByRow(group, 5), lopsided(world)
        before = layer(*batch)
        graphed = world.device.type == "cuda"
        if graphed:
            graph, replayed = capture(world, lambda: layer(*batch))
        lopsidedness = busiest(world, layer)

        plan = nn.rebalance(layer)[""]
        assert plan.imbalance_before == pytest.approx(lopsidedness, rel=1e-3)
        assert plan.moves > 0 and layer.placement.experts.count(0) > 1
        assert torch.equal(layer(*batch), before)
        assert busiest(world, layer) < 1.2 < lopsidedness
        if graphed:
            replayed.zero_()
            graph.replay()
            assert torch.equal(replayed, before)
        assert nn.rebalance(layer, tolerance=1.2)[""].moves == 0

        for state in (layer.state_dict(), broadcast(nn.full_state_dict(layer))):
            fresh = RowByRow(group, 5)
            fresh.load_state_dict(copy.deepcopy(state))
            assert torch.equal(fresh(*batch), before)


@torch.no_grad()
def same_plan(world):
    with open_group(world, dtype=torch.float32, spare_experts=1) as group:
        layers = nn.Experts(group, 8), nn.Experts(group, 8, most_tokens=24)
        x, ids, weights = lopsided(world)
        ids[::5, 1] = -1
        before = [layer(x, ids, weights) for layer in layers]
        plain, whole = (nn.rebalance(layer)[""] for layer in layers)
        assert plain.moves > 0 and whole.experts == plain.experts
        assert whole.imbalance_before == plain.imbalance_before
        assert not layers[1].choices.any()
        torch.testing.assert_close(layers[1](x, ids, weights), before[1])


def test_a_layer_in_one_call_counts_its_loads_too(ranks, device):
    ranks.run(3, device, same_plan)


def broadcast(value):
    box = [value]
    dist.broadcast_object_list(box, 0)
    return box[0]


@pytest.mark.parametrize("options", [{}, {"island_ranks": 2}], ids=["one island", "two"])
def test_rebalancing_keeps_every_bit(ranks, device, options):
    ranks.run(3, device, same_bits, **options)


def train(world, group, rebalances, wrap, replicas):
    torch.manual_seed(0)
    layer, _ = seeded_moe(group)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.01, eps=1e-3)
    generator, figures, moves = torch.Generator().manual_seed(dist.get_rank()), [], 0
    forward = wrap(layer)
    for step in range(6):
        x = torch.randn(20, 32, generator=generator) + (-1) ** (step // 2)
        optimizer.zero_grad()
        loss = forward(x.to(world.device)).square().mean()
        loss.backward()
        figures += [loss.item(), nn.average_gradients(layer, replicas=replicas).item()]
        optimizer.step()
        if rebalances and step % 2:
            moves += nn.rebalance(layer, optimizer, replicas=replicas)["experts"].moves
    assert moves > 1 or not rebalances
    return figures, copy.deepcopy(nn.full_state_dict(layer)), layer


WRAPS = {
    "eager": lambda layer: layer,
    "checkpointed": lambda layer: functools.partial(checkpoint, layer, use_reentrant=False),
    "compiled": lambda layer: torch.compile(
        lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    ),
}


def training(world, wrap, groups=1):
    replicas = None
    if groups > 1:
        replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        world.process_group, _ = dist.new_subgroups(2)
    options = {"dtype": torch.float32}
    with open_group(world, **options) as group:
        figures, state, _ = train(world, group, False, WRAPS["eager"], replicas)
    with open_group(world, spare_experts=2, **options) as group:
        ours, our_state, layer = train(world, group, True, WRAPS[wrap], replicas)
        if replicas is not None:
            if world.rank < 2:
                layer.experts.placement.set(layer.experts.placement.experts[::-1])
                layer.load_state_dict(seeded_state())
            with pytest.raises(tokenyard.ArgumentError, match="different experts"):
                nn.average_gradients(layer, replicas=replicas)
    assert ours == pytest.approx(figures, rel=1e-4)
    assert our_state.keys() == state.keys()
    assert all(difference(our_state[name], state[name]) < 1e-4 for name in state)


@pytest.mark.parametrize("wrap", WRAPS)
def test_training_does_not_notice(ranks, device, wrap):
    ranks.run(3, device, training, wrap)


def test_expert_groups_move_alike(ranks, device):
    ranks.run(4, device, training, "eager", groups=2)


@torch.no_grad()
def losing_a_rank(world, min_replicas):
    with open_group(world, dtype=torch.float32, spare_experts=4) as group:
        layer, batch = RowByRow(group, 5), lopsided(world)
        nn.rebalance(layer, min_replicas=min_replicas)
        before = layer(*batch)
        group.synchronize()
        world.meet("before")
        if world.rank == 1:
            die()
        with pytest.raises(tokenyard.PeerError):
            layer(*batch)
            group.synchronize()
        group.recover()
        lost = torch.empty(len(before), dtype=torch.int32, device=world.device)
        after = layer(*batch, lost=lost)
        if min_replicas == 1:
            assert lost.any()
            with pytest.raises(tokenyard.ArgumentError, match=r"expert [23] .* no copy"):
                nn.rebalance(layer)
            return
        assert not lost.any() and torch.equal(after, before)
        experts = nn.rebalance(layer, min_replicas=2)[""].experts
        assert set(experts[6:12]) == {-1} and min(map(experts.count, range(EXPERTS))) >= 2
        assert torch.equal(layer(*batch), before)


@pytest.mark.parametrize("min_replicas", [1, 2])
def test_replicas_cover_for_a_dead_rank(ranks, device, min_replicas):
    ranks.run(4, device, losing_a_rank, min_replicas, dying=[1])


def averaging_often(world):
    """As with gradient accumulation under a wrapper, which averages after every backward pass."""
    with open_group(world, dtype=torch.float32, spare_experts=2) as group:
        layer, batches = nn.Experts(group, 8), [lopsided(world, tokens) for tokens in (24, 9)]
        layer(*batches[0])
        nn.rebalance(layer, min_replicas=2)

        def gradients(often):
            layer.zero_grad(set_to_none=False)
            for batch in batches:
                layer(*batch).square().sum().backward()
                for _ in range(often):
                    nn.average_gradients(layer)
            if not often:
                nn.average_gradients(layer)
            torch.autograd.grad(layer(*batches[0]).sum(), list(layer.parameters()))
            return [p.grad.to_local().clone() for p in layer.parameters()]

        once = gradients(0)
        assert all(gradient.any() for gradient in once)
        for often in (1, 2, 0):
            torch.testing.assert_close(gradients(often), once)


def test_gradients_may_be_averaged_at_any_time(ranks, device):
    ranks.run(4, device, averaging_often)


def without_spares(world):
    with open_group(world) as group, pytest.raises(tokenyard.ArgumentError, match="spare_experts"):
        nn.rebalance(nn.MoE(group, 4))


def test_rebalancing_needs_spare_seats(ranks):
    ranks.run(1, "cpu", without_spares)


def hugging_face(world, family):
    from test_nn_transformers import build, texts  # which needs transformers

    whole = build(family).to(world.device)
    first, second = (layer.mlp.experts for layer in whole.model.layers)
    second.down_proj = first.down_proj
    sharded, ids = copy.deepcopy(whole), texts(world)[world.rank]
    with nn.shard_experts(sharded, max_tokens=16, spare_experts=3), torch.no_grad():
        sharded(ids)
        (plan,) = nn.rebalance(sharded, min_replicas=2).values()  # the tied layers move as one
        assert plan.moves >= EXPERTS
        assert difference(sharded(ids).logits, whole(ids).logits) < 2e-5
        state = broadcast(nn.full_state_dict(sharded))
    assert state.keys() == whole.state_dict().keys()
    assert all(torch.equal(state[name], value.cpu()) for name, value in whole.state_dict().items())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_hugging_face_model_with_tied_layers(ranks, device, family):
    pytest.importorskip("transformers")
    ranks.run(3, device, hugging_face, family)
