"""Low-latency combine beside a GEMM that is still running, and in FP8."""

import contextlib
import os
import threading
from unittest import mock

import pytest
import torch

from contract import CAP, Traffic, close, same
from test_low_latency_mode import dispatch, finish, make


class Gemm:
    """Writes its results late, and then raises the counters of the blocks that hold rows."""

    def __init__(self, traffic, rows, block, dtype):
        self.results = traffic.run_packed(rows)
        self.output = torch.full_like(self.results, torch.nan)
        firsts = torch.arange(0, rows.shape[1], block)
        raised = 7 * (firsts < torch.tensor(traffic.counts)[:, None]).flatten().int()
        self.raised = raised.to(rows.device)
        self.counters = torch.zeros_like(self.raised)
        self.signal = self.counters.view(dtype)
        self.run()  # loading a kernel later would wait for the combine
        self.output.fill_(torch.nan)
        self.counters.zero_()

    def run(self):
        self.output.copy_(self.results)
        self.counters.copy_(self.raised)

    @contextlib.contextmanager
    def running(self):
        """The block starts before the GEMM has written anything."""
        if self.output.is_cpu:
            timer = threading.Timer(0.05, self.run)
            timer.start()
            yield
            return timer.join()
        main, beside = torch.cuda.current_stream(), torch.cuda.Stream()
        beside.wait_stream(main)
        with torch.cuda.stream(beside):
            torch.cuda._sleep(20_000_000)
            self.run()
        yield
        main.wait_stream(beside)


def overlapped(world):
    buffer, traffic = make(world), Traffic(world)
    rows, counts, handle, _, _ = dispatch(buffer, traffic)

    def combine(x, **options):
        y, *end = buffer.low_latency_combine(x, traffic.ids, traffic.weights, handle, **options)
        finish(*end)
        return y

    wanted = combine(traffic.run_packed(rows), overlap=False, comp_signal=None, num_sms=3)
    close(wanted, traffic.layer())
    gemm = Gemm(traffic, rows, 8, torch.int32)
    hopper = {"packed_recv_count": counts, "comp_signal": gemm.signal, "block_m": 8, "threshold": 7}
    with gemm.running():
        same(combine(gemm.output, overlap=True, return_recv_hook=True, **hopper), wanted)
    for manner in ("return_recv_hook", "async_finish"):
        gemm = Gemm(traffic, rows, world.size * CAP, torch.uint32)
        blackwell = {"src_signals": gemm.signal, "src_signal_expect_value": 7, manner: True}
        with gemm.running():
            same(combine(gemm.output, overlap=True, **blackwell), wanted)
    strided = torch.cat([gemm.output, gemm.output], 1)[:, : rows.shape[1]]
    with pytest.raises(ValueError, match="overlap needs a contiguous x"):
        combine(strided, overlap=True, **blackwell)
    with pytest.raises(RuntimeError, match="one of comp_signal and src_signals"):
        combine(gemm.output, overlap=True)
    same(combine(gemm.results), wanted)


@pytest.mark.parametrize("island", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_rows_leave_as_their_counters_rise(run, island):
    run(overlapped, island=island, size=4)


def in_fp8(world, by_variable):
    with mock.patch.dict(os.environ, TOKENYARD_FP8_COMBINE=str(int(by_variable))):
        buffer, traffic = make(world), Traffic(world)
    rows, _, handle, _, _ = dispatch(buffer, traffic)
    results = buffer.get_next_low_latency_combine_buffer(handle).copy_(traffic.run_packed(rows))

    def combine(**options):
        return buffer.low_latency_combine(results, traffic.ids, traffic.weights, handle, **options)[
            0
        ]

    exact, cast, wanted = combine(use_fp8=False), combine(use_fp8=True), traffic.layer()
    close(exact, wanted)
    assert (cast.cpu() - wanted).norm() <= 0.04 * wanted.norm()
    assert not len(exact) or not exact.any() or not torch.equal(cast, exact)
    same(combine(zero_copy=True), cast if by_variable else exact)


@pytest.mark.parametrize("by_variable", [False, True])
def test_fp8_only_when_asked(run, by_variable):
    run(in_fp8, by_variable, size=4)
