"""Joining a group, and leaving it."""

import gc
import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import tokenyard
from ranks import World
from reference import SMALL, Case, run_experts

TOKENS = [7, 5, 16, 0]


def subgroups(world):
    odd, even = dist.new_group([1, 3]), dist.new_group([0, 2])
    with pytest.raises(tokenyard.ArgumentError, match="not a member"):
        tokenyard.Group(even if world.rank % 2 else odd, **SMALL, device=world.device)
    with tokenyard.Group(**SMALL, device=world.device) as everyone:
        assert (everyone.rank, everyone.ranks) == (world.rank, 4)
        assert everyone.process_group is dist.group.WORLD
        Case(world, everyone, TOKENS).round_trip(everyone)
    world.process_group = odd if world.rank % 2 else even
    world.rank, world.size = world.rank // 2, 2
    with world.group(**SMALL, sms=8) as half:  # the halves may share a GPU
        Case(world, half, TOKENS).round_trip(half)


def test_default_group_and_subgroups(ranks, device):
    ranks.run(4, device, subgroups)


def meshes(world):
    def create(mesh):
        return tokenyard.Group(mesh, **SMALL, device=world.device, sms=8)

    store, rank = world.process_group.get_group_store(), world.rank
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "dp"))
    with pytest.raises(tokenyard.ArgumentError, match=r"shape \[2, 2\], but must have one"):
        create(grid)
    with pytest.raises(tokenyard.ArgumentError, match="not a member" if rank > 1 else r"\[1, 0\]"):
        create(DeviceMesh("cpu", [1, 0]))

    mesh, world.rank, world.size = grid["ep"], rank // 2, 2
    with create(mesh) as group:
        assert (group.rank, group.ranks) == (world.rank, 2)
        assert group.process_group is mesh.get_group() and group._mesh is mesh
        Case(world, group, TOKENS).round_trip(group)
        group.admit(tokenyard.Rendezvous(dist.PrefixStore(str(rank % 2), store), group.rank, 2))
        assert group.process_group is None and group._mesh is None
        group.admit(mesh)
        assert group.process_group is mesh.get_group() and group._mesh is mesh
        Case(world, group, TOKENS).round_trip(group)


def test_a_device_mesh_serves_as_a_group(ranks, device):
    ranks.run(4, device, meshes)


def test_the_fake_process_group():
    dist.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
    try:
        with pytest.raises(tokenyard.ArgumentError, match="fake one, whose other 3 ranks"):
            tokenyard.Group(**SMALL, device="cpu")
        with tokenyard.Group(dist.new_group([1]), **SMALL, device="cpu") as alone:
            Case(World(0, 1, "cpu", None), alone, TOKENS).round_trip(alone)
    finally:
        dist.destroy_process_group()


def without_collectives(world):
    """Any collective would fail on a group with no backend, so none can make a communicator."""
    store = dist.PrefixStore("bare", world.process_group.get_group_store())
    bare = dist.ProcessGroup(store, world.rank, world.size)
    groups = [bare] + ([dist.new_group(backend="nccl")] if world.device.type == "cuda" else [])
    for process_group in groups:
        with tokenyard.Group(process_group, **SMALL, device=world.device) as group:
            Case(world, group, TOKENS).round_trip(group)


def test_only_the_store_is_used(ranks, device):
    ranks.run(2, device, without_collectives)


def bad_options(world):
    for option, kind, words in [
        ({"hidden": "64"}, TypeError, "hidden must be an integer, but is '64'"),
        ({"hidden": 65}, tokenyard.MismatchError, "hidden"),
        ({"top_k": 33}, ValueError, "33"),
        ({"max_tokens": 0}, ValueError, "max_tokens is 0"),
        ({"timeout": 0}, ValueError, "timeout is 0"),
        ({"dtype": torch.int32}, TypeError, "torch.int32"),
        ({"device": "meta"}, ValueError, "'meta'"),
        ({"device": "cuda:99"}, tokenyard.UnavailableError, "GPU"),
        ({"placement": [0]}, ValueError, "1 entries for 10 experts"),
        ({"placement": [7] * 10}, ValueError, "rank 7"),
        ({"window_memory": "disk"}, ValueError, "'disk'"),
    ]:
        with pytest.raises(kind, match=words) as caught:
            world.group(**SMALL | (option if world.rank == 1 else {}))
        assert caught.value.rank == 1
    nbytes, words = (-1, "nbytes is -1") if world.rank == 1 else (64, "rank 1 had a bad nbytes")
    with world.group(**SMALL) as group:
        with pytest.raises(ValueError, match=words) as caught:
            group.create_buffer(nbytes)
        assert caught.value.rank == 1
        assert group.create_buffer(64).nbytes == 64


def test_bad_options_fail_every_rank(ranks):
    ranks.run(3, "cpu", bad_options)


def late_rank(world):
    if world.rank != 1:
        with pytest.raises(tokenyard.PeerError, match="rank 1 did not join") as caught:
            world.group(**SMALL, join_timeout=0.3)
        assert caught.value.rank == 1
    world.barrier()
    with world.group(**SMALL) as group:
        Case(world, group, TOKENS).round_trip(group)


def test_a_rank_that_does_not_join(ranks):
    ranks.run(2, "cpu", late_rank)


def test_what_is_not_a_process_group():
    with pytest.raises(tokenyard.ArgumentError, match="init_process_group"):
        tokenyard.Group(**SMALL, device="cpu")
    with pytest.raises(TypeError, match="mpi4py"):
        tokenyard.Group("world", **SMALL, device="cpu")


def under_other_defaults(world):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.inference_mode():
            group = world.group(**SMALL)
    finally:
        torch.set_default_dtype(torch.float32)
    with group:
        case = Case(world, group, TOKENS)
        case.batch.x.requires_grad_()
        case.round_trip(group)


def test_creation_under_other_defaults(ranks, device):
    ranks.run(2, device, under_other_defaults)


def windows():
    return pathlib.Path("/proc/self/maps").read_text().count("memfd:")


def endings(world):
    gc.collect()
    before = windows()
    for ending in ("close", "collect"):
        group = world.group(**SMALL)
        case = Case(world, group, TOKENS)
        routed = group.dispatch(*case.batch)
        y = group.combine(run_experts(routed, case.gains), routed)
        if ending == "close":
            group.close()
            group.close()
            assert group.closed
            for call in (lambda g=group, r=routed: g.combine(r.rows, r), group.check):
                with pytest.raises(tokenyard.AbortedError, match="closed"):
                    call()
        del group
        case.check_sums(y)
        assert world.device.type == "cuda" or windows() == before


def test_ending_lets_queued_calls_finish(ranks, device):
    ranks.run(3, device, endings)


def references(world):
    with world.group(**SMALL) as group:
        x, ids, weights = Case(world, group, TOKENS).batch
        counts = [sys.getrefcount(item) for item in (x, ids, weights)]
        routed = group.dispatch_send(x, ids, weights).receive()
        y = group.combine(routed.rows, routed)
        with pytest.raises(tokenyard.ArgumentError):
            group.dispatch(x, ids, weights, sms=0)
        results = [weakref.ref(routed.rows), weakref.ref(y)]
        del routed, y
        assert [result() for result in results] == [None, None]
        assert [sys.getrefcount(item) for item in (x, ids, weights)] == counts

        lent = x.clone()
        pending, lent = group.dispatch_send(lent, ids, lend=True), weakref.ref(lent)
        assert lent() is not None
        with pytest.warns(RuntimeWarning, match="never received"):
            del pending
        assert lent() is None


def test_calls_keep_what_they_need_and_no_more(ranks, device):
    ranks.run(1, device, references)


def forked(world):
    with world.group(**SMALL) as group:
        case = Case(world, group, TOKENS)
        if (child := os.fork()) == 0:
            try:
                group.abort()
                group.dispatch(*case.batch)
            except tokenyard.AbortedError:
                group.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        world.barrier()
        case.round_trip(group)


def test_a_forked_child_leaves_the_group_alone(ranks):
    ranks.run(2, "cpu", forked)


def loading(world, **options):
    """Workers come and go in each epoch, and none passes for a rank that has exited."""
    with world.group(**SMALL, **options) as group:
        case = Case(world, group, TOKENS)
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=1, multiprocessing_context="fork"
        )
        for _ in range(2):
            for _ in loader:
                case.round_trip(group)
        time.sleep(0.3 * world.rank)  # so that rank 0 waits, and its monitor ticks
        case.round_trip(group)


def test_a_data_loader_may_fork_its_workers(ranks, device):
    ranks.run(2, device, loading)


OVER_MPI = """
import types, tokenyard
from mpi4py import MPI
from reference import SMALL, Case

comm = MPI.COMM_WORLD
group = tokenyard.Group(comm, **SMALL, device="cpu")
Case(types.SimpleNamespace(rank=comm.rank, size=2, device="cpu"), group, [3, 40]).round_trip(group)
print("right", flush=True)
"""


@pytest.mark.skipif(
    not (importlib.util.find_spec("mpi4py") and shutil.which("mpirun")), reason="needs MPI"
)
def test_mpi():
    """It also leaves its group open, for the interpreter's exit."""
    local = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    launch = ["mpirun", "--allow-run-as-root", "--oversubscribe", *local, "-n", "2"]
    folder = pathlib.Path(__file__).parent
    command = [*launch, sys.executable, "-c", OVER_MPI]
    output = subprocess.check_output(command, cwd=folder, text=True, timeout=180)
    assert output.count("right") == 2
