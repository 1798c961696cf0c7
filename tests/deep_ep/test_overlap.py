"""What a call waits for, what waits for it, and what it lets the allocator reuse."""

import functools
import time

import pytest
import torch

import deep_ep
from contract import CAP, Traffic, close, normal_dispatch, same

DELAY = 400_000_000  # cycles: about 0.2 s
FEW_SMS = deep_ep.Config(4)


def warmed_up(world):
    """No later call then loads a kernel, which would wait for the whole device."""
    buffer, traffic = deep_ep.Buffer(world.process_group), Traffic(world)
    handle = normal_dispatch(buffer, traffic)[4]

    def repeat(x=traffic.x, **options):
        rows, *_, event = buffer.dispatch(x, handle=handle, config=FEW_SMS, **options)
        return rows, event

    repeat(async_finish=True)[1].current_stream_wait()
    torch.cuda._sleep(1)
    torch.empty_like(traffic.x).fill_(0)
    torch.cuda.synchronize()
    world.barrier()
    return buffer, traffic, repeat


def late_input(world):
    buffer, traffic, repeat = warmed_up(world)
    for previous, asynchronous in ((False, True), (True, True), (True, False)):
        x = torch.zeros_like(traffic.x)
        torch.cuda._sleep(DELAY // 10)
        x.copy_(traffic.x)
        event = buffer.capture() if previous else deep_ep.EventOverlap()
        rows, event = repeat(x, previous_event=event, async_finish=asynchronous)
        with event(release_handle=True):
            assert (event.event is not None) == asynchronous
        assert event.event is None
        same(rows, traffic.arrived(traffic.all_x))


def test_a_call_starts_after_its_input(run_on_gpu):
    run_on_gpu(late_input)


def overtaking(world):
    buffer, traffic, repeat = warmed_up(world)
    stream = buffer.get_comm_stream()
    assert stream.priority < 0
    previous = buffer.capture()
    torch.cuda._sleep(5 * DELAY)
    rows, event = repeat(previous_event=previous, async_finish=True, allocate_on_comm_stream=True)
    stream.synchronize()
    assert not torch.cuda.current_stream().query()
    event.current_stream_wait()
    same(rows, traffic.arrived(traffic.all_x))


def test_a_call_overtakes_work_queued_after_its_previous_event(run_on_gpu):
    run_on_gpu(overtaking)


def slow_peer(world):
    buffer, traffic, repeat = warmed_up(world)
    stream, x = buffer.get_comm_stream(), traffic.x.clone()
    if world.rank == 1:
        time.sleep(1)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY)
    rows, event = repeat(x, async_finish=True)
    del x
    squatters = [torch.empty_like(traffic.x).fill_(0) for _ in range(8)]
    torch.cuda.current_stream().synchronize()
    assert world.rank == 1 or not stream.query()
    event.current_stream_wait()
    same(rows, traffic.arrived(traffic.all_x))
    assert not torch.stack(squatters).any()


def test_an_asynchronous_call_holds_its_input_but_not_the_stream(run_on_gpu):
    run_on_gpu(slow_peer)


def slow_combine(world, keeps_event):
    """Its input comes late, and all of its tensors are dropped while a peer holds it up."""
    buffer, traffic, repeat = warmed_up(world)
    handle, rows = normal_dispatch(buffer, traffic)[4], repeat()[0]
    combine = functools.partial(buffer.combine, handle=handle, config=FEW_SMS, async_finish=True)
    combine(rows.T.contiguous().T.copy_(rows), bias=traffic.x)[2].current_stream_wait()
    wanted = buffer.combine(rows, handle, bias=traffic.x, config=FEW_SMS)[0].cpu()
    late, bias = torch.zeros_like(rows), traffic.x.T.contiguous().T
    world.barrier()
    if world.rank == 2:
        time.sleep(0.5)
    torch.cuda._sleep(DELAY // 10)
    y, _, event = combine(late.copy_(rows), bias=bias)
    del late, bias
    event = event if keeps_event else combine(rows)[2]
    squatters = [torch.empty_like(like).fill_(0) for like in 4 * [rows, traffic.x]]
    event.current_stream_wait()
    same(y, wanted)
    assert not any(squatter.any() for squatter in squatters)


@pytest.mark.parametrize("keeps_event", [True, False])
def test_an_asynchronous_combine_holds_its_tensors(run_on_gpu, keeps_event):
    run_on_gpu(slow_combine, keeps_event, size=4)


def late_bias(world):
    buffer = deep_ep.ElasticBuffer(world.process_group, None, 0, CAP, 256, num_gpu_timeout_secs=20)
    traffic = Traffic(world)
    rows, _, _, handle, _ = buffer.dispatch(traffic.x, traffic.ids, num_experts=32)
    rows, bias = torch.zeros_like(rows), torch.full_like(traffic.x, torch.nan)
    early = buffer.capture()
    torch.cuda._sleep(DELAY)
    bias.copy_(traffic.x)
    y, _, event = buffer.combine(
        rows, handle, bias=bias, previous_event=early, async_with_compute_stream=True,
        previous_event_before_epilogue=buffer.capture(), allocate_on_comm_stream=True,
    )  # fmt: skip
    event.current_stream_wait()
    same(y, traffic.x)


def test_an_epilogue_waits_for_its_own_event(run_on_gpu):
    run_on_gpu(late_bias)


def deep_graph(world):
    def layer():
        rows, _, handle, event, _ = buffer.low_latency_dispatch(
            traffic.x, traffic.ids, 256, 32, use_fp8=False, async_finish=True
        )
        event.current_stream_wait()
        y, event, _ = buffer.low_latency_combine(
            traffic.run_packed(rows), traffic.ids, traffic.weights, handle, async_finish=True
        )
        event.current_stream_wait()
        return y

    def capture(layers):
        graph, before = torch.cuda.CUDAGraph(), reserved()
        with torch.cuda.graph(graph):
            outputs = [layer() for _ in range(layers)]
        return graph, outputs, reserved() - before

    def reserved():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    buffer = deep_ep.Buffer(world.process_group, low_latency_mode=True)
    traffic = Traffic(world, hidden=2048)
    layer()
    shallow, (graph, outputs, memory) = capture(2), capture(12)
    assert memory < 2 * shallow[2]
    world.barrier()
    graph.replay()
    for y in outputs:
        close(y, traffic.layer())


def test_layers_of_a_graph_share_their_padded_rows(run_on_gpu):
    run_on_gpu(deep_graph)


def capturing(world):
    def layer(**options):
        rows, ids, weights, _, handle, event = normal_dispatch(
            buffer, traffic, async_finish=True, **options
        )
        event.current_stream_wait()
        return buffer.combine(traffic.run_compact(rows, ids, weights), handle)[0]

    buffer, traffic = deep_ep.Buffer(world.process_group), Traffic(world)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="pass num_worst_tokens"):
            layer()
        y = layer(num_worst_tokens=200)
    world.barrier()
    for seed in (1, 2):
        traffic.refill(other := Traffic(world, seed=seed))
        graph.replay()
        close(y, other.layer())


def test_normal_mode_can_be_captured_with_num_worst_tokens(run_on_gpu):
    run_on_gpu(capturing)
