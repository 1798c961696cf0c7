"""Combines that cast their rows, or send them as a GEMM finishes them."""

import threading
import time

import pytest
import torch

import tokenyard
from reference import SMALL, Case, mxfp8, run_experts, same


def casting(world):
    with world.group(**SMALL) as group:
        for tokens in ([7, 0, 16], [40, 3, 90]):
            routed = group.dispatch(*Case(world, group, tokens).batch)
            results = torch.randn(len(routed.rows), 96).bfloat16()
            rounded = mxfp8(results)[2].bfloat16().to(world.device)
            results, expected = results.to(world.device), group.combine(rounded, routed)
            same(group.combine(results, routed, cast="mxfp8"), expected)
            same(group.combine_send(results, routed, cast="mxfp8", lend=True).receive(), expected)

        def step(rows, cast):
            return group.combine(rows, routed, cast=cast)

        leaf = results.requires_grad_()
        (plain,) = torch.autograd.grad(step(leaf, None), leaf, expected)
        for function in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
            y = function(leaf, "mxfp8")
            same(y, expected)
            same(torch.autograd.grad(y, leaf, expected)[0], plain)


def test_casting(ranks, device):
    ranks.run(3, device, casting)


def overlapping(world):
    with world.group(**SMALL) as group:
        case = Case(world, group, [16, 9])
        routed = group.dispatch(*case.batch, expert_stride=24)
        results = run_experts(routed, case.gains)
        outputs = torch.empty_like(results)
        stream = torch.cuda.Stream() if world.device.type == "cuda" else None

        def write(counters, rows):
            time.sleep(0.05)
            for counter in range(len(counters)):
                expert, block = divmod(counter, -(-24 // rows))
                part = slice(24 * expert + block * rows, 24 * expert + min(block * rows + rows, 24))
                outputs[part] = results[part]
                counters[counter] += 5

        for rows, dtype in [(10, torch.int32), (24, torch.uint32)]:
            counters = torch.zeros(5 * -(-24 // rows), dtype=torch.int32, device=world.device)
            write(counters, rows)  # so that its kernels are loaded
            counters.zero_(), outputs.fill_(torch.nan)
            ready = (counters.view(dtype), rows, 5)
            if stream:
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    pending = group.combine_send(outputs, routed, ready=ready, sms=2)
                write(counters, rows)
            else:
                thread = threading.Thread(target=write, args=(counters, rows))
                thread.start()
                pending = group.combine_send(outputs, routed, ready=ready)
                thread.join()
            case.check_sums(pending.receive())


def test_overlapping(ranks, device):
    ranks.run(2, device, overlapping)


def low_counters(world):
    with world.group(**SMALL, timeout=1) as group:
        routed = group.dispatch(*Case(world, group, [16, 16, 16]).batch)
        ready = (torch.ones(64, dtype=torch.int32), 8, 1 + (world.rank == 1))
        with pytest.raises(tokenyard.PeerError, match="waits for its own counters") as raised:
            group.combine_send(routed.rows, routed, ready=ready).receive()
        assert raised.value.rank == 1
        world.meet("told")


def test_all_are_told_whose_counters_are_low(ranks):
    ranks.run(3, "cpu", low_counters)


def refusals(world):
    with world.group(**SMALL) as group:
        case = Case(world, group, [4])
        routed = group.dispatch(*case.batch, expert_stride=12)
        rows, counters = routed.rows, torch.ones(20, dtype=torch.int32, device=world.device)
        for words, outputs, options in [
            ("must be 'mxfp8'", rows, {"cast": "nvfp4"}),
            ("dtype bfloat16", rows.float(), {"cast": "mxfp8"}),
            ("hidden is 48", rows[:, :48], {"cast": "mxfp8"}),
            (r"must be \(counters", rows, {"ready": counters}),
            ("has 20 counters, but the rows need 30", rows, {"ready": (counters, 5, 1)}),
            ("int32 or uint32", rows, {"ready": (counters.long(), 6, 1)}),
            ("must be contiguous", rows[:, :32], {"ready": (counters, 6, 1)}),
            ("not lent", rows, {"ready": (counters, 6, 1), "lend": True}),
            ("sum exact", rows, {"ready": (counters, 6, 1), "sum": "per_rank"}),
        ]:
            with pytest.raises(tokenyard.Error, match=words):
                group.combine_send(outputs, routed, **options).receive()
        case.round_trip(group)


def test_refusals(ranks, device):
    ranks.run(1, device, refusals)
