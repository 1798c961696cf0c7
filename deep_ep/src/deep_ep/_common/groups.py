"""The Tokenyard groups behind a buffer.

A buffer learns its shapes only from its calls, so a group is made by the first call that needs it.
That is collective, and so may depend only on what ranks must agree on: never on a token count.
"""

import contextlib
import os
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist

import tokenyard
from deep_ep._common.checks import UsageError, check_not_capturing

STREAM_TOKENS = 512
"""The window for batches of any size, which stream through it."""
TYPICAL_ISLAND = 8
"""V1's size hints are not told the group."""
GRANULE = 2 << 20
JOIN_TIMEOUT = 300.0

T = TypeVar("T")
Route = Literal["direct", "relayed"]


def _unless_set(variable: str, value: T) -> T | None:
    """A framework's user cannot reach these options, so the environment has the last word."""
    return None if os.environ.get(variable) else value


class Limits(NamedTuple):
    hidden: int
    num_experts: int
    top_k: int
    max_tokens: int

    def window_bytes(self, ranks: int, lanes: int, route: Route, island: int | None = None) -> int:
        """With all that the network needs, if islands have `island` ranks."""
        nbytes = tokenyard.window_size(
            ranks,
            device=default_device(),
            lanes=lanes,
            route=_unless_set("TOKENYARD_ROUTE", route),
            island_ranks=island or _unless_set("TOKENYARD_ISLAND_RANKS", TYPICAL_ISLAND),
            **self._asdict(),
        )
        return aligned(nbytes, GRANULE)


def aligned(count: int, alignment: int) -> int:
    return -(-count // alignment) * alignment


def place_in(team: Any) -> tuple[int, int]:
    """The rank and size in a process group or an mpi4py communicator."""
    if hasattr(team, "Get_rank"):
        return team.Get_rank(), team.Get_size()
    return dist.get_rank(team), dist.get_world_size(team)


def experts_of(rank: int, ranks: int, num_experts: int) -> range:
    """Tokenyard's default placement, which is DeepEP's wherever the experts divide evenly."""
    share, larger = divmod(num_experts, ranks)
    first = rank * share + min(rank, larger)
    return range(first, first + share + (rank < larger))


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class Runtime:
    """Groups that end together."""

    def __init__(self) -> None:
        self.made: list[tokenyard.Group] = []
        """An outgrown group stays, for the handles and captured graphs that use it."""
        self.storages: list[tokenyard.Storage] = []
        self._closed = False

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the buffer has been destroyed")

    def close(self) -> None:
        """Closes them all, even if one has an error left to report."""
        self._closed = True
        self.storages.clear()
        with contextlib.ExitStack() as stack:
            while self.made:
                stack.enter_context(self.made.pop())


class TransferGroups(Runtime):
    """Those that move other things than tokens. They are on the GPU, if there is one."""

    def __init__(self, timeout: float, join_timeout: float = JOIN_TIMEOUT) -> None:
        super().__init__()
        self._common: dict[str, Any] = {
            "device": default_device(),
            "timeout": timeout,
            "join_timeout": join_timeout,
        }
        self.meets_to_close: tokenyard.Group | None = None
        """One whose ranks may still need this one when it has made its own last call."""

    def add(self, team: Any, **uses: Any) -> tokenyard.Group:
        self._check_open()
        self.made.append(tokenyard.Group(team, **self._common, **uses))
        return self.made[-1]

    def add_storage(
        self, group: tokenyard.Group, nbytes: int, on_host: bool = False
    ) -> tokenyard.Storage:
        self._check_open()
        self.storages.append(group.create_storage(nbytes, memory="host" if on_host else None))
        return self.storages[-1]

    def drop(self, *groups: tokenyard.Group) -> None:
        with contextlib.ExitStack() as stack:
            for group in groups:
                self.made.remove(stack.enter_context(group))

    def drop_storage(self, storage: tokenyard.Storage) -> None:
        self.storages.remove(storage)
        storage.close()

    def close(self) -> None:
        last, self.meets_to_close = self.meets_to_close, None
        try:
            if last is not None:
                last.barrier()
        finally:
            super().close()


class Groups(Runtime):
    """For each device, a group that is replaced by a larger one when a call outgrows it."""

    def __init__(
        self,
        team: Any,
        lanes: int,
        route: Route,
        timeout: float,
        join_timeout: float = JOIN_TIMEOUT,
    ) -> None:
        super().__init__()
        self._team = team
        self._lanes = lanes
        self._route = _unless_set("TOKENYARD_ROUTE", route)
        self._timeout = timeout
        self._join_timeout = join_timeout
        self._largest: dict[torch.device, tuple[Limits, tokenyard.Group]] = {}

    def covering(self, device: torch.device, needed: Limits) -> tokenyard.Group:
        self._check_open()
        if device in self._largest:
            limits, group = self._largest[device]
            needed = Limits(*map(max, limits, needed))
            if needed == limits:
                return group
        check_not_capturing(device, f"allocate windows for {needed}")
        return self._grow(device, needed)

    def _grow(self, device: torch.device, needed: Limits) -> tokenyard.Group:
        return self.add(self._team, device, needed)

    def add(
        self, team: Any, device: torch.device, needed: Limits, joins: bool = False
    ) -> tokenyard.Group:
        group = tokenyard.Group(
            team,
            joins=joins,
            device=device,
            lanes=self._lanes,
            route=self._route,
            timeout=self._timeout,
            join_timeout=self._join_timeout,
            **needed._asdict(),
        )
        group._guards_weights = False  # DeepEP's combine never applies its dispatch's weights
        self._largest[device] = needed, group
        self.made.append(group)
        return group

    def close(self) -> None:
        self._largest.clear()
        super().close()
