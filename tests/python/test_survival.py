"""Ranks that are killed, stopped or silent: who is named, and how the rest go on.

Only CPU ranks are killed or stopped, since that can hang other processes on a GPU.
"""

import dataclasses
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import test_nn
import tokenyard
from ranks import PATIENCE, World, die
from reference import SMALL, Case, experts_of, make_batches, run_experts, same
from test_errors import failure
from test_streams import capture
from tokenyard import ArgumentError, PeerError, nn

TOKENS = [7, 5, 16, 40]
IMPATIENT = 3.0
"""A timeout that has to run out, and that no healthy rank comes near."""


class Remains(Case):
    """A layer without the tokens and the experts of the ranks that are `gone`."""

    def __init__(self, world, group, gone=(), tokens=TOKENS, seed=0):
        super().__init__(world, group, tokens, seed=seed)
        self.missing = torch.zeros(group.num_experts + 1, dtype=torch.bool)  # the last is for -1
        for rank in gone:
            self.missing[experts_of(rank, world.size, group.num_experts)] = True
            (self.batches[rank],) = make_batches([0])
        self.all_gains = self.all_gains.masked_fill(self.missing[:-1], 0)
        self.lost = torch.full((len(self.home.x),), -1, dtype=torch.int32, device=world.device)

    def check_lost(self):
        bits = self.missing[self.home.ids].int() << torch.arange(self.home.ids.shape[1])
        assert self.lost.tolist() == bits.sum(1).tolist()

    def round_trip(self, group, **options):
        routed = group.dispatch(*self.batch, **options)
        self.check_routed(routed, **options)
        self.check_sums(group.combine(run_experts(routed, self.gains), routed, lost=self.lost))
        self.check_lost()


def blamed(group, call, *arguments, **options):
    error = failure(group, PeerError, "rank", call, *arguments, **options)
    return error.rank, error.cause


def process_ids(world):
    pids = [None] * world.size
    dist.all_gather_object(pids, os.getpid())
    return pids


def rendezvous(world, rank=None, ranks=None, **options):
    store = dist.PrefixStore("rendezvous", world.process_group.get_group_store())
    rank = world.rank if rank is None else rank
    return tokenyard.Rendezvous(store, rank, ranks or world.size, **options)


# ---- Causes ----


def killed(world, victim, **options):
    """It dies between a dispatch and its combine, and no timeout has to run out."""
    with world.group(**SMALL, timeout=10 * PATIENCE, **options) as group:
        case = Remains(world, group)
        routed = group.dispatch(*case.batch)
        results = run_experts(routed, case.gains)
        world.meet("start")
        if world.rank == victim:
            die()
        start = time.monotonic()
        error = failure(group, PeerError, "has exited", group.combine, results, routed)
        assert (error.rank, error.cause) == (victim, "exited")
        assert blamed(group, group.dispatch, *case.batch) == (victim, "exited")
        assert blamed(group, group.diagnose) == (victim, "exited")
        assert time.monotonic() - start < 10

        group.recover()
        assert (group.excluded, group.calls_ahead, group.island_of[victim]) == ((victim,), 0, -1)
        case = Remains(world, group, [victim])
        case.check_sums(group.combine(results, routed, lost=case.lost))
        case.check_lost()
        assert case.lost.any()
        failure(group, ArgumentError, "plan", group.dispatch, case.batch.x, replay=routed)
        for layout in ("expert", "rank"):
            case.round_trip(group, layout=layout)

        routed = group.dispatch(*case.batch)
        buffer = group.create_buffer(routed.rows.nbytes)
        results = buffer.acquire(routed.rows.shape, group.dtype)
        results.copy_(run_experts(routed, case.gains))
        pending = group.combine_send(results, routed, buffer=buffer, lend=True)
        case.check_sums(pending.receive(lost=case.lost.zero_()))
        case.check_lost()
        return str(error)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank(ranks, victim):
    assert len(set(ranks.run(4, "cpu", killed, victim, dying=[victim])) - {None}) == 1


def killed_with_a_child(world):
    """The child, like a data loader's worker, inherits the memory and lives on for a while."""
    with world.group(**SMALL, timeout=10 * PATIENCE) as group:
        batch, store = Remains(world, group).batch, world.process_group.get_group_store()
        if world.rank == 1:
            if os.fork():
                die()
            try:
                store.wait(["named"])
            finally:
                os._exit(0)
        start = time.monotonic()
        assert blamed(group, group.dispatch, *batch) == (1, "exited")
        assert time.monotonic() - start < 10
        store.set("named", "yes")


def test_a_forked_child_does_not_hide_a_death(ranks):
    ranks.run(2, "cpu", killed_with_a_child, dying=[1])


def killed_at_any_time(world, delay, tokens, **options):
    """Survivors that have got further than others go back, and all finish the same layers."""
    with world.group(**SMALL, **options) as group:
        cases = [Remains(world, group, tokens=tokens, seed=seed) for seed in range(3)]
        world.meet("start")
        if world.rank == 1:
            threading.Timer(delay, die).start()
        calls = 0
        with pytest.raises(PeerError) as caught:
            while True:
                case = cases[calls // 2 % 3]
                routed = group.dispatch(*case.batch)
                calls += 1
                y = group.combine(run_experts(routed, case.gains), routed)
                calls += 1
                case.check_sums(y)
        assert (caught.value.rank, caught.value.cause) == (1, "exited")
        group.recover()
        calls -= group.calls_ahead
        assert group.calls_kept == calls
        Remains(world, group, [1], tokens, seed=calls).round_trip(group)
        return calls


@pytest.mark.parametrize("tokens", [[7, 5, 16, 9], [90, 300, 0, 150]], ids=["batches", "streams"])
def test_a_rank_killed_at_any_time(ranks, tokens):
    for delay in (0.03, 0.05, 0.08):
        calls = ranks.run(4, "cpu", killed_at_any_time, delay, tokens, dying=[1])
        assert calls[0] == calls[2] == calls[3]


def stopped(world):
    pids = process_ids(world)
    with world.group(**SMALL, timeout=IMPATIENT) as group:
        case = Remains(world, group)
        case.round_trip(group)
        world.meet("start")
        if world.rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
            assert blamed(group, group.dispatch, *case.batch)[0] == 2
            assert failure(group, PeerError, "left out", group.recover).rank == 2
        else:
            try:
                assert blamed(group, group.dispatch, *case.batch) == (2, "frozen")
                group.recover()
            finally:
                os.kill(pids[2], signal.SIGCONT)
            for seed in range(3):
                Remains(world, group, [2], seed=seed).round_trip(group)
        group.admit(world.process_group)
        assert group.excluded == ()
        case.round_trip(group)


def test_a_stopped_rank_is_left_out_and_comes_back(ranks):
    ranks.run(4, "cpu", stopped)


def absent(world):
    with world.group(**SMALL, timeout=IMPATIENT) as group:
        case = Remains(world, group)
        case.round_trip(group)
        world.barrier()
        if world.rank != 3:
            assert blamed(group, group.dispatch, *case.batch) == (3, "absent")
            group.recover()
            Remains(world, group, [3]).round_trip(group)
        world.barrier()


def test_a_rank_that_skips_a_call(ranks, device):
    ranks.run(4, device, absent)


def wrong_call(world):
    with world.group(**SMALL) as group:
        case = Remains(world, group)
        routed = group.dispatch(*case.batch)
        call = (
            (group.combine, routed.rows, routed)
            if world.rank == 2
            else (group.dispatch, *case.batch)
        )
        error = failure(group, PeerError, "rank 2", *call)
        assert (type(error), error.rank, error.cause) == (tokenyard.MismatchError, 2, "mismatch")
        case.round_trip(group)


def test_a_mismatch_is_a_peer_error_that_needs_no_recovery(ranks, device):
    ranks.run(4, device, wrong_call)


# ---- Changing the ranks ----


def exclude(world, group, rank):
    world.barrier()
    if world.rank == rank:
        assert failure(group, PeerError, "left out", group.recover, [rank]).rank == rank
    else:
        group.recover([rank] if world.rank == 0 else [])


def readmitted(world, **options):
    """One step, which is a graph on a GPU, serves before, during and after an exclusion."""
    tokens = [7, 5, 16, 9]
    with world.group(**SMALL, **options) as group:
        whole, part = Remains(world, group, (), tokens), Remains(world, group, [3], tokens)
        buffer = group.create_buffer(group.worst_case_rows() * group.hidden * 2)

        def step():
            routed = group.dispatch(*whole.batch, capacity="worst_case")
            results = buffer.acquire(routed.rows.shape, group.dtype)
            results.copy_(run_experts(routed, whole.gains))
            return group.combine(results, routed, buffer=buffer, lost=whole.lost)

        graph, y = capture(world, step) if world.device.type == "cuda" else (None, None)

        def check(case):
            case.check_sums(step() if graph is None else graph.replay() or y)
            case.lost = whole.lost
            case.check_lost()

        check(whole)
        pending = group.dispatch_send(*whole.batch)
        exclude(world, group, 3)
        failure(group, ArgumentError, "a recovery has dropped", pending.receive)
        if world.rank != 3:
            check(part)
            routed = group.dispatch(*part.batch)
        group.admit(world.process_group)
        check(whole)
        if world.rank == 3:
            routed = group.dispatch(*whole.batch)
        else:
            group.dispatch(*whole.batch)
        failure(group, ArgumentError, "plan", group.combine, routed.rows, routed)
        check(whole)


def test_exclusion_and_readmission_keep_graphs_and_buffers(ranks, device):
    ranks.run(4, device, readmitted)


def compiled(world):
    with world.group(**SMALL, timeout=2 * PATIENCE) as group:
        whole, part = Remains(world, group), Remains(world, group, [2])

        def step(lost):
            routed = group.dispatch(*whole.batch)
            return group.combine(run_experts(routed, whole.gains), routed, lost=lost)

        torch.compiler.reset()
        traced = torch.compile(step, fullgraph=True, backend="aot_eager")
        whole.check_sums(traced(None))
        exclude(world, group, 2)
        if world.rank != 2:
            part.check_sums(traced(None))
            part.check_sums(torch.compile(step, backend="eager")(part.lost))
            part.check_lost()


def test_compiled_code_goes_on(ranks, device):
    ranks.run(3, device, compiled)


def replaced(world, **options):
    """Processes 4 and 5 are spares for rank 1. The first is killed while it waits to join."""
    spare, pids = world.rank >= 4, process_ids(world)
    rank = 1 if spare else world.rank
    four = World(rank, 4, world.device, rendezvous(world, rank, 4))
    if not spare:
        group = four.group(**SMALL, **options)
        buffer = group.create_buffer(1 << 16)
    world.meet("start")
    if world.rank == 1:
        die()
    if world.rank == 4:
        threading.Timer(0.3, die).start()
        four.group(**SMALL, **options, joins=True)
    if not spare:
        assert blamed(group, group.dispatch, *Remains(four, group).batch) == (1, "exited")
        group.recover()
        Remains(four, group, [1]).round_trip(group)
    while os.path.exists(f"/proc/{pids[4]}"):
        time.sleep(0.05)
    world.meet("ready", [0, 2, 3, 5])
    if spare:
        group = four.group(**SMALL, **options, joins=True)
        buffer = group.create_buffer(1 << 16)
    else:
        group.admit(four.process_group)
    with group:
        assert group.excluded == ()
        case = Remains(four, group)
        routed = group.dispatch(*case.batch)
        results = buffer.acquire(routed.rows.shape, group.dtype)
        results.copy_(run_experts(routed, case.gains))
        case.check_sums(group.combine(results, routed, buffer=buffer))
        assert group.diagnose().members == (0, 1, 2, 3)


def test_a_new_process_replaces_a_killed_rank(ranks):
    ranks.run(6, "cpu", replaced, dying=[1, 4])


def incomplete(world, **options):
    """Rank 2 is missing from the start, and joins later."""
    if world.rank != 2:
        few = dataclasses.replace(world, process_group=rendezvous(world, without=[2]))
        group = few.group(**SMALL, **options)
        case = Remains(world, group, [2])
        assert group.excluded == (2,)
        case.round_trip(group)
        error = failure(group, PeerError, "did not join", group.admit, join_timeout=2)
        assert (error.rank, error.cause, group.excluded) == (2, "absent", (2,))
        case.round_trip(group)
    world.barrier()
    if world.rank == 2:
        group = world.group(**SMALL, **options, joins=True)
    else:
        group.admit()
    with group:
        Remains(world, group).round_trip(group)


def test_a_group_may_start_without_a_rank(ranks, device):
    ranks.run(4, device, incomplete)


def bad_requests(world):
    store = rendezvous(world).store
    for place, kind, words in [
        (("store", 0, 2), TypeError, "store must be"),
        ((store, 2, 2), ValueError, "rank 2, but there are 2"),
        ((store, 0, 2, [0]), ValueError, "this very rank"),
    ]:
        with pytest.raises(kind, match=words):
            tokenyard.Group(tokenyard.Rendezvous(*place), **SMALL, device="cpu")
    with pytest.raises(ArgumentError, match="has a group to join"):
        world.group(**SMALL, joins=True)
    with world.group(**SMALL) as group:
        failure(group, ArgumentError, "exclude names rank 2", group.recover, [2])
        failure(group, tokenyard.ArgumentTypeError, "must list ranks", group.recover, 1)
        failure(group, ArgumentError, "timeout is 0", group.recover, timeout=0)
        swapped = rendezvous(world, 1 - world.rank)
        failure(group, ArgumentError, "in process_group, but", group.admit, swapped)
        Remains(world, group).round_trip(group)
        if world.rank == 0:
            group.recover(timeout=0.2)
            assert group.excluded == (1,)
            Remains(world, group, [1]).round_trip(group)
        world.barrier()
    failure(group, tokenyard.AbortedError, "closed", group.recover)


def test_bad_requests_change_nothing(ranks):
    ranks.run(2, "cpu", bad_requests)


# ---- Training ----


def training(world, when, ranks_per_group=4):
    """Rank 1 dies in a step. The rest repeat it, and get the gradients of a layer in which its
    experts give zeros to its own group."""
    first = world.rank // ranks_per_group * ranks_per_group
    place = rendezvous(world, world.rank - first, ranks_per_group)
    place = place._replace(store=dist.PrefixStore(str(first), place.store))
    with test_nn.open_group(dataclasses.replace(world, process_group=place)) as group:
        layer, state = test_nn.seeded_moe(group)
        inputs = [test_nn.noise(5 + rank, 32) for rank in range(world.size)]
        x = test_nn.leaf(inputs[world.rank], world)
        lost = torch.empty(len(x), dtype=torch.int32)
        world.meet("start")

        def step(dies):
            layer.zero_grad()
            x.grad = None
            if dies and when == "forward":
                die()
            y = layer(x, lost=lost)
            if dies:
                layer.experts.down_proj.register_hook(lambda _: die())
            y.square().mean().backward()
            return y

        if first == 0:
            assert blamed(group, step, world.rank == 1) == (1, "exited")
            group.recover()
        y = step(False)
        survivors = [rank for rank in range(world.size) if rank != 1]
        team, replicas = dist.new_group(survivors, use_local_synchronization=True), None
        if ranks_per_group < world.size:
            alike = [rank for rank in survivors if (rank - world.rank) % ranks_per_group == 0]
            replicas = dist.new_group(alike, use_local_synchronization=True)
        else:
            with pytest.raises(ArgumentError, match=r"ranks \[1\] are excluded"):
                nn.average_gradients(layer)
        norm = nn.average_gradients(layer, team, replicas=replicas)

    alive = torch.ones(test_nn.EXPERTS, dtype=torch.bool)
    alive[experts_of(1, ranks_per_group, test_nn.EXPERTS)] = False
    maimed = state | {"experts.down_proj": state["experts.down_proj"] * alive[:, None, None]}
    expected = {
        rank: test_nn.plain_moe(maimed if rank < ranks_per_group else state, inputs[rank])
        for rank in survivors
    }
    (sum(y.square().mean() for y in expected.values()) / len(survivors)).backward()
    pairs = [
        (y, expected[world.rank]),
        (x.grad / len(survivors), inputs[world.rank].grad),
        (norm, torch.cat([value.grad.flatten() for value in state.values()]).norm()),
    ]
    for name, parameter in layer.named_parameters():
        own = list(group.local_experts) if name.startswith("experts") else ...
        pairs.append((test_nn.local(parameter.grad), state[name].grad[own]))
    assert max(test_nn.difference(*pair) for pair in pairs) < 1e-5
    ids = (inputs[world.rank] @ state["router.weight"].T).topk(test_nn.TOP_K).indices
    same(lost != 0, ~alive[ids].all(1) & (first == 0))


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_training_goes_on(ranks, when):
    ranks.run(4, "cpu", training, when, dying=[1])


def test_training_goes_on_beside_another_group(ranks):
    ranks.run(4, "cpu", training, "backward", ranks_per_group=2, dying=[1])
