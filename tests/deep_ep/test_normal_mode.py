"""V1's layout, dispatch and combine."""

import gc
import weakref

import pytest
import torch

import deep_ep
from contract import FP8, Traffic, close, layout_of, normal_dispatch, same, up


def check_round(buffer, traffic, alignment=1):
    world = traffic.world
    rows, ids, weights, counts, handle, event = normal_dispatch(
        buffer, traffic, expert_alignment=alignment
    )
    same(rows, traffic.arrived(traffic.all_x))
    same(ids, traffic.arrived(traffic.local_ids))
    same(weights, traffic.arrived(torch.where(traffic.here, traffic.all_weights, 0)))
    assert counts == [up(count, alignment) for count in traffic.counts]
    assert event.event is None

    if world.island == world.size:
        prefixes, _, _, source_tokens, in_rank, _ = handle
        prefix = prefixes[:, world.rank]
    else:
        in_rank, _, _, _, _, _, prefix, source_tokens, _, _ = handle
    same(prefix, traffic.per_source.cumsum(0).int())
    same(source_tokens, traffic.arrived(traffic.index).int())
    same(in_rank, traffic.own(traffic.in_rank))

    y, returned, _ = buffer.combine(traffic.run_compact(rows, ids, weights), handle, weights)
    close(y, traffic.layer())
    same(returned, traffic.own(torch.where(traffic.all_ids >= 0, traffic.all_weights, 0)))


def one_round(world, **shape):
    check_round(deep_ep.Buffer(world.process_group), Traffic(world, **shape), alignment=8)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"tokens": [0]},
        {"tokens": [3000, 5, 0, 700]},
        {"hidden": 1, "top_k": 1},
        {"hidden": 2880, "experts": 1200, "top_k": 22},
        {"hidden": 9000, "experts": 7, "size": 3},
        {"experts": 2, "top_k": 2},
        {"size": 1},
    ],
    ids=str,
)
def test_any_shape(run, shape):
    run(one_round, **shape)


def layout(world):
    buffer, traffic = deep_ep.Buffer(world.process_group), Traffic(world)
    per_rank, per_host, per_expert, in_rank, event = buffer.get_dispatch_layout(traffic.ids, 32)
    ids = traffic.own(traffic.all_ids)
    same(per_rank, traffic.own(traffic.in_rank).sum(0).int())
    same(per_expert, ids[ids >= 0].bincount(minlength=32).int())
    same(in_rank, traffic.own(traffic.in_rank))
    assert event.event is None
    if world.island == world.size:
        assert per_host is None
    else:
        hosts = in_rank.split(world.island, 1)
        same(per_host, torch.stack([ranks.any(1).sum() for ranks in hosts]).int())

    for other in (traffic.ids.int(), traffic.ids.short(), traffic.ids.T.contiguous().T):
        again = buffer.get_dispatch_layout(other, 32)
        same(torch.cat([again[0], again[2]]), torch.cat([per_rank, per_expert]))
        same(again[3], in_rank)

    hollow = traffic.ids.new_zeros(3, 2)
    hollow.untyped_storage().resize_(0)
    for message, arguments in {
        "memory of its own": (hollow, 32),
        "must be integers": (traffic.weights, 32),
        "top_k is 33": (hollow.new_zeros(1, 33), 32),
        "from 1 to 8192": (traffic.ids, 1 << 40),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            buffer.get_dispatch_layout(*arguments)


def test_layout(run):
    run(layout)


def growing(world):
    buffer, first = deep_ep.Buffer(world.process_group), Traffic(world, hidden=64, top_k=2)
    *_, handle, _ = normal_dispatch(buffer, first)
    check_round(buffer, Traffic(world, hidden=1024, experts=64, top_k=6))
    check_round(buffer, first)
    same(buffer.dispatch(first.x, handle=handle)[0], first.arrived(first.all_x))


def test_larger_shapes_leave_old_handles_valid(run):
    run(growing)


def growing_in_one_way(world):
    buffer, shape = deep_ep.Buffer(world.process_group), {"hidden": 64, "experts": 32, "top_k": 2}
    for name in (None, *shape):
        shape |= {name: 2 * shape[name]} if name else {}
        check_round(buffer, traffic := Traffic(world, **shape))
    wide = traffic.draw(shape["hidden"], torch.float32)
    rows, *_, handle, _ = normal_dispatch(buffer, traffic, traffic.mine(wide))
    same(rows, traffic.arrived(wide))
    assert handle._group.hidden == 2 * shape["hidden"]


def test_each_limit_alone_makes_the_windows_grow(run):
    run(growing_in_one_way)


def opaque_rows(world):
    buffer, traffic = deep_ep.Buffer(world.process_group), Traffic(world)
    *_, handle, _ = normal_dispatch(buffer, traffic)
    for dtype in (torch.float16, torch.float32, torch.float64, torch.int16, torch.bool, FP8):
        x = traffic.draw(40, dtype)
        same(normal_dispatch(buffer, traffic, traffic.mine(x))[0], traffic.arrived(x))
        rows, *rest, _ = buffer.dispatch(traffic.mine(x), handle=handle)
        same(rows, traffic.arrived(x))
        assert rest == [None] * 4

    x = traffic.draw(256, FP8)
    for dtype, width in ((torch.float32, 2), (torch.int32, 1), (torch.float32, 37)):
        scales = (traffic.draw(width, torch.float32) * 1000).to(dtype)
        pair = traffic.mine(x), traffic.mine(scales).T.contiguous().T
        for rows, arrived in (
            normal_dispatch(buffer, traffic, pair)[0],
            buffer.dispatch(pair, handle=handle)[0],
        ):
            same(rows, traffic.arrived(x))
            same(arrived, traffic.arrived(scales))
            assert arrived.is_contiguous()


def test_rows_and_scales_of_any_type_fresh_or_cached(run):
    run(opaque_rows)


def by_mask(world):
    buffer, traffic = deep_ep.Buffer(world.process_group), Traffic(world)
    rows, ids, weights, counts, handle, _ = buffer.dispatch(
        traffic.x, expert_alignment=4, **layout_of(buffer, traffic)[0]
    )
    same(rows, traffic.arrived(traffic.all_x))
    assert (ids, weights, counts) == (None, None, [up(count, 4) for count in traffic.counts])
    copies = traffic.in_rank.sum(1, keepdim=True)
    y, ones, _ = buffer.combine(rows, handle, rows.new_ones(len(rows), 1, dtype=torch.float32))
    assert torch.equal(y.cpu(), traffic.own((traffic.all_x.float() * copies).bfloat16()))
    assert torch.equal(ones.cpu(), traffic.own(copies.float()))


def test_dispatch_without_topk(run):
    run(by_mask)


def worst_case(world):
    buffer, traffic = deep_ep.Buffer(world.process_group), Traffic(world)
    rows, ids, weights, counts, handle, _ = normal_dispatch(buffer, traffic, num_worst_tokens=200)
    arrived = traffic.arrived(traffic.all_x)
    source_tokens = handle[-3]
    assert counts == [] and len(rows) == len(ids) == len(weights) == len(source_tokens) == 200
    same(rows[: len(arrived)], arrived)
    assert (ids[len(arrived) :] == -1).all()
    same(buffer.dispatch(traffic.x, handle=handle)[0][: len(arrived)], arrived)
    close(buffer.combine(traffic.run_compact(rows, ids, weights), handle)[0], traffic.layer())

    with pytest.raises(RuntimeError, match=str(len(arrived))):
        normal_dispatch(buffer, traffic, num_worst_tokens=2)
        handle._group.synchronize()  # a GPU finds it later


def test_num_worst_tokens(run):
    run(worst_case)


def sums(world):
    """Small integers, so that the order of the sum does not matter."""
    buffer, traffic = deep_ep.Buffer(world.process_group), Traffic(world)
    *_, handle, _ = normal_dispatch(buffer, traffic)
    x, payload = traffic.draw(256).round(), traffic.draw(4, torch.float32).round()
    biases = [traffic.mine(traffic.draw(256).round()) for _ in range(2)]
    factors = traffic.in_rank.float() @ torch.arange(1.0, world.size + 1)[:, None]
    rows, side = (traffic.arrived(t).to(world.device) * (world.rank + 1) for t in (x, payload))
    for bias, added in ((None, 0), (biases[0], biases[0]), (tuple(biases), sum(biases))):
        y, summed, _ = buffer.combine(rows, handle, side, bias, deep_ep.Config(4, 8, 256))
        assert torch.equal(y, traffic.mine(x * factors).bfloat16() + added)
        assert torch.equal(summed, traffic.mine(payload * factors))

    with pytest.raises(RuntimeError, match=r"topk_weights has shape|rank 1 had bad input"):
        buffer.combine(rows, handle, side[:, :3] if world.rank == 1 else side)
        handle._group.synchronize()  # a GPU finds it later
    assert torch.equal(buffer.combine(rows, handle, side)[1], summed)


def test_combine_adds_biases_and_sums_weights_in_every_slot(run):
    run(sums)


def deterministic_mode(world):
    torch.use_deterministic_algorithms(True)
    try:
        check_round(deep_ep.Buffer(world.process_group), Traffic(world))
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_algorithms(run):
    run(deterministic_mode)


def mistakes(world):
    buffer, traffic = deep_ep.Buffer(world.process_group), Traffic(world, tokens=[6])
    *_, handle, _ = normal_dispatch(buffer, traffic)
    for message, mistake in {
        "is_token_in_rank": lambda: buffer.dispatch(traffic.x),
        "no top-k": lambda: buffer.dispatch(traffic.x, handle, topk_idx=traffic.ids),
        "need topk_idx": lambda: normal_dispatch(buffer, traffic, topk_idx=None),
        "alignment is 0": lambda: normal_dispatch(buffer, traffic, expert_alignment=0),
        "but is tuple": lambda: buffer.combine(traffic.x, tuple(handle)),
        "num_experts is 0": lambda: buffer.get_dispatch_layout(traffic.ids, 0),
        "explicitly_destroy": buffer.destroy,
    }.items():
        with pytest.raises(AssertionError, match=message) as caught:
            mistake()
        assert isinstance(caught.value, RuntimeError)

    wild = Traffic(world, tokens=[6])
    if world.rank == 1:
        wild.ids[3, 1] = 77
    with pytest.raises(RuntimeError, match="77") as caught:
        normal_dispatch(buffer, wild)
    assert caught.value.rank == 1
    check_round(buffer, traffic)


def test_mistakes_raise_and_the_next_call_works(run):
    run(mistakes)


def lifetime(world):
    group, traffic = world.process_group, Traffic(world)
    buffer = deep_ep.Buffer(group, 1024, 256, explicitly_destroy=1, use_fabric=False)
    assert (buffer.rank, buffer.group_size, buffer.group) == (world.rank, world.size, group)
    assert (buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (1024, 256)
    assert not buffer.low_latency_mode and not buffer.enable_shrink
    buffer.get_local_buffer_tensor(torch.int32, (2, 3), offset=8).fill_(7)
    assert buffer.get_local_buffer_tensor(torch.int32)[:9].tolist() == [0, 0] + [7] * 6 + [0]
    assert buffer.get_local_buffer_tensor(torch.int32, use_rdma_buffer=True).tolist() == [0] * 64

    rows, *_, handle, _ = normal_dispatch(buffer, traffic)
    world.barrier()
    buffer.destroy()
    assert buffer.runtime is None
    same(rows, traffic.arrived(traffic.all_x))
    with pytest.raises(RuntimeError, match="destroyed"):
        normal_dispatch(buffer, traffic)
    with pytest.raises(RuntimeError, match="closed"):
        buffer.combine(rows, handle)

    gc.disable()
    try:
        buffer = deep_ep.Buffer(group)
        handle = normal_dispatch(buffer, traffic)[4]
        windows = weakref.ref(handle._group)
        world.barrier()
        del buffer, handle
        assert windows() is None
    finally:
        gc.enable()


def test_attributes_and_teardown(run):
    run(lifetime)
