"""Storage, and its collectives, replicas and lookups, against plain PyTorch."""

import gc

import pytest
import torch

import tokenyard
from reference import same
from test_messages import ISLANDS, noise
from test_streams import capture

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def summed(parts, scale=1.0):
    total = torch.zeros(parts[0].shape)
    for part in parts:
        total += part
    return (total * scale).to(parts[0].dtype)


def collecting(world, **options):
    me, size = world.rank, world.size
    with world.group(collectives=True, **options) as group:
        storage = group.create_storage(1 << 20)
        assert not storage.tensor([storage.nbytes], torch.uint8).any()
        odd = storage.tensor([size, 7], torch.uint8, 3)
        wide = storage.tensor([size, 150, 100], torch.int32, 64)
        shards = [[noise(r, *t.shape[1:], dtype=t.dtype) for r in range(size)] for t in (odd, wide)]
        odd[me] = shards[0][me]
        storage.all_gather([odd, wide], [odd[me], shards[1][me].T.contiguous().to(world.device).T])
        same(odd, torch.stack(shards[0]))
        same(wide, torch.stack(shards[1]))
        odd[me] = me
        storage.all_gather(odd)
        same(odd, torch.arange(size, dtype=torch.uint8)[:, None].expand(size, 7))

        for dtype, scale in zip(FLOATS, (0.3, 1, 0), strict=True):
            buckets = [storage.tensor([size, 3], dtype), storage.tensor([size, 20_001], dtype, 100)]
            parts = [[noise(r, *b.shape, dtype=dtype) for r in range(size)] for b in buckets]
            for call in (storage.reduce_scatter, storage.all_reduce):
                for bucket, its in zip(buckets, parts, strict=True):
                    bucket.copy_(its[me])
                call(buckets, scale=scale, sms=3)
                for bucket, its in zip(buckets, parts, strict=True):
                    expected, rows = its[me].clone(), me if call == storage.reduce_scatter else ...
                    expected[rows] = summed(its, scale)[rows]
                    same(bucket, expected)
        single = storage.tensor([], torch.float32).fill_(me)
        storage.all_reduce(single)
        assert single.item() == sum(range(size))


@ISLANDS
def test_collectives(ranks, device, options):
    ranks.run(3, device, collecting, **options)


def sharing(world):
    pair, member = divmod(world.rank, 2)
    store = torch.distributed.PrefixStore(f"pair {pair}", world.process_group.get_group_store())
    place = tokenyard.Rendezvous(store, member, 2)
    with tokenyard.Group(place, device=world.device, collectives=True) as near:
        with world.group(collectives=True) as whole:
            first = whole.create_storage(64)
            second = near.create_storage(first)
            values, alias = (storage.tensor([4], torch.float32) for storage in (first, second))
            assert second.offset_of(values[1:]) == 4 and second.offset_of(values.clone()) is None
            values.fill_(world.rank)
            second.all_reduce(values)
            first.all_reduce(alias)
            assert values.tolist() == [12] * 4
            del values
        second.all_reduce(alias)
    del first, second, whole, near
    gc.collect()
    assert alias.tolist() == [24] * 4


def test_groups_share_a_storage_whose_tensors_outlive_them(ranks, device):
    ranks.run(4, device, sharing)


def apart(world):
    with world.group() as group:
        storage = group.create_storage(64)
        saved, other = (storage.tensor([4], torch.float32, offset) for offset in (0, 16))
        x = torch.ones(4, device=world.device, requires_grad=True)
        y = x * saved.fill_(3)
        other.fill_(1)
        y.sum().backward()
        assert x.grad.tolist() == [3] * 4


def test_a_write_to_one_tensor_spoils_no_backward_of_another(ranks, device):
    ranks.run(1, device, apart)


def replicating(world, mapping, **options):
    me, experts, spares = world.rank, 2, len(mapping[0])
    table = torch.tensor(mapping, dtype=torch.int32, device=world.device)
    with world.group(**options) as group:
        storage = group.create_storage(1 << 20)
        shapes = [(5,), (90, 100)]
        weights = [noise(n, world.size * experts, *shapes[n], dtype=FLOATS[n]) for n in (0, 1)]
        replicas = [storage.tensor([spares, *shapes[n]], FLOATS[n], 256 * n) for n in (0, 1)]
        own = slice(me * experts, (me + 1) * experts)
        originals = [torch.nn.Parameter(w[own].to(world.device)) for w in weights]
        storage.prefetch_weights([r.fill_(7) for r in replicas], originals, table)
        for found, everyones in zip(replicas, weights, strict=True):
            same(found, torch.cat([everyones, torch.full_like(everyones[:1], 7)])[mapping[me]])

        for dtype in FLOATS[:2]:
            copies = noise(2, world.size, spares, 9001, dtype=dtype)
            gradients = noise(3, world.size * experts, 9001, dtype=dtype)
            expected = gradients.float().clone()
            for expert, copy in zip(table.flatten().tolist(), copies.flatten(0, 1), strict=True):
                expected[expert] += copy * (expert >= 0)
            mine = gradients[own].to(world.device)
            held = storage.tensor([spares, 9001], dtype).copy_(copies[me])
            storage.reduce_gradients(held, mine, table)
            same(mine, expected[own].to(dtype))
            same(held, copies[me])


@pytest.mark.parametrize(
    ("mapping", "options"),
    [
        ([[2, -1, 5], [5, 0, 5], [-1, -1, 1]], {}),
        ([[2, 3], [0, 0], [-1, -1]], {"island_ranks": 2}),
    ],
    ids=["one island", "two"],
)
def test_replicas_get_weights_and_return_gradients(ranks, device, mapping, options):
    ranks.run(3, device, replicating, mapping, **options)


def looking_up(world, memory=None, **options):
    me, rows = world.rank, 50
    with world.group(lookups=True, **options) as group:
        storage = group.create_storage(1 << 16, memory=memory)
        plain = noise(0, world.size * rows, 33, dtype=torch.bfloat16)
        packed = noise(1, world.size * rows, 64 + 8)
        tables = [
            storage.tensor([rows, 33], torch.bfloat16),
            storage.tensor([rows, 80], torch.uint8, 4096)[:, :72],
        ]
        for table, whole in zip(tables, (plain, packed), strict=True):
            table.copy_(whole[me * rows :][:rows])
        group.barrier()

        indices = noise(me, 7 * me, 3, dtype=torch.int64) + 20
        there = indices.to(world.device)
        same(storage.lookup(tables[0], there), plain[indices])
        same(storage.lookup(tables[0], there[:, 1].int()), plain[indices[:, 1]])
        for column_major, strides in [(False, (6, 1)), (True, (1, [4, 8, 16][me]))]:
            data, scales = storage.lookup(
                tables[1], there, scales=2, column_major_scales=column_major
            )
            same(data, packed[indices, :64])
            words = packed.view(torch.int32)[indices, 16:].flatten(1)
            same(scales.view(torch.int32), words)
            assert scales.stride() == strides

        for wild in (-1, world.size * rows):
            with pytest.raises(tokenyard.ArgumentError, match=str(wild)):
                storage.lookup(tables[0], torch.tensor([0, wild], device=world.device))
                group.synchronize()
        for table, how, words in [
            (tables[0].clone(), {}, "must lie in the storage"),
            (tables[0].T, {}, "strides"),
            (tables[0][0], {}, r"\[rows, hidden\]"),
            (tables[1], {"scales": 18}, "scales is 18"),
            (tables[1], {"column_major_scales": True}, "needs scales"),
        ]:
            with pytest.raises(tokenyard.ArgumentError, match=words):
                storage.lookup(table, there, **how)
        group.barrier()


@pytest.mark.parametrize(
    "options",
    [{}, {"memory": "host"}, {"memory": "host", "island_ranks": 2}],
    ids=["one island", "on the host", "two islands"],
)
def test_lookups(ranks, device, options):
    ranks.run(3, device, looking_up, **options)


def mistakes(world, **options):
    with world.group(collectives=True, **options) as group:
        storage = group.create_storage(256)
        good, ids = storage.tensor([3, 4], torch.float32), storage.tensor([3], torch.int32, 128)
        mapping = torch.full((3, 3), -1, dtype=torch.int32, device=world.device)
        outside = torch.zeros_like(good)
        for call, right, wrong, words in [
            (storage.all_reduce, [good], [outside], "must lie in the storage"),
            (storage.all_reduce, [good], [good.T], "contiguous"),
            (storage.all_reduce, [good], [ids], "dtype torch.int32"),
            (storage.all_reduce, [good], [[good[0], good[1].view(torch.float16)]], "one dtype"),
            (storage.all_reduce, [good], [[good, good[1]]], "overlaps"),
            (storage.reduce_scatter, [good], [good[0]], "3 equal shards"),
            (storage.all_gather, [good], [good, outside], "has 12 elements"),
            (storage.all_gather, [good], [None], "must be a tensor"),
            (storage.prefetch_weights, [good, outside, mapping], [good, ids, mapping], "16 bytes"),
            (storage.reduce_gradients, [good, outside, mapping], [good, outside, ids], "mapping"),
            (group.create_storage, [8], [-1], "nbytes is -1"),
        ]:
            odd = world.rank == 1
            with pytest.raises(tokenyard.ArgumentError, match=words if odd else None) as caught:
                call(*(wrong if odd else right))
                group.synchronize()
            assert caught.value.rank == 1

        with pytest.raises(tokenyard.MismatchError) as caught:
            storage.all_reduce(good[world.rank // 2])
            group.synchronize()
        assert caught.value.rank == 2
        with pytest.raises(tokenyard.MismatchError):
            group.create_storage(8 + world.rank)
        for arguments, words in [((2,), "multiple of 4"), ((244,), "ends at byte 260")]:
            with pytest.raises(tokenyard.ArgumentError, match=words):
                storage.tensor([4], torch.float32, *arguments)
        storage.all_reduce(good.fill_(1))
        assert (good == 3).all()

        storage.close()
        with pytest.raises(tokenyard.ArgumentError, match="closed"):
            storage.all_reduce(good)
        assert (good == 3).all()
        group.create_storage(0).close()
        group.barrier()


@ISLANDS
def test_one_rank_s_mistake_fails_the_call_on_all(ranks, device, options):
    ranks.run(3, device, mistakes, **options)


def surviving(world):
    with world.group(collectives=True) as group:
        storage = group.create_storage(64)
        values = storage.tensor([5], torch.float32).fill_(2**world.rank)
        if world.rank == 1:
            with pytest.raises(tokenyard.PeerError):
                group.recover(exclude=[1])
            return
        group.recover(exclude=[1])
        storage.all_reduce(values)
        later = group.create_storage(64)
        copy = later.tensor([5], torch.float32).copy_(values)
        later.all_reduce(copy)
        assert (values.tolist(), copy.tolist()) == ([5] * 5, [10] * 5)


def test_survivors_go_on_with_their_storage(ranks, device):
    ranks.run(3, device, surviving)


def graphed(world):
    def step():
        storage.all_gather(table, x)
        group.barrier()
        found = storage.lookup(table, indices)
        storage.all_reduce(total.copy_(x))
        return found

    with world.group(collectives=True, lookups=True) as group:
        storage = group.create_storage(1 << 16)
        table = storage.tensor([world.size, 1000], torch.float32)
        total, x = storage.tensor([1000], torch.float32, 1 << 15), torch.zeros(1000, device="cuda")
        indices = torch.tensor([8, 0, 4], device="cuda")
        graph, found = capture(world, step)
        for turn in range(3):
            parts = [noise(turn + rank, 1000, dtype=torch.float32) for rank in range(world.size)]
            x.copy_(parts[world.rank])
            graph.replay()
            same(found, torch.stack(parts)[[2, 0, 1]])
            same(total, summed(parts))


@pytest.mark.cuda
def test_in_a_graph(ranks):
    ranks.run(3, "cuda", graphed)
