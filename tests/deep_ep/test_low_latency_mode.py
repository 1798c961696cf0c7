"""V1's low-latency dispatch and combine."""

import itertools
import time

import pytest
import torch

import deep_ep
from contract import CAP, Traffic, capture, close, exponent_bytes, quantise, same


def make(world):
    return deep_ep.Buffer(world.process_group, low_latency_mode=True)


def dispatch(buffer, traffic, cap=CAP, **options):
    options = {"use_fp8": False} | options
    return buffer.low_latency_dispatch(traffic.x, traffic.ids, cap, traffic.experts, **options)


def finish(event, hook):
    if hook is not None:
        assert event.event is None
        hook()
    elif event.event is not None:
        event.current_stream_wait()


def check_packed(traffic, found, everyones):
    assert found.shape[:2] == (traffic.local, traffic.world.size * CAP)
    for rows, (tokens, _) in zip(found.cpu(), traffic.pairs, strict=True):
        same(rows[: len(tokens)], everyones[tokens])


MANNERS = ({}, {"async_finish": 1}, {"return_recv_hook": 1})


def encodings(world, **shape):
    buffer, traffic = make(world), Traffic(world, **shape)
    statistics = torch.zeros(traffic.local, dtype=torch.int32, device=world.device)
    formats = ((0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1))
    for calls, (manner, (fp8, rounds, packs)) in enumerate(itertools.product(MANNERS, formats), 1):
        received, counts, handle, event, hook = buffer.low_latency_dispatch(
            traffic.x, traffic.ids, CAP, traffic.experts, statistics, None, fp8, rounds, packs,
            **manner,
        )  # fmt: skip
        source_tokens, ranges, *sizes = handle  # before the hook
        finish(event, hook)
        if fp8:
            values, scales = quantise(traffic.all_x, rounds)
            scales = exponent_bytes(scales) if packs else scales
            check_packed(traffic, received[0], values)
            check_packed(traffic, received[1], scales)
            rows = world.size * CAP
            assert received[1].stride() == (rows * scales.shape[1], 1, rows)
        else:
            check_packed(traffic, received, traffic.all_x)
        assert counts.dtype == torch.int32 and counts.tolist() == traffic.counts
        assert statistics.tolist() == [calls * count for count in traffic.counts]
        assert sizes == [CAP, traffic.hidden, traffic.experts]
        check_packed(traffic, source_tokens, traffic.index.int())
        for found, (tokens, _) in zip(ranges, traffic.pairs, strict=True):
            each = traffic.source[tokens].bincount(minlength=world.size)
            same(found, ((each.cumsum(0) - each) << 32) + each)


@pytest.mark.parametrize(
    "shape",
    [
        {"hidden": 1024},
        {"hidden": 2880, "experts": 50, "top_k": 13, "size": 3},
        {"hidden": 72, "experts": 2, "top_k": 2},
    ],
    ids=str,
)
def test_dispatch(run, shape):
    run(encodings, **shape)


def combines(world, **shape):
    """Weights are powers of two, so that a fused multiply-add rounds as the reference does."""
    buffer, traffic = make(world), Traffic(world, **shape)
    weights = torch.exp2(traffic.draw(traffic.top_k, torch.float32).round())
    results = torch.stack([traffic.draw(traffic.hidden) for _ in range(traffic.top_k)], 1)
    wanted = traffic.sum_slots(results * weights[:, :, None])
    rows, _, handle, _, _ = dispatch(buffer, traffic)
    rows.fill_(torch.nan)
    for expert, (tokens, slots) in enumerate(traffic.pairs):
        rows[expert, : len(tokens)] = results[tokens, slots]

    ways = ("plain", "out", "zero_copy", "use_logfmt")
    for manner, way in itertools.product(MANNERS, ways):
        x, options = rows, {} if way == "plain" else {way: True}
        if way == "out":
            options["out"] = torch.empty_like(traffic.x)
        if way == "zero_copy":
            buffer.get_next_low_latency_combine_buffer(handle).copy_(rows)
            x = torch.zeros_like(rows)
        y, event, hook = buffer.low_latency_combine(
            x, traffic.ids, traffic.mine(weights), handle, **manner, **options
        )
        finish(event, hook)
        same(y, wanted)
        assert y is options.get("out", y)

    kept = traffic.all_ids % 2 == 0
    for ids in (traffic.ids.clone(), traffic.ids):  # slots dropped since the dispatch
        ids.masked_fill_(ids % 2 == 1, -1)
        y, _, _ = buffer.low_latency_combine(rows, ids, traffic.mine(weights), handle)
        same(y, traffic.sum_slots(results * weights[:, :, None], counted=kept))


@pytest.mark.parametrize("shape", [{}, {"hidden": 72, "experts": 3, "top_k": 2}], ids=str)
def test_combine(run, shape):
    run(combines, **shape)


def two_pending(world):
    buffer, batches = make(world), [Traffic(world, seed=seed) for seed in range(2)]
    for zero_copy in (False, True, True):
        sent = [dispatch(buffer, traffic, return_recv_hook=True) for traffic in batches]
        with pytest.raises(RuntimeError, match="busy"):
            dispatch(buffer, batches[0])
        for *_, hook in reversed(sent):
            hook()
        returning = []
        for traffic, (rows, _, handle, _, _) in zip(batches, sent, strict=True):
            results = traffic.run_packed(rows)
            if zero_copy:
                results = buffer.get_next_low_latency_combine_buffer(handle).copy_(results)
            options = {"zero_copy": zero_copy, "return_recv_hook": True}
            returning.append(
                buffer.low_latency_combine(results, traffic.ids, traffic.weights, handle, **options)
            )
        for traffic, (y, _, hook) in zip(batches, returning, strict=True):
            hook()
            close(y, traffic.layer())


def test_two_hooks_may_be_pending(run):
    run(two_pending)


def wait_statistics(world, experts):
    """A wait is counted once, however many experts the late rank sends rows to."""
    buffer, traffic, delay = make(world), Traffic(world, experts=experts, top_k=2), 0.3
    dispatch(buffer, traffic)
    waits = torch.full((2, world.size), 7, device=world.device)
    start = time.monotonic()
    for hooked in (False, True):
        world.barrier()
        time.sleep(delay * (world.rank == 1))
        options = {"dispatch_wait_recv_cost_stats": waits[0], "return_recv_hook": hooked}
        rows, _, handle, *end = dispatch(buffer, traffic, **options)
        finish(*end)
        waits.tolist()  # a GPU finishes
        time.sleep(delay * (world.rank == 2))
        options = {"combine_wait_recv_cost_stats": waits[1], "return_recv_hook": hooked}
        finish(
            *buffer.low_latency_combine(rows, traffic.ids, traffic.weights, handle, **options)[1:]
        )
        waits.tolist()
    elapsed = time.monotonic() - start
    assert waits.min() >= 7 and waits.max() < elapsed * 1e9
    if world.rank == 0:
        assert (waits > delay * 1e9).nonzero().tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize("local_experts", [1, 32])
def test_wait_statistics(run, local_experts):
    run(wait_statistics, 3 * local_experts, size=3)


def mistakes(world):
    buffer, traffic = make(world), Traffic(world, tokens=[6])
    rows, _, handle, _, hook = dispatch(buffer, traffic, return_recv_hook=True)

    def combine(x=rows, **options):
        return buffer.low_latency_combine(x, traffic.ids, traffic.weights, handle, **options)[0]

    with pytest.raises(AssertionError, match="hook first"):
        combine()
    hook()
    for message, mistake in {
        "ended": hook,
        "enable_shrink": buffer.low_latency_clean_mask_buffer,
        "low_latency_mode": lambda: dispatch(deep_ep.Buffer(world.process_group), traffic),
        "excludes": lambda: dispatch(buffer, traffic, async_finish=True, return_recv_hook=True),
        "needs round_scale": lambda: dispatch(buffer, traffic, use_fp8=True, use_ue8m0=True),
        "int32": lambda: dispatch(buffer, traffic, cumulative_local_expert_recv_stats=traffic.x),
        "arrived as": lambda: combine(rows[:, :5]),
        "get_next_low_latency_combine_buffer": lambda: combine(zero_copy=True),
        r"recv_cost_stats must be torch.int64 \[": lambda: combine(
            combine_wait_recv_cost_stats=traffic.ids
        ),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            mistake()
    close(combine(traffic.run_packed(rows)), traffic.layer())


def test_mistakes_raise_and_the_next_call_works(run):
    run(mistakes)


def one_rank_over_the_cap(world):
    buffer, traffic = make(world), Traffic(world)
    message = f"{CAP + 1} tokens, but .* is {CAP}" if world.rank == 1 else "rank 1"
    with pytest.raises(RuntimeError, match=message):
        dispatch(buffer, Traffic(world, tokens=[3, CAP + 1] + [3] * 6))
        buffer.runtime[1].made[0].synchronize()  # a GPU finds it later
    check_packed(traffic, dispatch(buffer, traffic)[0], traffic.all_x)


def test_one_ranks_mistake_keeps_the_others_in_step(run):
    run(one_rank_over_the_cap)


def captured_first(world, shrinks):
    """As SGLang does with --cuda-graph-persistence."""
    buffer = deep_ep.Buffer(world.process_group, low_latency_mode=True, enable_shrink=shrinks)
    traffic, spent = Traffic(world), [make(world)]
    dispatch(spent[0], traffic)

    def step():
        spent.clear()  # freeing its windows now would end the capture
        rows, _, handle, _, _ = dispatch(buffer, traffic)
        results = buffer.get_next_low_latency_combine_buffer(handle).copy_(traffic.run_packed(rows))
        routing = traffic.ids, traffic.weights
        return buffer.low_latency_combine(results, *routing, handle, zero_copy=True)[0]

    replay = capture(world, step, warm=False)
    for seed in (1, 2):
        traffic.refill(other := Traffic(world, seed=seed))
        close(replay(), other.layer())


@pytest.mark.parametrize("shrinks, island", [(False, None), (True, None), (False, 2)])
def test_a_capture_needs_no_eager_call_first(run_on_gpu, shrinks, island):
    run_on_gpu(captured_first, shrinks, size=4, island=island)
