"""`HybridEPBuffer`."""

import pytest
import torch

import deep_ep
from contract import Traffic, capture, close, gain, quantise, same, up
from deep_ep.hybrid_ep_buffer import indices_to_map


class Mapped:
    """Traffic that follows a map. With a `density`, a token has any number of experts."""

    def __init__(self, world, *tokens, density=None, **shape):
        self.traffic = traffic = Traffic(world, *tokens, **shape)
        self.all_map = (traffic.all_ids[:, :, None] == torch.arange(traffic.experts)).any(1)
        self.all_probs = traffic.draw(traffic.experts, torch.float32)
        if density:
            likelihood = torch.linspace(0, density, len(self.all_map))[:, None]
            self.all_map = torch.rand(self.all_map.shape, generator=traffic.random) < likelihood
        self.x, self.map, self.probs = traffic.x, *map(traffic.mine, (self.all_map, self.all_probs))

    def buffer(self, tokens=8):
        traffic = self.traffic
        group = traffic.world.process_group
        return deep_ep.HybridEPBuffer(group, traffic.hidden, tokens, traffic.local)

    def rows_of(self, rank, pad, capacity):
        """(token, expert) for each row, with -1 for padding; the counts; and whether any is cut."""
        rows, counts, local = [], [], self.traffic.local
        for expert in range(rank * local, (rank + 1) * local):
            tokens = self.all_map[:, expert].nonzero().flatten().tolist()
            rows += [(token, expert) for token in tokens] + [(-1, -1)] * (-len(tokens) % pad)
            counts.append(len(rows[:capacity]) - sum(counts))
        kept = torch.tensor(rows[:capacity], dtype=torch.int64).view(-1, 2)
        return kept, counts, len(kept) < len(rows)

    def check(self, buffer, result, pad=1, capacity=None, x=None, scales=None):
        rows, probs, row_scales, counts, handle = result
        traffic, world = self.traffic, self.traffic.world
        pairs, wanted, dropped = self.rows_of(world.rank, pad, capacity)
        tokens, experts = pairs.unbind(1)
        assert len(rows) == (len(pairs) if capacity is None else capacity)
        assert (counts.dtype, counts.tolist()) == (torch.int64, wanted)
        same(handle[-1], torch.tensor([dropped], dtype=torch.int32))
        for found, everyones in (rows, traffic.all_x if x is None else x), (row_scales, scales):
            if everyones is not None:
                padded = torch.cat([everyones, torch.zeros_like(everyones[:1])])
                same(found[: len(pairs)], padded[tokens])
        same(probs[: len(pairs)], torch.where(tokens < 0, 0, self.all_probs[tokens, experts]))

        results = torch.full((len(rows), traffic.hidden), torch.nan, dtype=torch.bfloat16)
        results[: len(pairs)] = traffic.all_x[tokens] * gain(experts)[:, None]
        y, returned = buffer.combine_with_unpermute(
            hidden=results.to(world.device), probs=probs, handle=handle
        )
        kept = torch.zeros_like(self.all_map)
        for rank in range(world.size):
            theirs = self.rows_of(rank, pad, capacity)[0]
            kept[theirs[theirs[:, 0] >= 0].unbind(1)] = True
        factors = (kept * gain(torch.arange(traffic.experts))).sum(1, True)
        close(y, traffic.own(traffic.all_x * factors))
        same(returned, traffic.own(torch.where(kept, self.all_probs, 0)))
        assert returned.is_contiguous() and len(handle) == 11


def each_kind_of_routing(world):
    batch = Mapped(world)
    buffer, ids = batch.buffer(), batch.traffic.ids
    batch.x.requires_grad_()
    batch.probs.requires_grad_()
    repeating = torch.cat([ids, ids[:, :1]], 1).short()
    weights = batch.probs.gather(1, ids.clamp(min=0))
    made, probs = indices_to_map(ids, weights, len(ids), 32)
    same(made, batch.map)
    same(probs, torch.where(batch.map, batch.probs, 0))
    for pad, routing in (
        (None, {"routing_map": batch.map, "probs": batch.probs}),
        (8, {"routing_map": made, "probs": probs}),
        (0, {"topk_idx": repeating, "num_of_experts": 32, "probs": batch.probs}),
        (3, {"topk_idx": ids, "topk_weights": weights}),
    ):
        result = buffer.dispatch_with_permute(hidden=batch.x, pad_multiple=pad, **routing)
        assert result[3].is_cpu and not any(t.requires_grad for t in (*result[:2], probs))
        batch.check(buffer, result, pad or 1)
        rows = result[3].sum()
        again = buffer.dispatch_with_permute(
            hidden=batch.x, probs=batch.probs, handle=result[4], num_permuted_tokens=rows
        )
        batch.check(buffer, again, pad or 1)

    batch.all_map[:, 5] = made[:, 5] = True  # so its ids no longer describe it
    values, scales = quantise(batch.traffic.all_x)
    values, mine = values.view(torch.uint8), batch.traffic.mine
    result = buffer.dispatch_with_permute(
        hidden=mine(values), scaling_factor=mine(scales), routing_map=made, probs=batch.probs
    )
    batch.check(buffer, result, x=values, scales=scales)
    assert buffer.configurer.buffer_config.max_num_of_tokens_per_rank == max(8, len(ids))


@pytest.mark.parametrize("island", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_each_kind_of_routing(run, island):
    run(each_kind_of_routing, island=island, size=4)


def any_number_of_experts(world):
    """The last rank's tokens have the most, and in the end over 32."""
    buffer = None
    for density in (0.05, 0.2, 0.05, 1.0):
        batch = Mapped(world, experts=72, density=density)
        buffer = buffer or batch.buffer()
        routing = {"routing_map": batch.map, "probs": batch.probs, "pad_multiple": 4}
        result = buffer.dispatch_with_permute(hidden=batch.x, **routing)
        batch.check(buffer, result, 4)
    again = buffer.dispatch_with_permute(hidden=batch.x, probs=batch.probs, handle=result[4])
    batch.check(buffer, again, 4)

    with pytest.raises(RuntimeError, match="only dispatch_with_permute"):
        buffer.dispatch(batch.x, routing_map=batch.map)
    narrow = Mapped(world, experts=72)
    rows = buffer.dispatch(narrow.x, routing_map=narrow.map)[0]
    same(rows, narrow.traffic.arrived(narrow.traffic.all_x))


def test_a_token_may_have_any_number_of_experts(run):
    run(any_number_of_experts, size=4)


def overflowing(world, tokens, experts):
    batch = Mapped(world, tokens, experts=experts)
    buffer, pairs = batch.buffer(), int(batch.all_map.sum()) // world.size
    for capacity in (up(pairs // 2, 4), up(3 * pairs, 4), 0):
        for routing in (
            {"routing_map": batch.map, "non_blocking": True},
            {"topk_idx": batch.traffic.ids, "non_blocking": True},
            {"topk_idx": batch.traffic.ids},
        ):
            common = {"hidden": batch.x, "probs": batch.probs, "pad_multiple": 4}
            common["num_permuted_tokens"] = capacity
            result = buffer.dispatch_with_permute(**common, **routing)
            assert result[3].device.type == (world.device.type if len(routing) > 1 else "cpu")
            batch.check(buffer, result, 4, capacity)
        batch.check(buffer, buffer.dispatch_with_permute(**common, handle=result[4]), 4, capacity)


@pytest.mark.parametrize("tokens, experts, island", [([40, 0, 9], 32, None), ([600, 7], 40, 2)])
def test_overflow_drops_rows(run, tokens, experts, island):
    run(overflowing, tokens, experts, size=4, island=island)


def beside_a_large_batch(world):
    """Rank 0 gets more tokens than both ranks' windows and its own batch would bring."""
    batch = Mapped(world, [8, 2000], hidden=16)
    buffer = batch.buffer(2000)
    routing = {"topk_idx": batch.traffic.ids, "probs": batch.probs, "num_permuted_tokens": 1500}
    batch.check(buffer, buffer.dispatch_with_permute(hidden=batch.x, **routing), 1, 1500)


def test_a_small_batch_can_drop_rows_of_a_large_one(run):
    run(beside_a_large_batch, size=2)


def map_from_outside(world):
    first, second = (Mapped(world, [40], seed=seed) for seed in (1, 2))
    buffer, routing_map = first.buffer(), indices_to_map(first.traffic.ids, None, 40, 32)[0]
    options = {"routing_map": routing_map, "num_permuted_tokens": 2000, "non_blocking": True}
    replay = capture(world, lambda: buffer.dispatch_with_permute(hidden=first.x, **options)[3])
    routing_map.copy_(second.map)
    assert replay().tolist() == second.rows_of(world.rank, 1, 2000)[1]


def test_a_graph_follows_a_map_that_was_made_before_it(run):
    run(map_from_outside, size=2)


def in_a_graph(world):
    """Forward and backward, with no eager call first."""
    traffic = Traffic(world, [300])
    buffer = deep_ep.HybridEPBuffer(world.process_group, 256, 300, traffic.local)

    def step():
        routing_map, probs = indices_to_map(traffic.ids, traffic.weights, 300, 32)
        *_, handle = buffer.dispatch_with_permute(
            hidden=traffic.x, routing_map=routing_map, num_permuted_tokens=2000, non_blocking=True
        )
        rows, weights, _, counts, _ = buffer.dispatch_with_permute(
            hidden=traffic.x, probs=probs, handle=handle
        )
        places = torch.arange(2000, device=world.device)
        experts = torch.searchsorted(counts.cumsum(0), places, right=True) + traffic.first
        results = (rows * (weights * gain(experts))[:, None]).bfloat16()
        return buffer.combine_with_unpermute(hidden=results, handle=handle)[0] + handle[-1]

    replay = capture(world, step, warm=False)
    for seed in (1, 2):
        traffic.refill(other := Traffic(world, [300], seed=seed))
        close(replay(), other.layer())


def test_no_call_waits_for_the_host(run):
    run(in_a_graph, size=4)


def a_row_for_each_token(world):
    batch = Mapped(world)
    buffer, traffic = batch.buffer(), batch.traffic
    rows, probs, _, handle = buffer.dispatch(batch.x, routing_map=batch.map, probs=batch.probs)
    local = slice(traffic.first, traffic.first + traffic.local)
    same(rows, traffic.arrived(traffic.all_x))
    same(handle[4], traffic.arrived(batch.all_map[:, local]))
    assert handle[3].tolist() == [len(rows)]
    chosen = torch.where(batch.all_map, batch.all_probs, 0)
    per_rank = probs.unflatten(1, (world.island, traffic.local))
    same(per_rank[:, world.rank % world.island], traffic.arrived(chosen[:, local]))
    y, returned = buffer.combine(rows, probs, handle)
    close(y, traffic.own(traffic.all_x * traffic.in_rank.sum(1, True)))
    same(returned, traffic.own(chosen))
    same(buffer.dispatch(batch.x, handle=handle)[0], rows)


@pytest.mark.parametrize("island", [None, 2])
def test_dispatch_without_the_permutation(run, island):
    run(a_row_for_each_token, island=island, size=4)


def mistakes(world):
    """Rank 2 makes each alone, and all stay in step."""
    batch = Mapped(world)
    buffer, ids = batch.buffer(), batch.traffic.ids
    good = {"hidden": batch.x, "routing_map": batch.map, "probs": batch.probs}
    by_ids = good | {"routing_map": None, "topk_idx": ids}
    wild = indices_to_map(ids + 9 * (world.rank == 2), None, len(ids), 32)[0]
    cached = {"hidden": batch.x, "handle": buffer.dispatch_with_permute(**good)[4]}
    for message, call, mistake in (
        (r"probs must be .* \[24, 32\]", good, {"probs": batch.probs[:, 1:]}),
        ("routing_map must be torch.bool", good, {"routing_map": batch.probs}),
        ("topk_idx must be", by_ids, {"topk_idx": ids.float()}),
        ("has expert id", good | {"routing_map": wild}, {}),
        ("the handle's are", cached, {"pad_multiple": 16}),
    ):
        with pytest.raises(RuntimeError, match=message if world.rank == 2 else "rank 2"):
            buffer.dispatch_with_permute(**call | (mistake if world.rank == 2 else {}))
    with pytest.raises(ValueError, match="non_blocking needs num_permuted_tokens"):
        buffer.dispatch_with_permute(**good, non_blocking=True)
    with pytest.raises(ValueError, match="30 experts are not"):
        buffer.dispatch_with_permute(**by_ids, num_of_experts=30)
    batch.check(buffer, buffer.dispatch_with_permute(**good))


def test_mistakes(ranks):
    ranks.run(4, "cpu", mistakes)
