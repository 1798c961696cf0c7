"""What needs no ranks: names, signatures, events and size hints. Also MPI, and the benchmark."""

import importlib
import inspect
import json
import os
import pathlib
import shutil
import subprocess
import sys
import types

import pytest

import deep_ep
import tokenyard

HERE = pathlib.Path(__file__).parent

PATHS = {
    "deep_ep": """Buffer Config EventOverlap EventHandle ElasticBuffer EPBuffer EPHandle BufferBase
        topk_idx_t get_physical_domain_size get_logical_domain_size get_num_allocation_alignment
        get_num_rdma_alignment get_num_tma_alignment destroy_all_managed_nccl_comm
        BucketBuffer BucketSession BufferAllocator EngramBuffer PPBuffer""",
    "deep_ep.hybrid_ep_buffer": "HybridEPBuffer indices_to_map",
    "hybrid_ep_cpp": "HybridEpConfigInstance",
    "deep_ep_cpp": "Config EventHandle",
    "deep_ep._C": "Config EventHandle",
    "deep_ep.buffer": "Buffer",
    "deep_ep.buffers.allocator": "BufferAllocator",
    "deep_ep.buffers.bucket": "BucketBuffer BucketSession",
    "deep_ep.buffers.engram": "EngramBuffer",
    "deep_ep.buffers.pp": "PPBuffer",
    "deep_ep.buffers.base": "BufferBase",
    "deep_ep.buffers.legacy": "Buffer",
    "deep_ep.buffers.elastic": "ElasticBuffer EPHandle",
    "deep_ep.buffers.ep": "EPBuffer EPHandle",
    "deep_ep.comm": """barrier get_comm_stream get_physical_domain_size get_logical_domain_size
        destroy_all_managed_nccl_comm""",
    "deep_ep.utils": "EventHandle EventOverlap check_nvlink_connections",
    "deep_ep.utils.event": "EventHandle EventOverlap",
    "deep_ep.utils.envs": "get_physical_domain_size get_logical_domain_size",
}


@pytest.mark.parametrize("path", PATHS)
def test_import_paths(path):
    for name in PATHS[path].split():
        found = getattr(importlib.import_module(path), name)
        assert found is getattr(deep_ep, name, found)


def test_both_distributions_have_one_version():
    project = (HERE.parents[1] / "deep_ep/pyproject.toml").read_text()
    assert f'version = "{tokenyard.__version__}"' in project
    assert f'"tokenyard=={tokenyard.__version__}"' in project


@pytest.mark.parametrize("name", ["dispatch", "combine"])
def test_v25_drops_one_argument_and_appends_another(name):
    old, new = (
        list(inspect.signature(getattr(kind, name)).parameters)
        for kind in (deep_ep.ElasticBuffer, deep_ep.EPBuffer)
    )
    old.remove("previous_event_before_epilogue")
    assert new == [*old, "defer_epilogue"]


def test_events():
    with pytest.raises(AssertionError, match="no event"):
        deep_ep.EventOverlap().current_stream_wait()
    with deep_ep.EventOverlap(extra_tensors=(1,)) as empty:
        assert (empty.event, empty.extra_tensors) == (None, (1,))

    event, calls = deep_ep.Buffer.capture(), []
    event.register_hook_after_wait(lambda: calls.append(1) or "result")
    assert (event.wait(), event.current_stream_wait(), calls) == ("result", None, [1])
    event.register_hook_after_wait(lambda: calls.append(2))
    with event(release_handle=True):
        assert calls == [1] and isinstance(event.event, deep_ep.EventHandle)
    assert calls == [1, 2] and event.event is None


def test_v1_size_hints_are_small_and_aligned():
    hints = [deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, e) for e in (256, 1024)]
    hints += [
        deep_ep.Buffer.get_dispatch_config(ranks).get_nvl_buffer_size_hint(2 * 7168, ranks)
        for ranks in (3, 8)
    ]
    assert all(0 < hint <= 64 << 20 and hint % 128 == 0 for hint in hints)
    assert deep_ep.Config().get_rdma_buffer_size_hint(2 * 7168, 8) == 0


@pytest.mark.parametrize("ranks", [9, 16, 256])
def test_v1_size_hints_count_the_network_beyond_eight_ranks(ranks):
    config = deep_ep.Buffer.get_dispatch_config(ranks)
    network = config.get_rdma_buffer_size_hint(2 * 7168, ranks)
    assert network > 0 and network % 128 == 0
    assert network + config.get_nvl_buffer_size_hint(2 * 7168, ranks) < 10**9


def test_what_is_missing_is_refused():
    with pytest.raises(ValueError, match="group"):
        deep_ep.Buffer(None)
    communicator = types.SimpleNamespace(Get_rank=lambda: 0, Get_size=lambda: 1)
    with pytest.raises(NotImplementedError, match="enable_shrink over MPI"):
        deep_ep.Buffer(None, comm=communicator, enable_shrink=True)


def test_unknown_bandwidths_never_divide():
    budget = tokenyard.sm_budget(16, hosts=2, sms=132, num_experts=256, top_k=8)
    assert budget.sms == 132 and "unknown" in budget.reason


OVER_MPI = """
import os, types, torch, deep_ep
from mpi4py.MPI import COMM_WORLD as comm
from contract import Traffic
from test_normal_mode import check_round

world = types.SimpleNamespace(rank=comm.rank, size=2, island=2, device=torch.device("cpu"))
check_round(deep_ep.Buffer(None, comm=comm), Traffic(world))

os.environ["TOKENYARD_ISLAND_RANKS"] = "1"
if not torch.cuda.is_available():
    buffer = deep_ep.EPBuffer(comm, 2 << 20, lb_allocation_plan_or_num_bytes=4)
    own, mapping = torch.tensor([[comm.rank + 1.0]]), torch.zeros(1, 1, dtype=torch.int32)
    buffer.lb_prefetch_weights(buffer.lb_storage.view(1, 4), own, mapping).wait()
    assert buffer.lb_storage.view(torch.float32).item() == comm.rank + 1
print("right")
"""


@pytest.mark.skipif(
    not (importlib.util.find_spec("mpi4py") and shutil.which("mpirun")), reason="needs MPI"
)
def test_an_mpi_communicator_serves_as_the_group():
    flags = "--allow-run-as-root --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo"
    command = ["mpirun", *flags.split(), "-n", "2", sys.executable, "-c", OVER_MPI]
    assert subprocess.check_output(command, cwd=HERE, text=True, timeout=180).count("right") == 2


@pytest.mark.slow
def test_benchmark():
    flags = (
        "--device cpu --ranks 2 --hidden 256 --decode 4 --prefill 64 --repeats 1 --native --json"
    )
    command = [sys.executable, HERE.parents[1] / "benchmarks/drop_in.py", *flags.split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    cases = json.loads(subprocess.check_output(command, env=environment, timeout=300))["us"]
    assert len(cases) > 8 and all(min(c["deep_ep"], c["tokenyard"]) > 0 for c in cases.values())
