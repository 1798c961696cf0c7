import sys

import pytest
import torch

from contract import impatiently
from ranks import Pool


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def run_framework(request):
    """Calls `function(world, folder, ...)` on ranks that no other framework has changed."""
    folder, device = request.config.getoption("--frameworks"), request.param
    if not folder or sys.version_info < (3, 11):
        pytest.skip("needs --frameworks, and Python 3.11")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip('would use the GPU; set CUDA_VISIBLE_DEVICES=""')
    pool, folder = Pool(), str(folder.resolve())
    yield lambda function, *arguments, **keywords: pool.run(
        4, device, impatiently, function, folder, *arguments, **keywords
    )
    pool.close()
