"""Runs a function on several gloo ranks, in processes that outlive the test.

Importing torch takes seconds, so one pool serves the whole session:

    def layer(world, tokens):                 # at module level, so that it can be pickled
        with world.group(hidden=64, num_experts=8, top_k=2) as group:
            ...

    def test_layer(ranks, device):
        ranks.run(4, device, layer, tokens=16)    # each rank's return value, in a list
"""

import contextlib
import dataclasses
import datetime
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import tokenyard

# Ranks wait for each other no longer than this, so that one failure ends the rest by itself.
PATIENCE = 60

# Each takes seconds to import, so the fork server does that once for all ranks.
TORCH_MODULES = ["torch", "torch._dynamo", "tokenyard.nn"]
MODEL_MODULES = [
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.trainer",
    "peft",
]


@dataclasses.dataclass
class World:
    rank: int
    size: int
    device: torch.device
    process_group: dist.ProcessGroup
    closing: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

    def group(self, **options):
        options = {"device": self.device, "timeout": 20.0, "join_timeout": PATIENCE} | options
        return tokenyard.Group(self.process_group, **options)

    def barrier(self):
        dist.barrier(self.process_group)

    def meet(self, name, ranks=None):
        """A barrier that is not upset by the death of a rank that has passed it, or is left out."""
        ranks = range(self.size) if ranks is None else ranks
        store = self.process_group.get_group_store()
        store.set(f"{name}/{self.rank}", "here")
        store.wait([f"{name}/{rank}" for rank in ranks], datetime.timedelta(seconds=PATIENCE))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_job(rank, job):
    """The default process group lives for one job, so a failed job leaves nothing in it."""
    folder, size, living, device, function, arguments, keywords = pickle.loads(job)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        device = f"cuda:{torch.cuda.current_device()}"
    # A test module asks for NCCL beside gloo by setting GPU_BACKEND.
    on_gpus = getattr(sys.modules[function.__module__], "GPU_BACKEND", "gloo")
    dist.init_process_group(
        "gloo" if device == "cpu" else on_gpus,
        store=dist.FileStore(f"{folder}/store"),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=PATIENCE),
    )
    try:
        torch.manual_seed(0)
        world = World(rank, size, torch.device(device), dist.group.WORLD)
        with world.closing:
            result = function(world, *arguments, **keywords)
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        if len(living) < size:
            world.meet("end", living)
        else:
            world.barrier()
        return result
    finally:
        dist.destroy_process_group()


def has_a_group():
    return "memfd:tokenyard" in Path("/proc/self/maps").read_text()


def serve(rank, pipe):
    faulthandler.enable()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    # NCCL lets ranks share a GPU only if it takes them for different hosts.
    os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket"}
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would walk through, and so copy, all that the server imported
    with contextlib.suppress(EOFError):
        while True:
            job = pipe.recv_bytes()
            try:
                answer = pickle.dumps((run_job(rank, job), None, 0))
            except BaseException:
                answer = pickle.dumps((None, traceback.format_exc(), time.monotonic()))
            if pickle.loads(answer)[1] or has_a_group():
                # Ranks may be waiting for it, and a later job's `tokenyard status` would list it.
                gc.collect()
            pipe.send_bytes(answer)


class Pool:
    def __init__(self):
        # The server must not start CUDA, or its children cannot. The model libraries may do so.
        with_models = "transformers" in sys.modules and not torch.cuda.is_available()
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(TORCH_MODULES + (MODEL_MODULES if with_models else []))
        self.workers = []

    def start(self, rank):
        ours, theirs = self.context.Pipe()
        process = self.context.Process(target=serve, args=(rank, theirs))
        process.start()
        theirs.close()
        return process, ours

    def run(self, size, device, function, *arguments, deadline=300, dying=(), **keywords):
        """Calls `function(world, ...)` on each rank. Fails with the earliest traceback first.

        The ranks in `dying` must be killed on the way, and return None.
        """
        while len(self.workers) < size:
            self.workers.append(self.start(len(self.workers)))
        pipes = [pipe for _, pipe in self.workers[:size]]
        living = [rank for rank in range(size) if rank not in dying]
        try:
            with tempfile.TemporaryDirectory() as folder:
                job = pickle.dumps((folder, size, living, device, function, arguments, keywords))
                for pipe in pipes:
                    pipe.send_bytes(job)
                end = time.monotonic() + deadline
                answers = [self.hear(rank, end, rank in dying) for rank in range(size)]
        except BaseException:
            self.close()
            raise
        failures = sorted((when, r, text) for r, (_, text, when) in enumerate(answers) if text)
        if failures:
            if any("CUDA error" in text or "capture" in text for _, _, text in failures):
                self.close()  # such a context may be beyond use
            raise AssertionError("\n".join(f"rank {r}: {text}" for _, r, text in failures[:2]))
        return [result for result, _, _ in answers]

    def hear(self, rank, end, dies):
        process, pipe = self.workers[rank]
        assert pipe.poll(max(0, end - time.monotonic())), f"rank {rank} did not finish in time"
        try:
            result, failure, when = pickle.loads(pipe.recv_bytes())
        except (EOFError, ConnectionError):
            process.join(PATIENCE)
            assert dies and process.exitcode == -signal.SIGKILL, f"rank {rank} died"
            self.workers[rank] = self.start(rank)
            return None, None, 0
        return result, failure or ("it has not died" if dies else None), when

    def close(self):
        """Killing a rank in mid-kernel can hang others on its GPU, so each gets time to end."""
        workers, self.workers = self.workers, []
        for _, pipe in workers:
            pipe.close()
        end = time.monotonic() + PATIENCE + 10
        for process, _ in workers:
            process.join(max(0, end - time.monotonic()))
            process.kill()
