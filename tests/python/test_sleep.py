"""Lending the windows' memory."""

import json
import os
import subprocess
import time

import pytest
import torch

import tokenyard
from ranks import die
from reference import SMALL, Case, run_experts, same


def between_forward_and_backward(world, options):
    with world.group(**SMALL, **options, lookups=True) as group:
        case = Case(world, group, [5, 16, 40])
        storage = group.create_storage(64, memory="host")
        table = storage.tensor([1, 16], torch.float32).fill_(world.rank)
        x, ids, weights = case.batch
        routed = group.dispatch(x.requires_grad_(), ids, weights)
        y = group.combine(run_experts(routed, case.gains), routed)
        (expected,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        group.sleep()
        assert group.asleep
        for call in (
            lambda: group.dispatch(*case.batch),
            group.barrier,
            lambda: group.create_buffer(8),
        ):
            with pytest.raises(tokenyard.ArgumentError, match="asleep"):
                call()
        group.wake()
        assert not group.asleep
        same(torch.autograd.grad(y.sum(), x)[0], expected)
        found = storage.lookup(table, torch.arange(world.size, device=world.device))
        assert found[:, 0].tolist() == list(range(world.size))
        assert group.metrics().recoveries == 0
        group.sleep()


@pytest.mark.parametrize("options", [{}, pytest.param({"island_ranks": 2}, marks=pytest.mark.slow)])
def test_between_forward_and_backward(ranks, device, options):
    ranks.run(3, device, between_forward_and_backward, options)


def losing_a_rank(world):
    with world.group(**SMALL) as group:
        group.sleep()
        world.meet("asleep")
        if world.rank == 2:
            die()
        with pytest.raises(tokenyard.PeerError) as caught:
            group.wake()
        assert (caught.value.rank, caught.value.cause) == (2, "exited")
        group.recover()
        assert (group.asleep, group.excluded) == (False, (2,))
        for _ in range(2):
            x = torch.ones(1, 64, dtype=torch.bfloat16)
            routed = group.dispatch(x, torch.tensor([[0, 4, 9]]))
            same(group.combine(routed.rows, routed), 2 * x)
            group.sleep()
            group.wake()


def test_losing_a_rank(ranks):
    ranks.run(3, "cpu", losing_a_rank, dying=[2])


def lending_the_gpu(world):
    with world.group(hidden=4096, num_experts=10, top_k=3, max_tokens=4096) as group:
        case = Case(world, group, [5, 16])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            routed = group.dispatch(*case.batch, capacity=64)
            y = group.combine(run_experts(routed, case.gains), routed)
        world.barrier()
        before = torch.cuda.mem_get_info()[0]
        group.sleep()
        assert torch.cuda.mem_get_info()[0] - before > 0.9 * group.window_bytes
        graph.replay()
        with pytest.raises(tokenyard.ArgumentError, match="launched a graph while"):
            group.wake()
        graph.replay()
        case.check_sums(y)


@pytest.mark.cuda
def test_lending_the_gpu(ranks):
    ranks.run(2, "cuda", lending_the_gpu)


def states_in(text):
    return [rank["state"] for group in json.loads(text)["groups"] for rank in group["ranks"]]


def watched(world, program):
    def status(*flags):
        words = program, "status", "--interval=0", *flags, str(os.getpid())
        return subprocess.run(words, capture_output=True, text=True, check=True).stdout

    def await_state(state):
        """A heartbeat follows a change by a moment, and a wait shows for a moment after its end."""
        deadline = time.monotonic() + 20
        for flags, shows in (
            (["--json"], lambda text: states_in(text) == [state, state]),
            ([], lambda text: text.count(f": {state}\n") == 2),
            (["--prometheus"], lambda text: f'state="{state}"}} 2' in text),
        ):
            while not shows(text := status(*flags)):
                assert time.monotonic() < deadline, text
        world.meet(f"{state} {wake.__name__}")

    with world.group(**SMALL) as group:
        for wake in (group.wake, group.recover):
            group.sleep()
            await_state("asleep")
            wake()
            await_state("running")


def test_status_shows_it(ranks, request):
    ranks.run(2, "cpu", watched, request.config.getoption("--build").resolve() / "tokenyard")
