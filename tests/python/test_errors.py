"""Bad input, missing peers and interruptions."""

import contextlib
import functools
import os
import pickle
import signal
import threading

import pytest
import torch

import tokenyard
from ranks import has_a_group
from reference import SMALL, Case, run_experts
from tokenyard import ArgumentError, ArgumentTypeError

TOKENS = [7, 5, 16]
CULPRIT = 1


def failure(group, kind, words, call, *arguments, **options):
    """A GPU may report an error after the call has returned."""
    with pytest.raises(kind, match=words) as caught:
        call(*arguments, **options)
        group.synchronize()
    return caught.value


def fails_everywhere(world, group, call, good, changes, kind, words):
    if world.rank != CULPRIT:
        changes, kind, words = {}, ArgumentError, "rank 1 had bad input"
    assert failure(group, kind, words, call, **good | changes).rank == CULPRIT


def elsewhere(tensor):
    return tensor.to("cpu" if tensor.is_cuda else "meta")


def bad_dispatches(world):
    with world.group(**SMALL) as group, world.group(**SMALL) as other:
        case = Case(world, group, TOKENS)
        x, ids, weights = case.batch
        good = {"x": x, "topk_idx": ids, "topk_weights": weights}
        replay = {"topk_idx": None, "replay": group.dispatch(**good)}
        mistakes = [
            ({"x": [1.0]}, TypeError, "x must be a tensor, but is a <class 'list'>"),
            ({"x": x.double()}, TypeError, "x has dtype torch.float64, but must be bfloat16, "),
            ({"x": elsewhere(x)}, ValueError, "x is on (cpu|meta), but the group is on c"),
            ({"x": x.float().to_sparse()}, TypeError, "dense"),
            ({"x": x[None]}, ValueError, r"x has shape \[1, 5, 64\], but must be \[tokens, hidden"),
            ({"x": x[:, :0]}, ValueError, "x has 0 columns"),
            ({"x": x.repeat(1, 99)}, ValueError, "one token of hidden 6336"),
            ({"topk_idx": None}, TypeError, "exactly one of"),
            ({"topk_idx": ids.float()}, TypeError, "must be an integer dtype"),
            ({"topk_idx": ids > 0}, TypeError, "torch.bool, but must be an integer dtype"),
            ({"topk_idx": ids[1:]}, ValueError, r"\[4, 3\], but must be .* here \[5, any\]"),
            ({"topk_idx": ids.repeat(1, 2)}, ValueError, "6 columns, .* 1 to 3"),
            ({"topk_weights": weights[:, :2]}, ValueError, r"here \[5, 3\]"),
            ({"topk_weights": ids}, TypeError, "topk_weights has dtype torch.int64"),
            ({"layout": "token"}, ValueError, "'token', but must be 'expert' or 'rank'"),
            ({"layout": "rank", "alignment": 2}, ValueError, "need layout 'expert'"),
            ({"alignment": 0}, ValueError, "alignment is 0"),
            ({"num_experts": 11}, ValueError, "num_experts is 11, but must be from 1 to 10"),
            ({"sms": 1.5}, TypeError, "sms must be an integer, but is 1.5"),
            ({"capacity": "most"}, ValueError, "capacity is 'most'"),
            ({"capacity": 2**70}, ValueError, "capacity is 1180"),
            ({"capacity": 9, "out": x.clone()}, ValueError, "capacity is 9, but out has 5 rows"),
            ({"out": x.t().contiguous().t()}, ValueError, "out must be contiguous"),
            ({"out": x.float()}, TypeError, "out has dtype torch.float32, but must be bfloat16"),
            ({"x": x.float(), "cast": "fp8_per_128"}, TypeError, "bfloat16"),
            ({"scale_format": "ue8m0"}, ValueError, "no cast"),
            ({"column_major_scales": True}, ValueError, "need a cast"),
            ({"topk_idx": None, "mask": ids > 0}, ValueError, "needs layout 'rank'"),
            (replay | {"alignment": 2}, ValueError, "a replay has its plan's"),
            (replay | {"replay": other.dispatch(**good)}, ValueError, "another group"),
        ]
        for mistake in mistakes:
            fails_everywhere(world, group, group.dispatch, good, *mistake)
        case.round_trip(group)

        def halves(**arguments):
            pending = group.dispatch_send(**arguments)  # which itself never raises for bad input
            return pending.receive(capacity="worst_case")

        fails_everywhere(world, group, halves, good, *mistakes[1])
        case.round_trip(group)


def test_bad_dispatches(ranks, device):
    ranks.run(3, device, bad_dispatches)


def bad_combines(world):
    with world.group(**SMALL) as group, world.group(**SMALL) as other:
        case = Case(world, group, TOKENS)
        routed = group.dispatch(*case.batch)
        results = run_experts(routed, case.gains)
        good = {"expert_outputs": results, "routed": routed}
        for mistake in [
            ({"expert_outputs": results[1:]}, ArgumentError, r"must be \[rows, hidden\], here"),
            ({"expert_outputs": results.long()}, ArgumentTypeError, "torch.int64"),
            ({"expert_outputs": None}, ArgumentTypeError, "must be a tensor"),
            ({"routed": results}, ArgumentTypeError, "routed must be the result of a dispatch"),
            ({"sum": "mean"}, ArgumentError, "'exact' or 'per_rank'"),
            ({"weights": routed.weights}, ArgumentError, r"\[tokens, top_k\]"),
            ({"bias": case.batch.x.float()}, ArgumentTypeError, "bias has dtype torch.float32"),
            ({"side": case.batch.weights}, ArgumentError, "side has shape"),
            ({"out": (case.batch.x, case.batch.weights)}, ArgumentError, "no side"),
            ({"lost": case.batch.ids[:, 0]}, ArgumentTypeError, "lost has dtype torch.int64"),
            ({"lost": case.batch.ids[1:, 0].int()}, ArgumentError, r"lost has shape \[4\]"),
            ({"buffer": 1}, ArgumentTypeError, "must be a Buffer"),
            ({"buffer": group.create_buffer(1 << 16)}, ArgumentError, "must lie inside"),
            ({"buffer": other.create_buffer(16)}, ArgumentError, "another group"),
        ]:
            fails_everywhere(world, group, group.combine, good, *mistake)
        if world.rank == CULPRIT:
            group.abandon()
        else:
            failure(group, ArgumentError, "rank 1 had bad input", group.combine, **good)
        case.check_sums(group.combine(**good))


def test_bad_combines(ranks, device):
    ranks.run(3, device, bad_combines)


def found_by_the_library(world):
    with world.group(**SMALL) as group:
        case = Case(world, group, TOKENS)
        x, ids, _ = case.batch
        odd = world.rank == CULPRIT
        for capacity in ("exact", "worst_case"):
            wild = torch.full_like(ids, 10) if odd else ids
            error = failure(
                group, ArgumentError, "id 10", group.dispatch, x, wild, capacity=capacity
            )
            assert error.rank == CULPRIT
        narrow = x[:, :8] if odd else x
        assert (
            failure(group, tokenyard.MismatchError, "hidden", group.dispatch, narrow, ids).rank == 1
        )
        if odd:
            too_small = functools.partial(group.dispatch, *case.batch, capacity=2)
            failure(group, tokenyard.CapacityError, "capacity is 2", too_small)
        else:
            case.check_routed(group.dispatch(*case.batch))
        pending = group.dispatch_send(x.repeat(99, 1), ids.repeat(99, 1))
        failure(group, ArgumentError, "a split call has", pending.receive)
        case.round_trip(group)


def test_errors_found_by_the_library(ranks, device):
    ranks.run(3, device, found_by_the_library)


def overflow_in_a_layer(world, backend):
    with world.group(**SMALL, dtype=torch.float32) as group, torch.no_grad():
        x, ids, weights = Case(world, group, [4, 4], dtype=torch.float32).batch
        layer = tokenyard.nn.Experts(group, 8, decode_capacity=12)
        torch.compiler.reset()
        run = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
        even = torch.tensor([0, 9, -1], device=world.device).repeat(4, 1)
        gate, up = (x @ layer.gate_up_proj.to_local()[0].T).chunk(2, 1)
        mine = torch.full_like(even, -1).index_fill_(1, even[0, :1], group.local_experts[0])
        expected = (
            (torch.nn.functional.silu(gate) * up) @ layer.down_proj.to_local()[0].T * weights[:, :1]
        )

        crowded, wild = torch.zeros_like(ids), even + 10 * (world.rank == 0)
        for spoilt, kind in [(crowded, tokenyard.CapacityError), (wild, ArgumentError)]:
            failure(group, ArgumentError if world.rank else kind, None, run, x, spoilt, weights)
            with contextlib.suppress(ArgumentError):
                group.synchronize()  # a GPU reports the dispatch and the combine one by one
            torch.testing.assert_close(run(x, mine, weights), expected)
            group.synchronize()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_layer_works_again_after_an_error_on_one_rank(ranks, device, backend):
    ranks.run(2, device, overflow_in_a_layer, backend)


def overflow_behind_a_router(world):
    def moe(**options):
        torch.manual_seed(0)
        return tokenyard.nn.MoE(group, 8, **options)

    with world.group(**SMALL, dtype=torch.float32) as group:
        tight, roomy = moe(decode_capacity=6), moe()
        x = Case(world, group, [8, 8], dtype=torch.float32).batch.x
        with pytest.raises((tokenyard.CapacityError, ArgumentError)) as failed:
            tight(x[:1].repeat(8 * (world.rank == 0), 1))
            group.synchronize()
        with contextlib.suppress(tokenyard.CapacityError, ArgumentError):
            group.synchronize()  # a GPU reports the dispatch and the combine one by one
        few = x[:1].requires_grad_()
        results = [
            (y := layer(few), *torch.autograd.grad(y.sum(), few)) for layer in (tight, roomy)
        ]
        torch.testing.assert_close(*results)
        return failed.type


def test_a_moe_trains_on_after_a_capacity_error(ranks, device):
    assert tokenyard.CapacityError in ranks.run(2, device, overflow_behind_a_router)


def bad_questions(world):
    with world.group(**SMALL) as group:
        failure(group, ArgumentError, "layout is 'row'", group.worst_case_rows, layout="row")
        failure(group, ArgumentError, "alignment is 0", group.worst_case_rows, alignment=0)
        acquire = group.create_buffer(64).acquire
        failure(group, ArgumentTypeError, "got 4, torch.int8", acquire, 4, torch.int8)
        budget = functools.partial(tokenyard.sm_budget, 8, sms=132, num_experts=8, top_k=2)
        failure(group, ArgumentTypeError, "'fast'", budget, link_gbs="fast")


def test_bad_questions(ranks):
    ranks.run(1, "cpu", bad_questions)


def missing_peer(world):
    with world.group(**SMALL, timeout=0.5) as group:
        batch = Case(world, group, TOKENS).batch
        world.barrier()
        for _ in range(0 if world.rank == 2 else 2):
            assert failure(group, tokenyard.PeerError, "rank 2", group.dispatch, *batch).rank == 2
        world.barrier()


def test_missing_peer(ranks, device):
    ranks.run(3, device, missing_peer)


def interrupted(world, how):
    group = world.group(**SMALL)
    batch = Case(world, group, TOKENS).batch
    stop, kind = {
        "ctrl_c": (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
        "abort": (group.abort, tokenyard.AbortedError),
        "close": (group.close, tokenyard.AbortedError),
        "close_in_handler": (lambda: os.kill(os.getpid(), signal.SIGUSR1), tokenyard.AbortedError),
    }[how]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, lambda *_: group.close())
    if world.rank == 0:
        timer = threading.Timer(0.3, stop)  # it can only fire if the wait releases the GIL
        timer.start()
        with pytest.raises(kind):
            group.dispatch(*batch)
        timer.join()
        with pytest.raises(tokenyard.AbortedError):
            group.dispatch(*batch)
    world.barrier()
    group.close()
    assert not has_a_group()


@pytest.mark.parametrize("how", ["ctrl_c", "abort", "close", "close_in_handler"])
def test_a_wait_can_be_ended(ranks, device, how):
    ranks.run(2, device, interrupted, how)


def shared_by_threads(world):
    def work():
        for _ in range(30):
            case.round_trip(group)
        finished.append(True)

    with world.group(**SMALL) as group:
        case, finished = Case(world, group, TOKENS), []
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(finished) == 3


def test_threads_share_a_group(ranks, device):
    ranks.run(1, device, shared_by_threads)


def test_errors_can_be_pickled():
    kinds = [getattr(tokenyard, name) for name in tokenyard.__all__ if name.endswith("Error")]
    for kind in kinds:
        copy = pickle.loads(pickle.dumps(kind("why", 3)))
        assert isinstance(copy, tokenyard.Error)
        assert (type(copy), str(copy), copy.rank) == (kind, "why", 3)
    assert pickle.loads(pickle.dumps(tokenyard.PeerError("why", 3, "link"))).cause == "link"
