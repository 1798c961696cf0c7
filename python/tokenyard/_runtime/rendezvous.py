"""The all-gather through which ranks exchange addresses."""

import contextlib
import hashlib
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.device_mesh import DeviceMesh

from tokenyard._errors import ArgumentError, ArgumentTypeError, Error, MismatchError, PeerError
from tokenyard._runtime.checks import positive, seconds, some_ranks

Gather = Callable[[bytes], list[bytes]]


class Rendezvous(NamedTuple):
    """Stands in for a process group: the ranks meet through a `torch.distributed` store."""

    store: Store
    rank: int
    ranks: int
    """Of the whole group, with those that do not come."""
    without: Sequence[int] = ()
    """The ranks that do not come, and are excluded. The same on all that do."""


class Bootstrap(NamedTuple):
    """The ranks that take part, by their numbers in the whole group, and how they all-gather."""

    rank: int
    ranks: int
    members: tuple[int, ...]
    all_gather: Gather
    process_group: dist.ProcessGroup | None = None
    mesh: DeviceMesh | None = None

    def gather_joined(self, mine: bytes) -> bytes:
        return b"".join(self.all_gather(mine))

    @contextlib.contextmanager
    def fail_together(self) -> Iterator[None]:
        """Collective: if the block raises on one rank, every rank raises."""
        try:
            yield
        except Exception as error:
            if isinstance(error, PeerError) and not isinstance(error, MismatchError):
                raise  # all ranks get the same one, and the rank that it names may never come
            kind = type(error) if isinstance(error, Error) else Error
            with contextlib.suppress(Error):
                self.all_gather(pickle.dumps((kind, str(error))))
            if isinstance(error, Error):
                error.rank = self.rank
            raise
        for rank, report in zip(self.members, self.all_gather(pickle.dumps(None)), strict=True):
            if failure := pickle.loads(report):
                raise failure[0](f"rank {rank}: {failure[1]}", rank)


class StoreGather:
    """Goes through a process group's key-value store.

    Unlike a collective, that needs no communicator, yields to Ctrl-C, and can name a missing rank.
    """

    def __init__(self, store: Store, rank: int, members: Sequence[int], timeout: float) -> None:
        name = hashlib.sha256(repr(tuple(members)).encode()).hexdigest()[:16]
        self.store = PrefixStore(f"tokenyard/{name}", store)
        self.rank, self.members, self.timeout = rank, members, timeout

    def __call__(self, mine: bytes) -> list[bytes]:
        try:
            return self.gather(mine)
        except dist.DistError as error:
            raise Error(f"the process group's store failed: {error}") from error

    def gather(self, mine: bytes) -> list[bytes]:
        # The counter advances only at the end, so a rank that dies on the way can be replaced.
        number = self.store.add(f"gathers/{self.rank}", 0)
        keys = [f"{number}/from/{rank}" for rank in self.members]
        place = self.members.index(self.rank)
        self.store.set(keys[place], mine)  # type: ignore[arg-type]
        try:
            self.await_all(keys)
        except (PeerError, KeyboardInterrupt):
            # Withdraw, so that the ranks can try again.
            self.store.delete_key(keys[place])
            raise
        everyones = self.store.multi_get(keys)
        self.store.add(f"gathers/{self.rank}", 1)

        # The first rank may be the store's server, so it leaves last, and deletes the keys.
        acks = [f"{number}/read/{rank}" for rank in self.members]
        self.store.set(acks[place], "1")
        if place == 0:
            self.await_all(acks)
            for key in keys + acks:
                self.store.delete_key(key)
        return everyones

    def missing(self, keys: list[str]) -> list[int]:
        return [r for r, key in zip(self.members, keys, strict=True) if not self.store.check([key])]

    def await_all(self, keys: list[str]) -> None:
        start = time.monotonic()
        suspects: list[int] | None = None
        while not self.store.check(keys):
            waited = time.monotonic() - start
            # A rank that times out deletes its key, so note who is missing before any does.
            if suspects is None and waited > self.timeout / 4:
                suspects = self.missing(keys)
            if waited > self.timeout and (missing := self.missing(keys)):
                rank = next((rank for rank in suspects or () if rank in missing), missing[0])
                raise PeerError(
                    f"rank {rank} did not join within the join_timeout of "
                    f"{self.timeout:g} s while rank {self.rank} waited",
                    rank,
                )
            time.sleep(min(0.05, 0.0002 + waited / 8))


def _join_store(place: Rendezvous, timeout: float) -> Bootstrap:
    if not isinstance(place.store, Store):
        raise ArgumentTypeError(f"store must be a torch.distributed.Store, but is {place.store!r}")
    ranks = positive("ranks", place.ranks)
    (rank,) = some_ranks("rank", [place.rank], ranks)
    without = some_ranks("without", place.without, ranks)
    if rank in without:
        raise ArgumentError(f"without names this very rank, {rank}")
    members = tuple(other for other in range(ranks) if other not in without)
    return Bootstrap(rank, ranks, members, StoreGather(place.store, rank, members, timeout))


def _join_torch(group: dist.ProcessGroup, timeout: float) -> Bootstrap:
    rank, ranks = group.rank(), group.size()
    try:
        backend: str = dist.get_backend(group)
    except ValueError:  # it was made by hand, not by torch.distributed
        backend = group.name().lower()
    if "fake" in backend and ranks > 1:
        raise ArgumentError(
            f"process_group is PyTorch's fake one, whose other {ranks - 1} ranks do not exist, but "
            "a group maps every rank's memory; tokenyard.window_size tells how much without one"
        )

    def collective(mine: bytes) -> list[bytes]:
        everyones = [mine] * ranks
        if ranks > 1:
            dist.all_gather_object(everyones, mine, group)
        return everyones

    members = tuple(range(ranks))
    if backend == "mpi" or "fake" in backend:  # these have no store
        return Bootstrap(rank, ranks, members, collective, group)
    gather = StoreGather(group.get_group_store(), rank, members, timeout)
    return Bootstrap(rank, ranks, members, gather, group)


def _join_mesh(mesh: DeviceMesh, timeout: float) -> Bootstrap:
    if mesh.ndim != 1:
        raise ArgumentError(
            f"process_group is a DeviceMesh of shape {list(mesh.shape)}, but must have one "
            'dimension; pass the one that the experts are spread over, such as mesh["ep"]'
        )
    if mesh.get_coordinate() is None:
        raise ArgumentError("this rank is not a member of process_group")
    group = mesh.get_group()
    # A DTensor is sharded in the mesh's order, and experts in the process group's.
    if (ranks := mesh.mesh.tolist()) != dist.get_process_group_ranks(group):
        raise ArgumentError(f"process_group is a DeviceMesh of ranks {ranks}, but they must ascend")
    return _join_torch(group, timeout)._replace(mesh=mesh)


def join(process_group: Any, timeout: float) -> Bootstrap:
    timeout = seconds("join_timeout", timeout)
    if process_group is None:
        if not dist.is_initialized():
            raise ArgumentError(
                "process_group is None, but there is no default group; "
                "call torch.distributed.init_process_group first"
            )
        process_group = dist.group.WORLD
    if isinstance(process_group, Rendezvous):
        return _join_store(process_group, timeout)
    if isinstance(process_group, dist.ProcessGroup):
        return _join_torch(process_group, timeout)
    if isinstance(process_group, DeviceMesh):
        return _join_mesh(process_group, timeout)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and isinstance(process_group, mpi.Intracomm):
        rank, ranks = process_group.Get_rank(), process_group.Get_size()
        return Bootstrap(rank, ranks, tuple(range(ranks)), process_group.allgather)
    if isinstance(process_group, int) and process_group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ArgumentError("this rank is not a member of process_group")
    raise ArgumentTypeError(
        "process_group must be a torch.distributed group, a DeviceMesh, an mpi4py communicator, a "
        f"Rendezvous or None, but is a {type(process_group)}"
    )
