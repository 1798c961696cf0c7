"""`sleep` and `wake`."""

import pytest

import deep_ep
from contract import CAP, Traffic, capture, close, impatiently, normal_dispatch, same
from ranks import die
from test_low_latency_mode import dispatch
from test_shrink import capture_layer, check_sums, layer, make, masked


def between_steps(world):
    """A graph and a handle from before serve afterwards."""
    buffer = deep_ep.Buffer(world.process_group, low_latency_mode=True, explicitly_destroy=True)
    traffic = Traffic(world)
    buffer.sleep()
    buffer.wake()
    replay = capture_layer(world, buffer, traffic)
    rows, ids, weights, _, handle, _ = normal_dispatch(buffer, traffic, async_finish=True)
    buffer.sleep()
    for call in (dispatch, normal_dispatch):
        for tokens in (traffic, Traffic(world, hidden=512)):
            with pytest.raises(RuntimeError, match="asleep"):
                call(buffer, tokens)
    buffer.wake()
    check_sums(traffic, replay(), ())
    close(buffer.combine(traffic.run_compact(rows, ids, weights), handle)[0], traffic.layer())
    buffer.sleep()
    buffer.destroy()


@pytest.mark.parametrize("island", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_between_steps(run, island):
    run(between_steps, island=island, size=4)


def other_buffers(world):
    traffic, group = Traffic(world), world.process_group
    elastic = deep_ep.ElasticBuffer(group, None, 0, CAP, 256, num_gpu_timeout_secs=20)
    hybrid = deep_ep.HybridEPBuffer(group, 256, CAP, traffic.local)
    rows, _, _, handle, _ = elastic.dispatch(traffic.x, traffic.ids, num_experts=32)
    permuted, *_, other = hybrid.dispatch_with_permute(hidden=traffic.x, topk_idx=traffic.ids)
    repeat = capture(world, lambda: hybrid.dispatch_with_permute(hidden=traffic.x, handle=other)[0])
    for buffer in (elastic, hybrid):
        buffer.sleep()
        buffer.wake()
    same(elastic.dispatch(traffic.x, handle=handle)[0], rows)
    same(repeat(), permuted)


def test_the_other_buffers(run):
    run(other_buffers, size=4)


def unused_modes(world):
    traffic, group = Traffic(world), world.process_group
    v1 = deep_ep.Buffer(group, low_latency_mode=True)
    elastic = deep_ep.ElasticBuffer(group, None, 0, CAP, 256, num_gpu_timeout_secs=20)
    hybrid = deep_ep.HybridEPBuffer(group, 256, CAP, traffic.local)
    for buffer, call in [
        (v1, lambda: dispatch(v1, traffic)),
        (v1, lambda: normal_dispatch(v1, traffic)),
        (elastic, lambda: elastic.dispatch(traffic.x, traffic.ids, num_experts=32)),
        (elastic, lambda: elastic.pp_set_config(64, 1)),
        (hybrid, lambda: hybrid.dispatch_with_permute(hidden=traffic.x, topk_idx=traffic.ids)),
    ]:
        buffer.sleep()
        with pytest.raises(RuntimeError, match="asleep"):
            call()
        buffer.wake()
        call()


def test_a_mode_that_has_no_windows_yet_sleeps_too(run):
    run(unused_modes, size=4)


def never_wakes(world):
    buffer, traffic = make(world), Traffic(world)
    layer(buffer, traffic)
    buffer.sleep()
    world.meet("asleep")
    if world.rank == 1:
        die()
    buffer.wake()
    assert masked(world, buffer) == {1}
    layer(buffer, traffic, {1})


def test_a_rank_that_dies_in_its_sleep_is_masked(ranks):
    ranks.run(4, "cpu", impatiently, never_wakes, dying=[1])
