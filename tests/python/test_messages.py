"""Send and receive between two ranks."""

import contextlib

import pytest
import torch

import tokenyard
from reference import SMALL, Case, same
from test_streams import DELAY, capture

ISLANDS = pytest.mark.parametrize("options", [{}, {"island_ranks": 2}], ids=["one island", "two"])
ROOM = 40_000


def noise(seed, *shape, dtype=torch.uint8):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    return torch.randint(0, 128, shape, generator=generator, dtype=dtype)


def neighbours(world):
    return (world.rank + 1) % world.size, (world.rank - 1) % world.size


def passing(world, **options):
    me, (after, before) = world.rank, neighbours(world)
    sizes = [0, 33, ROOM]
    with world.group(message_bytes=ROOM, messages=len(sizes), **SMALL, **options) as group:
        for partner in (after, before):
            for size in sizes:
                group.send(noise(10 * me + partner, size).to(world.device), partner)
        group.synchronize()
        world.barrier()  # so no send has waited for its receive
        Case(world, group, [3, 0, 5]).round_trip(group)
        for partner in (after, before):
            for size in sizes:
                out = torch.zeros(size + 2, dtype=torch.uint8, device=world.device)
                same(group.receive(out[1:-1], partner), noise(10 * partner + me, size))
                assert out[0] == out[-1] == 0

        large = noise(me, 500, 301, dtype=torch.float32).to(world.device).requires_grad_()
        out = torch.empty(301, 500, device=world.device)
        assert group.send_receive(large.T, after, out, before, sms=2) is out
        same(out, noise(before, 500, 301, dtype=torch.float32).T)
        if me == 0:
            group.send(large, 2)
        elif me == 2:
            same(group.receive(out.view(500, 301), 0), noise(0, 500, 301, dtype=torch.float32))
        group.barrier()


@ISLANDS
def test_messages_of_any_size_arrive_in_order(ranks, device, options):
    ranks.run(3, device, passing, **options)


def mistakes(world):
    partners = [[1], [0, 2], [1]][world.rank]
    x = torch.arange(6.0, device=world.device)
    with world.group(message_bytes=64, partners=partners) as group:
        for call, words in [
            (lambda: group.send(x, 3), "to is 3"),
            (lambda: group.send(x, world.rank), "not among"),
            (lambda: group.send([1], partners[0]), "must be a tensor"),
            (lambda: group.send(x.to("meta"), partners[0]), "is on meta"),
            (lambda: group.send(x.to_sparse(), partners[0]), "dense"),
            (lambda: group.send(x, partners[0], sms=0), "sms is 0"),
            (lambda: group.receive(x[::2], partners[0]), "contiguous"),
        ]:
            with pytest.raises(tokenyard.ArgumentError, match=words):
                call()
        if world.rank == 0:
            group.send(x[:4], 1)
            group.send(x + 1, 1)
        elif world.rank == 1:
            with pytest.raises(tokenyard.MismatchError):
                group.receive(x, 0)
                group.synchronize()
            same(x, torch.arange(6.0))
            same(group.receive(x, 0), torch.arange(6.0) + 1)
        group.barrier()
    with pytest.raises(tokenyard.AbortedError):
        group.send(x, partners[0])

    with world.group() as plain, pytest.raises(tokenyard.ArgumentError, match="message_bytes"):
        plain.send(x, partners[0])
    for options, words in [
        ({"partners": [0]}, "need message_bytes"),
        ({"message_bytes": 8, "partners": [7]}, "names rank 7"),
        ({"hidden": 8}, "all three"),
    ]:
        with pytest.raises(tokenyard.ArgumentError, match=words):
            world.group(**options)


def test_mistakes(ranks, device):
    ranks.run(3, device, mistakes)


def stalling(world):
    group = world.group(message_bytes=64, timeout=0.5)
    if world.rank == 0:
        with pytest.raises(tokenyard.PeerError) as caught:
            group.receive(torch.empty(1, device=world.device), 1)
            group.synchronize()
        assert (caught.value.rank, caught.value.cause) == (1, "absent")
    world.barrier()
    with contextlib.suppress(tokenyard.PeerError):  # the other rank may have heard of it
        group.close()


def test_a_receive_names_a_silent_sender(ranks, device):
    ranks.run(2, device, stalling)


def sized(world):
    options = {"message_bytes": 3 << 20, "messages": 2}
    with world.group(**options) as group:
        expected = tokenyard.window_size(world.size, device=world.device, **options)
        assert group.window_bytes == expected > 12 << 20


def test_window_size_counts_the_room_for_messages(ranks, device):
    ranks.run(3, device, sized)


def on_streams(world):
    after, before = neighbours(world)
    with world.group(message_bytes=ROOM) as group:
        side, x = torch.cuda.Stream(), noise(world.rank, ROOM).cuda()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY)
            group.send(x, after)
        del x
        spoilers = [torch.zeros(ROOM, dtype=torch.uint8, device="cuda") for _ in range(4)]
        same(group.receive(spoilers[0], before), noise(before, ROOM))

        x, out = spoilers[1:3]
        graph, _ = capture(world, lambda: group.send_receive(x, after, out, before))
        for turn in range(3):
            x.copy_(noise(turn + world.rank, ROOM))
            graph.replay()
            same(out, noise(turn + before, ROOM))
        group.barrier()


@pytest.mark.cuda
def test_a_dropped_tensor_on_a_side_stream_and_a_graph(ranks):
    ranks.run(3, "cuda", on_streams)
