import functools
import pathlib
import sys

import pytest
import torch

sys.path.append(str(pathlib.Path(__file__).parents[1] / "python"))

from contract import impatiently
from ranks import Pool

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])
has_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="would use the GPU")
CPU_ONLY = pytest.param("cpu", marks=has_gpu)


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.close()


def runner(pool, device):
    def run(function, *arguments, size=8 if device == "cuda" else 4, **keywords):
        return pool.run(size, device, impatiently, function, *arguments, **keywords)

    return run


@pytest.fixture(params=["cpu", CUDA])
def run(pool, request):
    """Calls a function on every rank, once with CPU tensors and once on the GPU."""
    return runner(pool, request.param)


@pytest.fixture(params=[CPU_ONLY, CUDA])
def run_on_default(pool, request):
    """For what lies on the GPU if there is one."""
    return functools.partial(runner(pool, request.param), size=4)


@pytest.fixture(params=[CUDA])
def run_on_gpu(pool, request):
    return runner(pool, request.param)
