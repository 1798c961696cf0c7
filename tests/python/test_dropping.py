"""Dispatches that drop what does not fit."""

import pytest
import torch

import tokenyard
from reference import (
    SMALL,
    Batch,
    Case,
    arrivals,
    check_routed,
    experts_of,
    layer,
    run_experts,
    same,
)


def without_dropped(batches, capacity=None, alignment=1, expert_stride=None):
    """The batches with -1 for each choice that is dropped, and how many each rank drops."""
    kept, dropped = [Batch(b.x, b.ids.clone(), b.weights) for b in batches], []
    for rank in range(len(batches)):
        experts = experts_of(rank, len(batches), SMALL["num_experts"])
        wanted = arrivals(batches, experts, alignment=alignment)
        lost = [
            origin
            for row, (expert, origin) in enumerate(zip(wanted.ids, wanted.origins, strict=True))
            if expert >= 0
            and (
                row - wanted.offsets[expert] >= expert_stride
                if expert_stride
                else row >= capacity // alignment * alignment
            )
        ]
        for home, token, slot in lost:
            kept[home].ids[token, slot] = -1
        dropped.append(len(lost))
    return kept, dropped


def rows_and_sums(world):
    with world.group(**SMALL) as group:
        for tokens, options in [
            ([16, 0, 9], {"capacity": 10}),
            ([16, 3, 9], {"capacity": 19, "alignment": 4}),
            ([16, 3, 9], {"capacity": 0}),
            ([16, 3, 9], {"expert_stride": 3}),
            ([40, 40, 40], {"capacity": 50}),
            ([2, 1, 0], {"capacity": 64}),
        ]:
            case = Case(world, group, tokens, dtype=torch.float32)
            kept, dropped = without_dropped(case.batches, **options)
            expected = arrivals(kept, case.experts, **options)
            expected.source_counts = arrivals(case.batches, case.experts).source_counts
            routed = group.dispatch(*case.batch, overflow="drop", **options)
            again = group.dispatch(case.batch.x, None, case.batch.weights, replay=routed)
            for result in (routed, again):
                check_routed(result, expected)
                assert result.dropped.tolist() == [dropped[world.rank]]
            for how in ("exact", "per_rank"):
                y = group.combine(run_experts(routed, case.gains), routed, sum=how)
                same(y, layer(kept[world.rank], case.all_gains))
            assert group.destinations(routed)[..., 0].ge(0).cpu().equal(case.home.ids >= 0)


def test_rows_and_sums(ranks, device):
    ranks.run(3, device, rows_and_sums)


def gradients(world, compiled):
    with world.group(**SMALL) as group:
        case = Case(world, group, [16, 11], dtype=torch.float32)
        kept, dropped = without_dropped(case.batches, capacity=12)

        def step(x, weights):
            routed = group.dispatch(x, case.batch.ids, weights, capacity=12, overflow="drop")
            return group.combine(run_experts(routed, case.gains), routed), routed.dropped

        if compiled:
            step = torch.compile(step, fullgraph=True, backend="aot_eager")
        ours = [t.clone().requires_grad_() for t in (case.batch.x, case.batch.weights)]
        y, count = step(*ours)
        y.backward(case.batch.x)
        theirs = [t.clone().requires_grad_() for t in (case.home.x, case.home.weights)]
        layer(Batch(theirs[0], kept[world.rank].ids, theirs[1]), case.all_gains).backward(
            case.home.x
        )
        assert count.item() == dropped[world.rank] > 0
        for our, their in zip(ours, theirs, strict=True):
            same(our.grad, their.grad)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(ranks, device, compiled):
    ranks.run(2, device, gradients, compiled)


def halves_and_refusals(world):
    with world.group(**SMALL) as group:
        case = Case(world, group, [16])
        pending = group.dispatch_send(*case.batch, overflow="drop")
        wanted, count = (
            pending.counts().rows,
            torch.empty(1, dtype=torch.int32, device=world.device),
        )
        routed = pending.receive(capacity=5, out=tokenyard.Outputs(dropped=count))
        assert routed.dropped is count and count.item() == wanted - 5
        assert routed.host_counts is None
        assert group.dispatch(*case.batch).dropped is None
        for words, options in [
            ("'raise' or 'drop'", {"overflow": "ignore"}),
            ("needs layout 'expert'", {"overflow": "drop", "layout": "rank"}),
            (
                "is 100, .* alignment of 128",
                {"overflow": "drop", "capacity": 100, "alignment": 128},
            ),
            ("needs overflow 'drop'", {"out": tokenyard.Outputs(dropped=count)}),
        ]:
            with pytest.raises(tokenyard.ArgumentError, match=words):
                group.dispatch(*case.batch, **options)
        with pytest.raises(tokenyard.ArgumentError, match="a replay has its plan's"):
            group.dispatch(case.batch.x, replay=routed, overflow="drop")
        case.round_trip(group)


def test_halves_and_refusals(ranks, device):
    ranks.run(1, device, halves_and_refusals)
