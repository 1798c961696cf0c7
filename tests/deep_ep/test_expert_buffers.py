"""V2's `ElasticBuffer` and V2.5's `EPBuffer`."""

import itertools
import time

import pytest
import torch

import deep_ep
from contract import CAP, FP8, Traffic, same, up

both = pytest.mark.parametrize("kind", ["ElasticBuffer", "EPBuffer"])


def make(world, kind, **options):
    options = {"num_max_tokens_per_rank": CAP, "hidden": 256, "num_gpu_timeout_secs": 20} | options
    return getattr(deep_ep, kind)(world.process_group, **options)


def call(buffer, name, manner, *arguments, **options):
    """Returns the results, without the event."""
    method = getattr(buffer, name)
    if manner == "plain":
        *results, event = method(*arguments, **options)
        assert event.event is None
        return results
    options |= {"async_with_compute_stream": 1, "allocate_on_comm_stream": 1}
    if manner == "late" and isinstance(buffer, deep_ep.EPBuffer):
        event = method(*arguments, defer_epilogue=1, **options)
        results = event.wait()
        assert event.wait() is None
        return results
    which = "previous_event_before_epilogue" if manner == "late" else "previous_event"
    *results, event = method(*arguments, **options, **{which: buffer.capture()})
    event.current_stream_wait()
    return results


MANNERS = ("plain", "asynchronous", "late")


def check_handle(traffic, handle, expand, alignment, sync, cap, scaleup):
    ranks, top_k, arrived = traffic.world.size, traffic.top_k, int(traffic.arriving.sum())
    starts, counts = traffic.starts(alignment), traffic.counts
    settings = (handle.do_expand, handle.num_experts, handle.expert_alignment)
    assert settings == (expand, traffic.experts, alignment)
    assert handle.num_max_tokens_per_rank == cap and handle.num_sms % 2 == 0
    assert handle.token_metadata_at_forward is None and handle.channel_linked_list is None
    same(handle.topk_idx, traffic.ids)
    if sync:
        assert handle.num_recv_tokens_per_expert_list == [up(n, alignment) for n in counts]
        assert (handle.num_recv_tokens, handle.num_expanded_tokens) == (arrived, starts[-1])
    else:
        pairs = ranks * cap * min(top_k, traffic.local) + (alignment - 1) * traffic.local
        assert handle.num_recv_tokens_per_expert_list == []
        assert handle.num_recv_tokens == ranks * cap
        assert handle.num_expanded_tokens == up(pairs, alignment)

    ends = [start + n for start, n in zip(starts, counts, strict=False)] if expand else starts[1:]
    same(handle.psum_num_recv_tokens_per_expert, torch.tensor(ends).int())
    same(handle.num_unaligned_recv_tokens_per_expert, torch.tensor(counts).int())
    per_position = torch.stack([traffic.per_source[at::scaleup].sum() for at in range(scaleup)])
    same(handle.psum_num_recv_tokens_per_scaleup_rank, per_position.cumsum(0).int())
    assert handle.dst_buffer_slot_idx.shape == traffic.ids.shape

    metadata = torch.full((len(traffic.source), top_k + 2), -1)
    metadata[:, 0] = traffic.source * cap + traffic.index
    metadata[:, 1] = traffic.source * top_k + (traffic.here * torch.arange(top_k)).amax(1)
    for start, (tokens, slots) in zip(starts, traffic.pairs if expand else (), strict=False):
        metadata[tokens, 2 + slots] = start + torch.arange(len(tokens))
    assert len(handle.recv_src_metadata) == handle.num_recv_tokens
    same(handle.recv_src_metadata[:arrived], traffic.arrived(metadata).int())


def lay_out(traffic, per_slot, alignment):
    """[tokens, top_k, ...] as expanded rows, with zeros between the experts."""
    starts = traffic.starts(alignment)
    rows = torch.zeros(starts[-1], *per_slot.shape[2:], dtype=per_slot.dtype)
    for start, pair in zip(starts, traffic.pairs, strict=False):
        rows[start : start + len(pair[0])] = per_slot[pair]
    return rows


def check_rows(traffic, found, everyones, expand, alignment):
    per_slot = everyones[:, None].expand(-1, traffic.top_k, -1)
    wanted = lay_out(traffic, per_slot, alignment) if expand else traffic.arrived(everyones)
    same(found[: len(wanted)], wanted)


def check_dispatch(traffic, results, expand, alignment):
    rows, ids, weights, handle = results
    assert len(rows) == (handle.num_expanded_tokens if expand else handle.num_recv_tokens)
    check_rows(traffic, rows, traffic.all_x, expand, alignment)
    if expand:
        wanted = lay_out(traffic, traffic.all_weights, alignment)
        assert ids is None
    else:
        wanted = traffic.arrived(torch.where(traffic.here, traffic.all_weights, 0))
        same(ids[: len(wanted)], traffic.arrived(traffic.local_ids))
        assert (ids[len(wanted) :] == -1).all()
    assert len(weights) == len(rows)
    same(weights[: len(wanted)], wanted)


def dispatches(world, kind, cap=CAP, hybrid=True, **shape):
    buffer, traffic = make(world, kind, allow_hybrid_mode=hybrid), Traffic(world, **shape)
    statistics = torch.zeros(traffic.local, dtype=torch.int32, device=world.device)
    modes = itertools.product(MANNERS, (0, 1), (1, 8), (0, 1))
    for calls, (manner, expand, alignment, sync) in enumerate(modes, 1):
        results = call(
            buffer, "dispatch", manner, traffic.x, traffic.ids, traffic.weights, statistics,
            traffic.experts, cap, alignment, do_expand=expand, do_cpu_sync=sync,
        )  # fmt: skip
        handle = results[3]
        check_dispatch(traffic, results, expand, alignment)
        scaleup = world.island if hybrid else world.size
        check_handle(traffic, handle, expand, alignment, sync, cap, scaleup)
        assert statistics.tolist() == [calls * count for count in traffic.counts]

        for again in (expand, not expand):
            options = {
                "topk_weights": traffic.weights,
                "do_expand": again,
                "do_zero_padding": again,
            }
            results = call(buffer, "dispatch", manner, traffic.x, handle=handle, **options)
            check_dispatch(traffic, results, again, alignment)
            assert results[3] is handle


@both
@pytest.mark.parametrize(
    "shape",
    [{}, {"tokens": [900, 0, 30], "cap": 1024, "hidden": 72, "experts": 10, "size": 3}],
    ids=str,
)
def test_dispatch_fresh_and_cached(run, kind, shape):
    run(dispatches, kind, **shape)


def scaled(world, kind):
    buffer, traffic = make(world, kind, num_topk=4, use_fp8_dispatch=True), Traffic(world)
    x = traffic.draw(256, FP8)
    modes = itertools.product((torch.float32, torch.int32, torch.uint32), (0, 1), (0, 1))
    for dtype, expand, column_major in modes:
        scales = traffic.draw(3, torch.float32)
        pair = traffic.mine(x), traffic.mine(scales).T.contiguous().T.view(dtype)
        (rows, arrived), _, weights, _, _ = buffer.dispatch(
            pair, traffic.ids, num_experts=32, expert_alignment=3, do_expand=expand,
            use_tma_aligned_col_major_sf=column_major,
        )  # fmt: skip
        assert (rows.dtype, arrived.dtype, weights) == (FP8, dtype, None)
        assert arrived.stride() == ((1, up(len(rows), 4)) if column_major else (3, 1))
        check_rows(traffic, rows.view(torch.uint8), x.view(torch.uint8), expand, 3)
        check_rows(traffic, arrived.view(torch.float32), scales, expand, 3)


@both
def test_scales(run, kind):
    run(scaled, kind)


def partial_sums(adders, results):
    """Each slot gets the rounded sum of its adder's rows, which counts at the adder's last slot."""
    together = adders[:, :, None] == adders[:, None, :]
    sums = torch.zeros(results.shape)
    for slot in range(adders.shape[1]):
        sums += together[:, :, slot, None] * results[:, None, slot].float()
    return sums.bfloat16(), ~together.triu(1).any(2) & (adders >= 0)


def relayed_sums(traffic, sums, last):
    """Every island but the home's adds up its ranks' sums."""
    world = traffic.world
    islands = traffic.holders // world.island
    far = (islands != traffic.source[:, None] // world.island) & (islands >= 0)
    adders = torch.where(far, world.size + islands, traffic.holders)
    return partial_sums(adders, sums * last[:, :, None])


def combines(world, kind, twice, cap=CAP, hybrid=True, **shape):
    buffer = make(world, kind, allow_multiple_reduction=twice, allow_hybrid_mode=hybrid)
    traffic = Traffic(world, **shape)
    results = torch.stack([traffic.draw(256) for _ in range(traffic.top_k)], 1)
    sums, last = partial_sums(traffic.holders, results)
    arriving, counted = relayed_sums(traffic, sums, last) if hybrid and twice else (sums, last)
    biases = [traffic.mine(traffic.draw(256)) for _ in range(2)]
    for manner, expand, sync in itertools.product(MANNERS, (0, 1), (0, 1)):
        rows, _, weights, handle, _ = buffer.dispatch(
            traffic.x, traffic.ids, traffic.weights, None, 32, cap, 4, do_expand=expand,
            do_cpu_sync=sync,
        )  # fmt: skip
        filled = lay_out(traffic, results, 4) if expand else sums[traffic.here & last]
        rows.fill_(torch.nan)[: len(filled)] = filled
        for count, bias in enumerate((None, biases[0], tuple(biases))):
            side = weights if count != 1 else None
            y, returned = call(buffer, "combine", manner, rows, handle, side, bias)
            if expand and not twice:
                same(y, traffic.sum_slots(results, biases[:count]))
            else:
                same(y, traffic.sum_slots(arriving, biases[:count], counted))
            if side is None:
                assert returned is None
            else:
                same(returned, torch.where(traffic.ids >= 0, traffic.weights, 0))


@both
@pytest.mark.parametrize("twice", [True, False])
@pytest.mark.parametrize("shape", [{}, {"tokens": [700, 0, 30], "cap": 700, "size": 3}], ids=str)
def test_combine_bit_for_bit(run, kind, twice, shape):
    run(combines, kind, twice, **shape)


def deferred(world):
    buffer, batches = make(world, "EPBuffer"), [Traffic(world, seed=seed) for seed in range(2)]
    later = {"async_with_compute_stream": True, "defer_epilogue": True}
    events = [buffer.dispatch(t.x, t.ids, t.weights, num_experts=32, **later) for t in batches]
    for traffic, results in zip(batches, [event.wait() for event in events], strict=True):
        check_dispatch(traffic, results, False, 1)
        rows, _, _, handle = results
        bias = torch.full_like(traffic.x, torch.nan)
        event = buffer.combine(torch.zeros_like(rows), handle, bias=bias, **later)
        bias.copy_(traffic.x)
        same(event.current_stream_wait(release_handle=True)[0], traffic.x)
    with pytest.raises(AssertionError, match="asynchronous"):
        buffer.combine(rows, handle, defer_epilogue=True)


def test_deferred_calls_overlap_and_read_the_bias_late(run):
    run(deferred)


def compiled(world):
    def layer(x):
        event = buffer.dispatch(
            x * 2, traffic.ids, traffic.weights, num_experts=32, async_with_compute_stream=True,
            defer_epilogue=True,
        )  # fmt: skip
        rows, ids, weights, handle = event.wait()
        return buffer.combine(traffic.run_compact(rows, ids, weights), handle)[0] + 1

    buffer, traffic = make(world, "EPBuffer"), Traffic(world)
    same(torch.compile(layer, backend="eager")(traffic.x), layer(traffic.x))


def test_calls_inside_a_compiled_function(run):
    run(compiled, size=2)


def borrowing(world):
    traffic = Traffic(world, tokens=[5])
    arguments = {"x": traffic.x, "topk_idx": traffic.ids, "num_experts": 32}
    old, new = make(world, "ElasticBuffer"), make(world, "EPBuffer")
    copied, borrowed = (old.dispatch(**arguments, do_handle_copy=copy)[3] for copy in (1, 0))
    guarded = new.dispatch(**arguments, num_sms=5)[3]
    assert borrowed.topk_idx is traffic.ids is guarded.topk_idx and guarded.num_sms == 6
    with pytest.raises(AssertionError, match="do_handle_copy"):
        new.dispatch(**arguments, do_handle_copy=True)

    traffic.ids.zero_()
    same(copied.topk_idx, traffic.own(traffic.all_ids))
    with pytest.raises(AssertionError, match="changed in place"):
        _ = guarded.topk_idx
    copied.recv_src_metadata = traffic.x
    assert copied.recv_src_metadata is traffic.x


def test_handles_copy_or_borrow_topk_idx(run):
    run(borrowing)


def barrier_times(world, kind):
    buffer, times = make(world, kind), []
    buffer.barrier()
    for arguments in ((True, True), (False, True, False)):
        time.sleep(0.2 * (world.rank == 1))
        entered = time.monotonic()
        buffer.barrier(*arguments)
        times.append((entered, time.monotonic()))
    return times


def check_barrier_times(everyones):
    for times in zip(*everyones, strict=True):
        entered, left = zip(*times, strict=True)
        assert max(entered) <= min(left)


@both
def test_nobody_leaves_a_barrier_before_all_have_entered(run, kind):
    check_barrier_times(run(barrier_times, kind))


def mistakes(world, kind):
    buffer, traffic = make(world, kind, explicitly_destroy=True), Traffic(world, tokens=[6])
    x, ids = traffic.x, traffic.ids
    handle = buffer.dispatch(x, ids, num_experts=32)[3]
    for message, mistake in {
        "num_experts is None": lambda: buffer.dispatch(x, ids),
        "topk_idx must be": lambda: buffer.dispatch(x, num_experts=32),
        "6 tokens, but .* is 5": lambda: buffer.dispatch(x, ids, None, None, 32, 5),
        "takes no topk_idx": lambda: buffer.dispatch(x, ids, handle=handle),
        "do_cpu_sync": lambda: buffer.dispatch(x, handle=handle, do_cpu_sync=True),
        "is 8, but the handle's is 1": lambda: buffer.dispatch(
            x, handle=handle, expert_alignment=8
        ),
        "handle must be": lambda: buffer.combine(x, None),
        "num_scaleout_topk is 2": lambda: buffer.get_theoretical_num_sms(32, 4, 2),
    }.items():
        with pytest.raises(AssertionError, match=message):
            mistake()
    check_dispatch(traffic, buffer.dispatch(x, ids, traffic.weights, None, 32)[:4], False, 1)
    world.barrier()
    buffer.destroy()
    buffer.destroy()
    assert buffer.runtime is None
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.barrier()


@both
def test_mistakes_raise_and_the_next_call_works(run, kind):
    run(mistakes, kind)


def description(world, kind):
    group, size = world.process_group, world.size
    buffer = make(world, kind, num_topk=4, deterministic=True, allow_hybrid_mode=False)
    assert (buffer.group, buffer.rank_idx, buffer.num_ranks) == (group, world.rank, size)
    assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == (0, world.rank)
    assert buffer.deterministic and buffer.allow_multiple_reduction
    assert {
        buffer.get_physical_domain_size(),
        buffer.get_logical_domain_size(),
        deep_ep.get_physical_domain_size(group),
        deep_ep.get_logical_domain_size(group, allow_hybrid_mode=False),
        deep_ep.comm.get_physical_domain_size(buffer),
    } == {(1, size)}
    assert (buffer.num_allocated_qps, buffer.get_theoretical_num_qps(24)) == (17, 9)
    assert deep_ep.comm.get_comm_stream(buffer) == buffer.get_comm_stream()

    hint = type(buffer).get_buffer_size_hint(group, CAP, 256, 4)
    assert buffer.num_bytes == hint == buffer.runtime[0].made[0].window_bytes
    assert hint % deep_ep.get_num_allocation_alignment() == 0
    large = [buffer.get_buffer_size_hint(group, cap, 7168, 8) for cap in (512, 513, 1024, 8192)]
    assert large == sorted(set(large)) and large[-1] < 128 << 20

    estimate = buffer.get_theoretical_num_sms
    slow, fast, most = (estimate(256, 8, nvlink_gbs=gbs) for gbs in (1, 450, 1e6))
    assert 4 == slow < fast < most and fast % (4 if kind == "EPBuffer" else 2) == 0
    assert 4 <= estimate(256, 8, rdma_gbs=0, nvlink_gbs=0) <= most
    buffer.prefer_overlap_with_compute = False
    assert estimate(256, 8, nvlink_gbs=1) == 64 > most


@both
def test_sizes_and_estimates(run, kind):
    run(description, kind)
