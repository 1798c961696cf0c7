"""`enable_shrink` and the mask calls. Only CPU ranks are killed."""

import contextlib
import os
import resource
import select
import signal
import socket
import stat
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import deep_ep
import tokenyard
from contract import CAP, Traffic, capture, close, impatiently, layout_of, normal_dispatch, same
from ranks import die
from test_low_latency_mode import check_packed, dispatch, finish

IMPATIENT = 4.0
"""A timeout that has to run out, and that no healthy rank comes near."""


def make(world, timeout=None):
    deep_ep.Buffer._TIMEOUT = timeout or deep_ep.Buffer._TIMEOUT
    options = {"low_latency_mode": True, "explicitly_destroy": True, "enable_shrink": True}
    return deep_ep.Buffer(world.process_group, **options)


def masked(world, buffer):
    status = torch.full((world.size,), 7, dtype=torch.int32, device=world.device)
    buffer.low_latency_query_mask_buffer(status)
    assert set(status.tolist()) <= {0, 1}
    return set(status.nonzero().flatten().tolist())


def among(ranks, gone):
    return torch.isin(ranks, torch.tensor(sorted(gone), dtype=torch.int64))


def check_arrivals(traffic, rows, counts, gone):
    wanted = [tokens[~among(traffic.source[tokens], gone)] for tokens, _ in traffic.pairs]
    assert counts.tolist() == [len(tokens) for tokens in wanted]
    for found, tokens in zip(rows.cpu(), wanted, strict=True):
        same(found[: len(tokens)], traffic.all_x[tokens])


def check_sums(traffic, y, gone):
    weights = traffic.all_weights.masked_fill(among(traffic.holders, gone), 0)
    close(y, traffic.layer(weights=weights))


def send_back(buffer, traffic, rows, handle, zero_copy=False, **options):
    results = traffic.run_packed(rows)
    if zero_copy:
        buffer.get_next_low_latency_combine_buffer(handle).copy_(results)
    answer = buffer.low_latency_combine(
        results, traffic.ids, traffic.weights, handle, zero_copy=zero_copy, **options
    )
    results.fill_(torch.nan)  # it has been sent, so it is the caller's again
    return answer


def layer(buffer, traffic, gone=(), zero_copy=False):
    rows, counts, handle, _, _ = dispatch(buffer, traffic)
    check_arrivals(traffic, rows, counts, gone)
    check_sums(traffic, send_back(buffer, traffic, rows, handle, zero_copy)[0], gone)


def three_go_silent(world):
    """Ranks 1, 3 and 5 miss the first dispatch, combine and cleaning. Later they all come back."""
    buffer, traffic = make(world, IMPATIENT), Traffic(world)
    statistics = torch.zeros(traffic.local, dtype=torch.int32, device=world.device)

    def until_silent():
        if world.rank == 1:
            return
        options = {"cumulative_local_expert_recv_stats": statistics, "async_finish": True}
        rows, counts, handle, *end = dispatch(buffer, traffic, **options)
        finish(*end)
        assert masked(world, buffer) == {1}
        check_arrivals(traffic, rows, counts, {1})
        same(statistics, counts)
        if world.rank == 3:
            return
        for zero_copy in (False, True):
            y, *end = send_back(buffer, traffic, rows, handle, zero_copy, return_recv_hook=True)
            finish(*end)
            assert masked(world, buffer) == {1, 3}
            check_sums(traffic, y, {1, 3})
        if world.rank == 5:
            return
        buffer.clean_low_latency_buffer(CAP, traffic.hidden, traffic.experts)
        assert masked(world, buffer) == {1, 3, 5}
        layer(buffer, traffic, {1, 3, 5}, zero_copy=True)

    world.barrier()
    until_silent()
    world.barrier()
    if world.rank == 5:
        with pytest.raises(tokenyard.PeerError) as caught:
            dispatch(buffer, traffic)
        assert caught.value.rank == 5 and {5} <= masked(world, buffer) <= {1, 3, 5}
    buffer.low_latency_clean_mask_buffer()
    assert masked(world, buffer) == set()
    layer(buffer, traffic, zero_copy=True)
    buffer.destroy()


@pytest.mark.slow
def test_ranks_that_go_silent_are_masked(run):
    run(three_go_silent, size=6)


def killed_at_any_time(world, delay, zero_copy):
    """With two batches in flight. Whenever rank 2 dies, every call returns a right result."""
    buffer, batches = make(world), [Traffic(world, seed=seed) for seed in range(2)]

    def step():
        sent = [dispatch(buffer, traffic, return_recv_hook=True) for traffic in batches]
        returning = []
        for traffic, (rows, counts, handle, _, hook) in zip(batches, sent, strict=True):
            hook()
            either(check_arrivals, traffic, rows, counts)
            returning.append(
                send_back(buffer, traffic, rows, handle, zero_copy, return_recv_hook=1)
            )
        for traffic, (y, _, hook) in zip(batches, returning, strict=True):
            hook()
            either(check_sums, traffic, y)

    def either(check, *results):
        """A call may have finished just before the death that its commit has found."""
        try:
            check(*results, ())
        except AssertionError:
            assert masked(world, buffer) == {2}
            check(*results, {2})

    step()
    world.meet("start")
    if world.rank == 2:
        threading.Timer(delay, die).start()
    steps, store = 0, world.process_group.get_group_store()
    while not store.check(["last"]) or steps < int(store.get("last")):
        step()
        steps += 1
        if masked(world, buffer):
            store.compare_set("last", "", str(steps + 2))
    layer(buffer, batches[0], {2})
    buffer.destroy()


@pytest.mark.parametrize("zero_copy", [False, True])
@pytest.mark.parametrize("delay", [0.02, 0.07])
def test_a_rank_killed_at_any_time(ranks, delay, zero_copy):
    ranks.run(4, "cpu", impatiently, killed_at_any_time, delay, zero_copy, dying=[2])


def killed_before_a_hook(world):
    """The hook has to send again what the caller has overwritten since."""
    buffer, traffic = make(world), Traffic(world)
    rows, _, handle, _, _ = dispatch(buffer, traffic)
    world.meet("start")
    if world.rank == 0:
        die()
    y, _, combined = send_back(buffer, traffic, rows, handle, return_recv_hook=True)
    rows, counts, _, _, dispatched = dispatch(buffer, traffic, return_recv_hook=True)
    traffic.x.zero_()
    combined()
    dispatched()
    check_sums(traffic, y, {0})
    check_arrivals(traffic, rows, counts, {0})
    assert masked(world, buffer) == {0}


@pytest.mark.parametrize("island", [None, 2])
def test_a_rank_killed_before_a_hook(ranks, island):
    ranks.run(4, "cpu", impatiently, killed_before_a_hook, dying=[0], island=island)


def served_by_rank_0(world):
    store = world.process_group.get_group_store()
    if world.rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        served = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())
        store.set("port", str(port))
        return served
    return dist.TCPStore("127.0.0.1", int(store.get("port")))


def store_in_rank_0(world):
    """Waiting for a rank would outlast the test."""
    deep_ep.Buffer._TIMEOUT = 1000.0
    group = dist.ProcessGroup(served_by_rank_0(world), world.rank, world.size)
    return deep_ep.Buffer(group, 0, 0, True, enable_shrink=True)


def cleaning_up(world, when):
    store = world.process_group.get_group_store()
    buffer, traffic = store_in_rank_0(world), Traffic(world)
    layer(buffer, traffic)
    gone = {0, 3} if when == "beside a masked rank" else {0}
    if when != "unnoticed":
        buffer.low_latency_update_mask_buffer(max(gone), True)
    world.meet("start")
    if world.rank == 0:
        store.set("pid", str(os.getpid()))
        die()
    with contextlib.suppress(ProcessLookupError):
        select.select([os.pidfd_open(int(store.get("pid")))], [], [])

    if world.rank in gone:
        with pytest.raises(tokenyard.PeerError, match="no other rank has unmasked"):
            buffer.low_latency_clean_mask_buffer()
    else:
        buffer.low_latency_clean_mask_buffer()
        assert masked(world, buffer) == gone
        layer(buffer, traffic, gone)


@pytest.mark.parametrize("when", ["unnoticed", "after its mask", "beside a masked rank"])
def test_cleaning_does_not_wait_for_the_dead(ranks, when):
    ranks.run(5, "cpu", impatiently, cleaning_up, when, dying=[0], deadline=90)


@contextlib.contextmanager
def frozen(world, ranks, then=signal.SIGKILL):
    """A stopped process closes nothing, like a host without power. The rest run the block."""
    store = world.process_group.get_group_store()
    rest = [rank for rank in range(world.size) if rank not in ranks]
    store.set(f"pid/{world.rank}", str(os.getpid()))
    world.meet("start")
    pids = [int(store.get(f"pid/{rank}")) for rank in ranks]
    if world.rank in ranks:
        os.kill(os.getpid(), signal.SIGSTOP)
        yield
        return
    while any(Path(f"/proc/{p}/stat").read_text().rpartition(")")[2][1] != "T" for p in pids):
        time.sleep(0.01)
    world.meet("stopped", rest)
    try:
        yield
        world.meet("done", rest)
    finally:
        for pid in pids if world.rank == rest[0] else ():
            os.kill(pid, then)


def host_goes_silent(world, masked_first):
    buffer, traffic = store_in_rank_0(world), Traffic(world)
    layer(buffer, traffic)
    if masked_first:
        buffer.low_latency_update_mask_buffer(0, True)
    with frozen(world, [0]):
        for _ in range(2):
            buffer.low_latency_clean_mask_buffer()
            buffer.low_latency_update_mask_buffer(0, True)
            assert masked(world, buffer) == {0}
            layer(buffer, traffic, {0})


@pytest.mark.parametrize("island", [pytest.param(None, marks=pytest.mark.slow), 1])
@pytest.mark.parametrize("masked_first", [False, True])
def test_cleaning_does_not_wait_for_the_silent(ranks, island, masked_first):
    manner = {"dying": [0], "island": island, "deadline": 90}
    ranks.run(3, "cpu", impatiently, host_goes_silent, masked_first, **manner)


def store_goes_silent(world):
    """Rank 3 is alive, but could come back only through the store."""
    buffer, traffic = store_in_rank_0(world), Traffic(world)
    layer(buffer, traffic)
    buffer.low_latency_update_mask_buffer(3, True)
    with frozen(world, [0]):
        if world.rank != 3:
            buffer.low_latency_clean_mask_buffer()
            assert masked(world, buffer) == {0, 3}
            layer(buffer, traffic, {0, 3})


def test_cleaning_does_not_wait_for_a_silent_store(ranks):
    ranks.run(4, "cpu", impatiently, store_goes_silent, dying=[0], deadline=90)


def store_goes_silent_in_the_wait(world):
    buffer, traffic = store_in_rank_0(world), Traffic(world)
    layer(buffer, traffic)
    buffer.low_latency_update_mask_buffer(0, True)
    cleaning = threading.Thread(target=buffer.low_latency_clean_mask_buffer, daemon=True)
    if world.rank == 0:
        time.sleep(1.5)
    else:
        cleaning.start()
    with frozen(world, [0]):
        cleaning.join()
        assert masked(world, buffer) == {0}
        layer(buffer, traffic, {0})


@pytest.mark.slow
def test_cleaning_stops_waiting_when_the_store_falls_silent(ranks):
    ranks.run(3, "cpu", impatiently, store_goes_silent_in_the_wait, dying=[0], deadline=90)


def cut_own_link():
    """Puts a dead end in the place of each TCP socket. Those stay open, so peers see no reset."""
    ends = socket.socketpair()
    ends[0].setblocking(False)
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                ends += (socket.socket(fileno=os.dup(fd)),)
                if ends[-1].family != socket.AF_UNIX:
                    os.dup2(ends[0].fileno(), fd)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))  # or it would connect again
    return ends


def link_dies(world):
    """Rank 2 goes on passing its neighbour's heartbeats to the other host."""
    buffer, traffic = make(world, IMPATIENT), Traffic(world)
    layer(buffer, traffic)
    store = world.process_group.get_group_store()
    store.set(f"pid/{world.rank}", str(os.getpid()))
    world.meet("start")
    if world.rank == 3:
        _ends = cut_own_link()
        with contextlib.suppress(tokenyard.Error):
            layer(buffer, traffic)
        signal.pause()
    try:
        layer(buffer, traffic, {3})
        buffer.low_latency_clean_mask_buffer()
        assert masked(world, buffer) == {3}
        layer(buffer, traffic, {3})
        world.meet("cleaned", range(3))
    finally:
        if world.rank == 0:
            os.kill(int(store.get("pid/3")), signal.SIGKILL)


@pytest.mark.slow
def test_cleaning_does_not_wait_for_a_rank_that_only_its_neighbour_hears(ranks):
    ranks.run(4, "cpu", impatiently, link_dies, dying=[3], island=2, deadline=90)


def mask_0_through_admissions(world):
    """Every other rank is masked and unmasked meanwhile."""
    buffer, traffic = make(world, 1000.0), Traffic(world)
    layer(buffer, traffic)
    buffer.low_latency_update_mask_buffer(0, True)
    for rank in reversed(range(1, world.size)):
        buffer.low_latency_update_mask_buffer(rank, True)
        buffer.low_latency_update_mask_buffer(rank, False)
    return buffer, traffic


def lost_after_admissions(world):
    buffer, traffic = mask_0_through_admissions(world)
    with frozen(world, [0]):
        buffer.low_latency_update_mask_buffer(1, True)
        buffer.low_latency_clean_mask_buffer()
        assert masked(world, buffer) == {0}
        buffer.sleep()
        buffer.wake()
        layer(buffer, traffic, {0})


@pytest.mark.parametrize("island", [pytest.param(None, marks=pytest.mark.slow), 1])
def test_cleaning_does_not_wait_for_a_rank_lost_after_admissions(ranks, island):
    ranks.run(4, "cpu", impatiently, lost_after_admissions, dying=[0], island=island, deadline=90)


def late_after_admissions(world):
    buffer, traffic = mask_0_through_admissions(world)
    time.sleep(2 * (world.rank == 0))
    buffer.low_latency_clean_mask_buffer()
    assert masked(world, buffer) == set()
    layer(buffer, traffic)
    assert len(buffer._shrink.control.made) == 1


@pytest.mark.slow
@pytest.mark.parametrize("island", [None, 1])
def test_cleaning_waits_for_a_rank_that_is_late_after_admissions(ranks, island):
    ranks.run(4, "cpu", impatiently, late_after_admissions, island=island, deadline=90)


def leaves_during_cleaning(world):
    buffer, traffic = make(world, 1000.0), Traffic(world)
    layer(buffer, traffic)
    buffer.low_latency_update_mask_buffer(0, True)
    if world.rank == 0:
        time.sleep(1.5)
        return buffer.destroy()
    buffer.low_latency_clean_mask_buffer()
    assert masked(world, buffer) == {0}
    layer(buffer, traffic, {0})


@pytest.mark.slow
def test_cleaning_stops_waiting_for_a_rank_that_leaves(ranks):
    ranks.run(3, "cpu", impatiently, leaves_during_cleaning, island=1, deadline=90)


def lost_after_asking(world):
    buffer, traffic = store_in_rank_0(world), Traffic(world)
    layer(buffer, traffic)
    buffer.low_latency_update_mask_buffer(2, True)
    if world.rank == 2:
        threading.Thread(target=buffer.low_latency_clean_mask_buffer, daemon=True).start()
        while not buffer._shrink._admissions.may_decide({2}):
            pass
    with frozen(world, [2]):
        buffer.low_latency_clean_mask_buffer()
        assert masked(world, buffer) == {2}
        layer(buffer, traffic, {2})


def test_cleaning_does_not_wait_for_a_rank_lost_after_asking(ranks):
    ranks.run(3, "cpu", impatiently, lost_after_asking, dying=[2], deadline=90)


def thaws(world, masked_first):
    """Normal mode fails as a graph does, and leaves the masking to the cleaning."""
    buffer, traffic = make(world, IMPATIENT), Traffic(world)
    layer(buffer, traffic)
    normal_dispatch(buffer, traffic)
    with frozen(world, [1], then=signal.SIGCONT):
        if world.rank != 1 and masked_first:
            buffer.low_latency_clean_mask_buffer()
        elif world.rank != 1:
            with pytest.raises(tokenyard.PeerError):
                normal_dispatch(buffer, traffic)
        assert world.rank == 1 or masked(world, buffer) == {1}
    world.meet("thawed")
    time.sleep(1.5 * (world.rank == 1))
    buffer.low_latency_clean_mask_buffer()
    assert masked(world, buffer) == set()
    layer(buffer, traffic)


@pytest.mark.parametrize("island", [pytest.param(None, marks=pytest.mark.slow), 1])
@pytest.mark.parametrize("masked_first", [pytest.param(False, marks=pytest.mark.slow), True])
def test_cleaning_waits_for_a_rank_that_has_thawed(ranks, masked_first, island):
    ranks.run(3, "cpu", impatiently, thaws, masked_first, island=island, deadline=90)


def late_for_cleaning(world, masked_first):
    buffer, traffic = make(world), Traffic(world)
    layer(buffer, traffic)
    if masked_first:
        buffer.low_latency_update_mask_buffer(1, True)
        time.sleep(1)  # for gossip to slow down
    time.sleep(1.5 * (world.rank == 1))
    buffer.low_latency_clean_mask_buffer()
    assert masked(world, buffer) == set()


@pytest.mark.slow
@pytest.mark.parametrize(("masked_first", "island"), [(False, 1), (True, 1), (True, None)])
def test_cleaning_waits_for_the_living(ranks, masked_first, island):
    ranks.run(3, "cpu", impatiently, late_for_cleaning, masked_first, island=island)


def dead_beside_late(world):
    buffer, traffic = make(world, 1000.0), Traffic(world)
    layer(buffer, traffic)
    buffer.low_latency_update_mask_buffer(3, True)
    world.meet("start")
    if world.rank == 1:
        return buffer.destroy()
    buffer.low_latency_clean_mask_buffer()
    assert masked(world, buffer) == {1}
    layer(buffer, traffic, {1})


def test_cleaning_takes_back_the_living_alone(ranks):
    ranks.run(4, "cpu", impatiently, dead_beside_late, deadline=90)


def capture_layer(world, buffer, traffic):
    def step():
        rows, _, handle, _, _ = dispatch(buffer, traffic)
        return send_back(buffer, traffic, rows, handle)[0]

    return capture(world, step)


def by_hand(world):
    """One step, which is a graph on a GPU, serves before, during and after a mask."""
    buffer, traffic = make(world), Traffic(world)
    replay = capture_layer(world, buffer, traffic)
    buffer.low_latency_update_mask_buffer(1, False)
    check_sums(traffic, replay(), ())
    for rank in (1, 3):
        buffer.low_latency_update_mask_buffer(rank, True)
    if world.rank not in (1, 3):
        assert masked(world, buffer) == {1, 3}
        check_sums(traffic, replay(), {1, 3})
        layer(buffer, Traffic(world, hidden=512), {1, 3}, zero_copy=True)  # in larger windows
    buffer.low_latency_update_mask_buffer(3, False)
    if world.rank != 1:
        assert masked(world, buffer) == {1}
        check_sums(traffic, replay(), {1})
    buffer.low_latency_clean_mask_buffer()
    assert masked(world, buffer) == set()
    check_sums(traffic, replay(), ())
    layer(buffer, Traffic(world, hidden=512), zero_copy=True)
    buffer.destroy()


@pytest.mark.parametrize("island", [None, 2])
def test_masking_by_hand(run, island):
    run(by_hand, island=island, size=4)


def leaves_a_graph(world):
    """A graph cannot mask a rank. On a GPU the query shows it, and the next replay masks it."""
    buffer, traffic = make(world), Traffic(world)
    replay = capture_layer(world, buffer, traffic)
    if world.rank == 1:
        return buffer.destroy()
    replay()
    assert masked(world, buffer) == {1}
    check_sums(traffic, replay(), {1})


def test_a_graph_goes_on_after_a_query(run):
    run(leaves_a_graph)


def query_behind_work(world):
    """It returns while the stream still waits, even for a rank that has not made the call."""
    buffer, traffic = make(world), Traffic(world)
    replay = capture_layer(world, buffer, traffic)
    status = torch.ones(world.size, dtype=torch.int32, device=world.device)
    buffer.low_latency_query_mask_buffer(status)
    if world.rank == 0:
        world.meet("queried")
    y = replay()
    buffer.low_latency_query_mask_buffer(status)
    if world.rank != 0:
        assert not torch.cuda.current_stream().query()
        world.meet("queried")
    assert not status.any()
    check_sums(traffic, y, ())


def test_a_query_does_not_wait(run_on_gpu):
    run_on_gpu(query_behind_work, size=4)


def some_replay(world):
    buffer, traffic = make(world), Traffic(world)
    replay = capture_layer(world, buffer, traffic)
    for step in range(4):
        if (world.rank + step) % 2:
            check_sums(traffic, replay(), ())
        else:
            layer(buffer, traffic)


@pytest.mark.parametrize("island", [None, 2])
def test_graphs_meet_eager_calls(run_on_gpu, island):
    run_on_gpu(some_replay, size=4, island=island)


def normal_mode(world):
    """It masks nobody by itself, but goes by the masks."""
    buffer, traffic = make(world), Traffic(world)
    normal_dispatch(buffer, traffic)
    world.barrier()
    if world.rank == 0:
        return buffer.destroy()
    with pytest.raises(tokenyard.PeerError) as caught:
        normal_dispatch(buffer, traffic)
    assert (caught.value.rank, caught.value.cause) == (0, "exited")
    assert masked(world, buffer) == {0}
    rows, ids, weights, counts, handle, _ = normal_dispatch(buffer, traffic)
    assert counts == [int((traffic.source[tokens] != 0).sum()) for tokens, _ in traffic.pairs]
    check_sums(traffic, buffer.combine(traffic.run_compact(rows, ids, weights), handle)[0], {0})
    assert buffer.dispatch(traffic.x, **layout_of(buffer, traffic)[0])[3] == counts


def test_normal_mode_goes_by_the_masks(run):
    run(normal_mode)


def mistakes(world):
    buffer, traffic = make(world), Traffic(world)
    message = f"{CAP + 1} tokens" if world.rank == 1 else "rank 1"
    with pytest.raises(RuntimeError, match=message):
        dispatch(buffer, Traffic(world, tokens=[3, CAP + 1] + [3] * 6))
    rows, *_, hook = dispatch(buffer, traffic, return_recv_hook=True)
    hook()
    check_packed(traffic, rows, traffic.all_x)
    for message, mistake in {
        "ended": hook,
        "rank_to_mask is -1": lambda: buffer.low_latency_update_mask_buffer(-1, True),
        "mask_status must be int32": lambda: buffer.low_latency_query_mask_buffer(traffic.x),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            mistake()
    assert masked(world, buffer) == set()
    layer(buffer, traffic)
    buffer.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.low_latency_clean_mask_buffer()


def test_mistakes_mask_nobody(run):
    run(mistakes)
