import functools

import pytest
import torch

from contract import impatiently

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
has_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="would use the GPU")
CPU_ONLY = pytest.param("cpu", marks=has_gpu)


def runner(ranks, device):
    def run(function, *arguments, size=8 if device == "cuda" else 4, **keywords):
        return ranks.run(size, device, impatiently, function, *arguments, **keywords)

    return run


@pytest.fixture(params=["cpu", CUDA])
def run(ranks, request):
    """Calls a function on every rank, once with CPU tensors and once on the GPU."""
    return runner(ranks, request.param)


@pytest.fixture(params=[CPU_ONLY, CUDA])
def run_on_default(ranks, request):
    """For what lies on the GPU if there is one."""
    return functools.partial(runner(ranks, request.param), size=4)


@pytest.fixture(params=[CUDA])
def run_on_gpu(ranks, request):
    return runner(ranks, request.param)
