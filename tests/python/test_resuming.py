"""After a recovery the survivors go on from the same point, or all of them raise."""

import copy
import functools
import time

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from ranks import die
from reference import SMALL, run_experts
from test_errors import failure
from test_survival import Remains
from tokenyard import ArgumentError, MismatchError, PeerError, nn

FEW = [7, 5, 16, 9]


def tags(world):
    with world.group(**SMALL) as group:
        case = Remains(world, group, tokens=FEW)
        compiled = torch.compile(group.dispatch, fullgraph=True, backend="aot_eager")
        split = lambda *batch, tag: group.dispatch_send(*batch, tag=tag).receive()  # noqa: E731
        for dispatch in (group.dispatch, split, compiled):
            odd = 9 if world.rank == 2 else 4
            error = failure(group, MismatchError, "tag", dispatch, *case.batch, tag=odd)
            assert error.rank == 2
            assert "it has 9, the others 4" in str(error)
            case.check_routed(routed := dispatch(*case.batch, tag=4))
        failure(group, ArgumentError, "tag is -1", group.dispatch, *case.batch, tag=-1)
        failure(group, ArgumentError, "tag", group.dispatch, case.batch.x, replay=routed, tag=4)


@pytest.mark.slow
def test_ranks_must_agree_on_the_tag(ranks, device):
    ranks.run(4, device, tags)


def other_layers(world):
    with world.group(**SMALL) as group, torch.no_grad():
        x = Remains(world, group, tokens=FEW).batch.x
        first, second = nn.MoE(group, 16), nn.MoE(group, 16)
        clones = [copy.deepcopy(first), copy.deepcopy(first)]
        if world.rank == 0:
            copy.deepcopy([first, second])  # a snapshot
        third, twins = nn.MoE(group, 16), copy.deepcopy([first, second])
        for usual, odd in ((first, second), (first, clones[0]), clones, (third, second), twins):
            error = failure(group, MismatchError, "tag", odd if world.rank == 1 else usual, x)
            assert error.rank == 1
            assert usual(x).shape == x.shape
        clones[0].experts.tag = first.experts.tag
        assert torch.equal((clones[0] if world.rank == 1 else first)(x), first(x))

        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        for layer in (first, second, third, *clones):
            layer.experts._has_kernels = False  # compiled training has PyTorch's arithmetic too
            expected = layer(x)
            layer.compile(fullgraph=True, backend=counter)
            torch.testing.assert_close(layer(x), expected)
        assert counter.frame_count <= 2
        failure(group, MismatchError, "tag", second if world.rank == 1 else third, x)


def test_ranks_in_different_layers(ranks, device):
    ranks.run(4, device, other_layers)


def layer(group, case, fault=None):
    """With a `fault`, rank 3 dies in the combine, which only rank 0 gets to finish."""
    routed = group.dispatch(*case.batch)
    back = group.combine_send(run_experts(routed, case.gains), routed)
    world = fault.pop() if fault else None
    if world and world.rank != 0:
        world.meet("finished")
        if world.rank == 3:
            die()
        group.barrier()
    y = back.receive()
    if world:
        world.meet("finished")
    group.synchronize()
    return y


def loop_around_each_layer(world, reads):
    """The loop that users wrote before `retry`. Rank 0 ends up in the second layer."""
    with world.group(**SMALL) as group:
        cases = [Remains(world, group, tokens=FEW, seed=seed) for seed in range(2)]
        fault, at = [world], 0
        with pytest.raises(PeerError, match="exited"):
            while True:
                layer(group, cases[at], fault)
                at += 1
        assert at == (world.rank == 0)
        group.recover()
        if reads != "nothing":
            assert group.calls_ahead == at
        if reads == "and goes back":
            at -= group.calls_ahead
            y = layer(group, cases[at])
            Remains(world, group, [3], FEW, seed=0).check_sums(y)
            return
        group.diagnose()
        if reads == "and computes again":
            cases = [Remains(world, group, tokens=FEW, seed=seed) for seed in range(2)]
        for _ in range(2):
            assert failure(group, MismatchError, "ahead", layer, group, cases[at]).rank == 0


@pytest.mark.filterwarnings("ignore:a tokenyard call was sent")
@pytest.mark.parametrize(
    "reads", ["nothing", "and only logs", "and computes again", "and goes back"]
)
def test_a_survivor_that_is_a_layer_ahead(ranks, reads):
    ranks.run(4, "cpu", loop_around_each_layer, reads, dying=[3])


def repeating_the_combine(world):
    with world.group(**SMALL) as group:
        cases = [Remains(world, group, tokens=FEW, seed=seed) for seed in range(2)]
        routed = group.dispatch(*cases[0].batch)
        results = run_experts(routed, cases[0].gains)
        back = group.combine_send(results, routed)
        if world.rank == 0:
            back.receive()
        world.meet("finished")
        if world.rank == 3:
            die()
        with pytest.raises(PeerError):
            group.barrier() if world.rank else group.dispatch(*cases[1].batch)
        group.recover()
        assert group.calls_ahead == (world.rank == 0)
        Remains(world, group, [3], FEW).check_sums(group.combine(results, routed))
        Remains(world, group, [3], FEW, seed=1).check_sums(layer(group, cases[1]))


def test_going_back_to_a_combine(ranks):
    ranks.run(4, "cpu", repeating_the_combine, dying=[3])


def left_out_in_a_commit(world):
    with world.group(**SMALL) as group:
        effects = []
        if world.rank == 2:
            failure(group, PeerError, "rank", group._steps.commit, lambda: effects.append("stale"))
        else:
            time.sleep(0.3)
            group.recover([2], timeout=0.1)
            group.retry(group.retry, effects.append, "once")
        group.admit(world.process_group)
        return effects


def test_a_rank_that_comes_back_forgets_its_last_step(ranks):
    assert ranks.run(3, "cpu", left_out_in_a_commit) == [["once"], ["once"], []]


def training(world):
    """The loop of docs/nn.md. Rank 1 dies while the ranks average their gradients."""
    with world.group(**SMALL, dtype=torch.float32) as group:
        model, attempts = nn.MoE(group, 16), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def gradients(step):
            attempts.append(step)
            optimizer.zero_grad()
            model(torch.full((5, group.hidden), 1.0 + world.rank)).square().mean().backward()
            if (step, world.rank) == (1, 1):
                die()
            nn.average_gradients(model, group)

        for step in range(3):
            group.retry(gradients, step)
            optimizer.step()
        return attempts, group.excluded, model.router.weight.tolist()


def test_training_takes_each_step_once(ranks):
    first, _, *rest = ranks.run(4, "cpu", training, dying=[1])
    assert first[:2] == ([0, 1, 1, 2], (1,))
    assert rest == [first] * 2


def averaging(world):
    with world.group(**SMALL, dtype=torch.float32) as group:
        model, results = nn.MoE(group, 16), []
        model.register_parameter("own", torch.nn.Parameter(torch.tensor(1.0 + world.rank)))
        model.to(world.device)
        x = torch.randn(3 + world.rank, group.hidden, device=world.device)
        for ranks in (group, None):
            model.zero_grad()
            model(x).square().mean().backward()
            norm = nn.average_gradients(model, ranks)
            assert model.own == 1
            results.append(
                [norm, model.router.weight.grad, model.experts.down_proj.grad.to_local()]
            )
        torch.testing.assert_close(*results)


def test_a_group_averages_as_a_process_group_does(ranks, device):
    ranks.run(3, device, averaging)


def retried(world, where):
    with world.group(**SMALL) as group:
        make = functools.partial(Remains, world, group, tokens=FEW)
        attempts = []

        def step(number):
            attempts.append(number)
            first = attempts == [0, 1]
            fault = [world] if first and where == "in the last combine" else None
            ys = layer(group, make(seed=number)), layer(group, make(seed=9), fault)
            if first and where == "before the commit" and world.rank == 3:
                die()
            return ys, group.excluded

        for number in range(3):
            if (number, where, world.rank) == (2, "between steps", 3):
                die()
            ys, gone = group.retry(step, number)
            for y, seed in zip(ys, (number, 9), strict=True):
                make(gone, seed=seed).check_sums(y)
        assert group.excluded == (3,)
        return attempts


@pytest.mark.parametrize(
    ("where", "allowed"),
    [
        ("in the last combine", [[0, 1, 1, 2]]),
        ("before the commit", [[0, 1, 2]]),
        ("between steps", [[0, 1, 2, 2], [0, 1, 2]]),
    ],
)
def test_retry_repeats_a_step_on_all_survivors_or_on_none(ranks, where, allowed):
    attempts = ranks.run(4, "cpu", retried, where, dying=[3])
    assert all(each in allowed for each in attempts[:3])


def bad_steps(world):
    with world.group(**SMALL) as group:
        case = Remains(world, group, tokens=FEW)
        odd = functools.partial(group.dispatch, *case.batch, tag=1 + world.rank)
        failure(group, MismatchError, "tag", group.retry, odd)
        if world.rank == 1:
            with pytest.raises(ZeroDivisionError):
                group.retry(lambda: 1 / 0)
        assert (
            failure(group, MismatchError, "has raised", group.retry, layer, group, case).rank == 1
        )
        if world.rank == 0:
            failure(group, MismatchError, "kind", group.dispatch, *case.batch)
        else:
            failure(group, MismatchError, "kind", group.retry, lambda: None)
        case.check_sums(group.retry(layer, group, case=case))
        assert group._native.add_steps(0) == 1


def test_retry_does_not_repeat_a_mistake(ranks, device):
    ranks.run(4, device, bad_steps)
