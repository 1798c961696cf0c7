"""Pipeline transfers, collectives, Engram and redundant experts, through DeepEP's classes."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.distributed as dist

import deep_ep
import tokenyard
from contract import FP8, same, up
from test_messages import noise
from test_storage import summed
from test_streams import capture

ISLANDS = pytest.mark.parametrize("island", [None, 2], ids=["one island", "two"])
OPTIONS = {"num_gpu_timeout_secs": 20, "explicitly_destroy": True}
MIB = 1 << 20


def refused(words):
    return pytest.raises(tokenyard.ArgumentError, match=words)


def elastic(world):
    return deep_ep.ElasticBuffer(world.process_group, num_bytes=2 * MIB, **OPTIONS)


def floats(seed, *shape):
    return noise(seed, *shape, dtype=torch.float32)


def linger(world):
    """Delays the current stream, so that work which fails to wait for it comes too early."""
    if world.device.type == "cuda":
        torch.cuda._sleep(20_000_000)


# ---- Pipeline transfers ----


def check_pipeline(world, send, receive):
    me, others = world.rank, [(world.rank + step) % world.size for step in (1, 2, 3)]
    for partner in others:
        for turn in range(3):
            send(floats(100 * turn + 10 * me + partner, 100, 99).to(world.device), partner)
    for partner in others:
        for turn in range(3):
            x = torch.empty(100, 99, device=world.device)
            assert receive(x, partner, 2) is None
            same(x, floats(100 * turn + 10 * partner + me, 100, 99))
    for rank in (me, world.size):
        with refused(f"dst_rank_idx is {rank}"):
            send(x, rank)


def pipelines(world):
    buffer = deep_ep.PPBuffer(world.process_group, 100 * 99 * 4, 3, **OPTIONS)
    check_pipeline(world, buffer.send, buffer.recv)
    if world.island == world.size:
        assert buffer.num_bytes == deep_ep.ElasticBuffer.get_pp_buffer_size_hint(100 * 99 * 4, 3)
    buffer.destroy()

    buffer = elastic(world)
    with refused("call pp_set_config first"):
        buffer.pp_send(torch.ones(8), 0)
    buffer.pp_set_config(32, 1)
    buffer.pp_set_config(100 * 99 * 4, 3)
    check_pipeline(world, buffer.pp_send, buffer.pp_recv)
    buffer.destroy()
    with refused("destroyed"):
        buffer.pp_recv(torch.ones(8), 0)


@ISLANDS
def test_pipelines_join_any_two_ranks(run_on_default, island):
    run_on_default(pipelines, island=island)


# ---- V2's all-gather ----


def gathers(world):
    shapes, buffer = [(3, 5), (2000,), (7,)], elastic(world)
    nbytes = buffer.get_agrs_num_max_session_bytes(world.process_group, shapes, torch.float32)
    assert nbytes == 256 + 32000 + 128
    assert buffer.get_agrs_buffer_size_hint(world.process_group, nbytes) == 2 * MIB
    buffer.agrs_set_config(32, 1)
    buffer.agrs_set_config(nbytes, 2)
    for turn in range(2):
        wanted = [floats(turn, world.size, *shape) for shape in shapes]
        mine = [whole[world.rank].to(world.device) for whole in wanted]
        with buffer.agrs_new_session():
            linger(world)
            slots = buffer.agrs_get_inplace_tensor(shapes[:2], torch.float32)
            *first, wait_for_first = buffer.all_gather([slots[0].copy_(mine[0]), mine[1] + 0])
            slot = buffer.agrs_get_inplace_tensor(shapes[2], torch.float32)
            last, wait_for_last = buffer.all_gather(slot.copy_(mine[2]))
            assert last[world.rank].data_ptr() == slot.data_ptr()
            wait_for_last()
            wait_for_first()
            for found, whole in zip([*first, last], wanted, strict=True):
                same(found, whole)
            with refused("0 left"):
                buffer.all_gather(mine[0])
            with refused("do not nest"):
                buffer.create_agrs_session()
    with buffer.agrs_new_session():
        *many, wait = buffer.all_gather([mine[2][:1]] * 70)
        wait()
        same(torch.cat(many, 1), wanted[2][:, :1].repeat(1, 70))
    with buffer.agrs_new_session(enabled=False), refused("no session"):
        buffer.all_gather(mine[0])
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()


@ISLANDS
def test_all_gather_sessions(run_on_default, island):
    run_on_default(gathers, island=island)


# ---- Buckets ----


def check_collectives(world, buffer, group, big, small):
    size, me = group.size(), group.rank()
    parts = [floats(rank, *big.shape) for rank in dist.get_process_group_ranks(group)]
    linger(world)
    event = buffer.reduce_scatter([big.copy_(parts[me])], "bf16", 0.5, group, num_sms=6)
    (shard,) = event.wait()
    assert event.num_sms == 6 and shard.data_ptr() == big.data_ptr() + me * shard.nbytes
    same(shard, summed(parts, 0.5).view(size, -1)[me])
    whole = buffer.all_gather(shard, group=group).wait()
    assert whole.data_ptr() == big.data_ptr()
    same(whole, summed(parts, 0.5).flatten())

    event = buffer.all_reduce((big.copy_(parts[me]), small.fill_(1)), group=group)
    assert event.num_sms == buffer.get_theoretical_num_sms("all_reduce", group) > 0
    for found, wanted in zip(event.wait(), (summed(parts), torch.full([4], size)), strict=True):
        same(found, wanted.flatten().float())
    event = buffer.all_gather(big.view(size, -1)[0] * 0 + me + 1, dsts=big, group=group)
    same(event.wait(), torch.arange(1.0, size + 1).repeat_interleave(big.numel() // size))
    buffer.barrier(group=group)


def buckets(world):
    pairs = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    groups, plan = [pairs[world.rank % 2], world.process_group], deep_ep.BufferAllocator()
    big, small = plan.allocate((12, 3001), torch.float32), plan.allocate((4,), torch.float32)
    small.label = "kept"
    assert big.is_meta and plan.num_bytes == 4 * MIB and not plan.materialized
    buffer = deep_ep.BucketBuffer(groups, plan, num_gpu_timeout_secs=20)
    assert (big.device, small.label, plan.materialized) == (world.device, "kept", True)
    assert small.data_ptr() - 2 * MIB == big.data_ptr() == buffer.storage.data_ptr()
    assert [buffer.get_context_idx(group) for group in groups] == [0, 1]
    for group in groups:
        check_collectives(world, buffer, group, big, small)

    for call, words in [
        (lambda: plan.allocate((1,), torch.float32), "no longer grow"),
        (lambda: deep_ep.BucketBuffer(groups, plan), "already taken"),
        (lambda: buffer.all_reduce(big), "one of the buffer's 2"),
        (lambda: buffer.all_gather(big, group=groups[1], num_sms=4), "num_sms is 4"),
        (lambda: buffer.reduce_scatter(big, "fp8", group=groups[1]), "'fp8'"),
        (lambda: buffer.get_theoretical_num_sms("send", groups[1]), "'send'"),
    ]:
        with refused(words):
            call()
    with refused("outside the buffer's storage" if world.rank == 3 else "rank 3"):
        buffer.all_reduce(small.clone() if world.rank == 3 else small, group=groups[1]).wait()
        buffer.contexts[1].group.synchronize()
    buffer.barrier(with_cpu_sync=True, group=groups[1])

    alive = weakref.ref(buffer)
    buffer = None
    gc.collect()
    assert alive() is None and small.tolist() == [4] * 4


@ISLANDS
def test_buckets_in_two_groups(run_on_default, island):
    run_on_default(buckets, island=island)


def sessions(world):
    me, size = world.rank, world.size
    buffer = deep_ep.BucketBuffer(world.process_group, 4096, **OPTIONS)
    parts = [floats(rank, 8, 5) for rank in range(size)]
    x = parts[me].to(world.device, copy=True)
    out = torch.nn.Parameter(torch.zeros(size, 8, 5, device=world.device))
    with buffer.session() as session:
        linger(world)
        events = [
            buffer.all_gather(x, dsts=out),
            buffer.all_gather([x.T]),
            buffer.reduce_scatter(x + 0),
            buffer.all_reduce(x.T, scale=2),
        ]
        assert not out.any() and events[0].wait() is out
        same(out, torch.stack(parts))
        same(events[1].wait()[0], torch.stack(parts).mT.flatten())
        same(events[2].wait(), summed(parts).view(size, -1)[me])
        same(events[3].wait(), summed(parts, 2).T.flatten())
        same(x, parts[me])
        with refused("do not nest"), buffer.session():
            pass
        with pytest.raises(RuntimeError, match="left of 4096"):
            session.allocate((1024,))
    with buffer.session() as session:
        first, second = session.allocate([(3,), (size, 2)], torch.bfloat16)
        assert first.data_ptr() == buffer.storage.data_ptr() == second.data_ptr() - 64
        gathered = buffer.all_gather(second[me].fill_(me)).wait()
        assert gathered.data_ptr() == second.data_ptr()
        assert second.tolist() == [[rank, rank] for rank in range(size)]
    with refused("not open"):
        session.allocate((1,))
    buffer.destroy()
    with refused("destroyed"):
        buffer.all_reduce(first)


def test_sessions_stage_ordinary_tensors(run_on_default):
    run_on_default(sessions)


def test_a_plan_refuses_a_tensor_with_a_view():
    plan = deep_ep.BufferAllocator()
    view = plan.allocate((4, 2), torch.float32)[1]
    with refused("has a view"):
        plan.materialize(torch.empty(plan.num_bytes, dtype=torch.uint8))
    assert view.is_meta


# ---- Engram ----


class Table:
    def __init__(self, world, entries, scales, hidden=36):
        data = floats(entries, world.size * entries, hidden)
        self.data = data.to(FP8 if scales else torch.bfloat16)
        self.own = self.data[world.rank * entries :][:entries].to(world.device)
        self.scales = noise(1, scales, len(data), dtype=torch.int32).T if scales else None
        self.sf = self.scales.to(world.device) if scales else None
        self.indices = noise(world.rank, 2 * world.rank, 3, dtype=torch.int32) % len(data)

    def check(self, data, sf, column_major):
        same(data, self.data[self.indices].flatten(1))
        assert (sf is None) == (self.scales is None)
        if sf is not None:
            same(sf, self.scales[self.indices].flatten(1))
            assert sf.stride(0 if column_major else 1) == 1


def engrams(world):
    group, entries, kind = world.process_group, [20, 31], deep_ep.EngramBuffer
    sizes = kind.get_storage_size_hint(group, entries, 36, 6, 3)
    buffer = kind(group, *sizes, False, *kind.get_theoretical_config(group, 2, 6, 3), **OPTIONS)
    for scales in (0, 2):
        tables = [Table(world, count, scales) for count in entries]
        indices = torch.stack([table.indices for table in tables]).to(world.device)
        buffer.set_config(entries, 36, 6, 3, num_sf_packs=scales)
        with refused("write them first"):
            buffer.fetch(indices)
        with refused("1 storages"):
            buffer.write([tables[0].own])
        linger(world)
        buffer.write([t.own for t in tables], [t.sf for t in tables] if scales else None)
        hooks = buffer.fetch(indices)
        indices.zero_()
        for table, hook in reversed(list(zip(tables, hooks, strict=True))):
            table.check(*(hook() if scales else (hook(), None)), True)
    (native,), (storage,) = buffer.runtime[0].made, buffer.runtime[0].storages
    assert sizes == (up(native.window_bytes, 2 * MIB), storage.nbytes)
    with refused("2 layers"):
        buffer.fetch(indices[0])
    with refused("124"):
        buffer.fetch(indices.new_full((2, 1, 1), 124))
        native.synchronize()
    with contextlib.suppress(tokenyard.ArgumentError):  # a GPU reports each layer's
        native.synchronize()
    buffer.destroy()

    buffer = elastic(world)
    for count, scales, hidden in [(9, 0, 36), (600, 1, 4096), (9, 3, 36)]:
        table = Table(world, count, scales, hidden)
        buffer.engram_write(table.own, table.sf)
        for column_major in (False, True):
            hook = buffer.engram_fetch(table.indices.to(world.device), 0, column_major)
            table.check(*hook(), column_major)
    assert buffer.get_engram_storage_size_hint(600, 4096, 6, FP8) == (2 * MIB, 4 * MIB)
    buffer.destroy()


@ISLANDS
def test_engram(run_on_default, island):
    run_on_default(engrams, island=island)


# ---- Redundant experts ----


def redundant_experts(world):
    island, me = divmod(world.rank, world.island)
    plan, experts = deep_ep.BufferAllocator(), 2 * world.island
    copies = plan.allocate((3, 50, 2), torch.bfloat16), plan.allocate((3, 8), torch.uint8)
    gradients = plan.allocate((3, 77), torch.float32)
    buffer = deep_ep.EPBuffer(
        world.process_group, 2 * MIB, lb_allocation_plan_or_num_bytes=plan, **OPTIONS
    )
    assert buffer.num_lb_bytes == len(buffer.lb_storage) == 6 * MIB
    assert buffer.lb_get_theoretical_num_sms() % 2 == 0 < buffer.lb_get_theoretical_num_sms()
    slots = [[(2 * r + 2 + island) % experts, -1, 0 if r else 3] for r in range(world.island)]
    mapping = torch.tensor(slots, dtype=torch.int32, device=world.device)

    weights = noise(island, experts, 100, dtype=torch.bfloat16), noise(island, experts, 8)
    own = [tensor[2 * me :][:2].to(world.device) for tensor in weights]
    linger(world)
    buffer.lb_prefetch_weights([copy.fill_(9) for copy in copies], own, mapping).wait()
    for copy, tensor in zip(copies, weights, strict=True):
        same(copy.flatten(1), torch.cat([tensor, torch.full_like(tensor[:1], 9)])[slots[me]])

    theirs, wanted = floats(1, world.island, 3, 77), floats(2, experts, 77)
    mine = wanted[2 * me :][:2].to(world.device, copy=True)
    for expert, gradient in zip(mapping.flatten().tolist(), theirs.flatten(0, 1), strict=True):
        wanted[expert] += gradient * (expert >= 0)
    gradients.copy_(theirs[me])
    with buffer.lb_reduce_grads(gradients, mine, mapping, 4, buffer.capture()):
        pass
    same(mine, wanted[2 * me :][:2])
    buffer.destroy()

    plain = deep_ep.EPBuffer(world.process_group, 2 * MIB)
    with refused("lb_allocation_plan_or_num_bytes"):
        plain.lb_reduce_grads(gradients, mine, mapping)


@ISLANDS
def test_redundant_experts(run_on_default, island):
    run_on_default(redundant_experts, island=island)


# ---- CUDA graphs ----


def graphed(world):
    group, me, size = world.process_group, world.rank, world.size
    pipes, sums = (
        deep_ep.PPBuffer(group, 256, 1, **OPTIONS),
        deep_ep.BucketBuffer(group, 256, **OPTIONS),
    )
    engram, table = deep_ep.EngramBuffer(group, **OPTIONS), Table(world, 20, 0)
    engram.set_config([20], 36, 1, 1)
    engram.write([table.own])
    x, passed = torch.zeros(2, 64, device=world.device)
    indices = torch.zeros((1, 1, 1), dtype=torch.int32, device=world.device)

    def step():
        (hook,) = engram.fetch(indices)
        pipes.send(x, (me + 1) % size)
        pipes.recv(passed, (me - 1) % size)
        with sums.session():
            return sums.all_reduce(x).wait(), hook()

    graph, (total, row) = capture(world, step)
    for turn in range(3):
        parts = [floats(turn + rank, 64) for rank in range(size)]
        x.copy_(parts[me])
        indices.fill_(25 * turn + me)
        graph.replay()
        same(passed, parts[me - 1])
        same(total, summed(parts))
        same(row[0], table.data[25 * turn + me])
    world.barrier()
    for buffer in (pipes, sums, engram):
        buffer.destroy()


def test_in_a_graph(run_on_gpu):
    run_on_gpu(graphed, size=4)
