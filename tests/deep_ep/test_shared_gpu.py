"""Ranks that wait on a GPU leave a late one room for cuBLAS, whose kernels run in clusters."""

import time

import pytest
import torch

import deep_ep
from contract import Traffic
from test_call_sequences import check_gradients


def late_gemms(world, tokens):
    """Megatron's V2 back end, with the budget that it asks the buffer for."""
    buffer = deep_ep.ElasticBuffer(
        world.process_group, num_max_tokens_per_rank=tokens, hidden=256, num_gpu_timeout_secs=10
    )
    sms = buffer.get_theoretical_num_sms(32, 4)
    square = torch.ones(4096, 4096, dtype=torch.bfloat16, device=world.device)
    traffic = Traffic(world, [tokens])

    def attend():
        if world.rank == 0:
            time.sleep(0.05)
        assert (square @ square)[0, 0] == 4096

    class Dispatch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weights):
            attend()
            rows, ids, weights, traffic.handle, _ = buffer.dispatch(
                x, traffic.ids, weights, num_experts=32, num_sms=sms
            )
            return rows, ids, weights

        @staticmethod
        def backward(ctx, rows, _ids, weights):
            attend()
            return buffer.combine(rows, traffic.handle, weights.float(), num_sms=sms)[:2]

    class Combine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows):
            attend()
            return buffer.combine(rows, traffic.handle, num_sms=sms)[0]

        @staticmethod
        def backward(ctx, y):
            attend()
            return buffer.dispatch(y, handle=traffic.handle, num_sms=sms)[0]

    check_gradients(traffic, lambda *x: Combine.apply(traffic.run_compact(*Dispatch.apply(*x))))


@pytest.mark.parametrize("tokens", [24, 1100])
def test_a_late_rank_gets_to_run_its_gemms(run_on_gpu, tokens):
    run_on_gpu(late_gemms, tokens, size=4)
