"""The Tokenyard groups behind a buffer, and the base class that owns them.

A buffer learns its shapes only from its calls, so a group is made by the first call that needs it.
That is collective, and so may depend only on what ranks must agree on: never on a token count.
"""

import contextlib
import operator
import os
from typing import Any, Literal, NamedTuple, TypeVar

import torch

import tokenyard
from deep_ep._common.capture import outside_capture
from deep_ep._common.checks import UsageError, require
from tokenyard._drop_in import DropInGroup, add_up, diagnose_busiest

STREAM_TOKENS = 512
"""The window for batches of any size, which stream through it."""
MOST_TOP_K = 32
TYPICAL_ISLAND = 8
"""V1's size hints are not told the group."""
GRANULE = 2 << 20
JOIN_TIMEOUT = 300.0

T = TypeVar("T")
Route = Literal["direct", "relayed"]


def _unless_set(variable: str, value: T) -> T | None:
    """A framework's user cannot reach these options, so a variable overrides them."""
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
    """Groups that are closed together."""

    def __init__(self) -> None:
        self.made: list[DropInGroup] = []
        """A replaced group stays open, for the handles and captured graphs that use it."""
        self.storages: list[tokenyard.Storage] = []
        self.asleep = False
        """The buffer is, even if none of these groups has been made yet."""
        self._closed = False

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the buffer has been destroyed")

    def check_awake(self) -> None:
        self._check_open()
        asleep = self.asleep or any(group.asleep for group in self.made)
        require(not asleep, "the buffer is asleep: call wake")

    def close(self) -> None:
        """Closes them all, even if one has an error left to report."""
        self._closed = True
        self.storages.clear()
        with contextlib.ExitStack() as stack:
            while self.made:
                stack.enter_context(self.made.pop())


class TransferGroups(Runtime):
    """Groups for all but dispatch and combine. They are on the GPU, if there is one."""

    def __init__(self, timeout: float | None, join_timeout: float = JOIN_TIMEOUT) -> None:
        super().__init__()
        self._common: dict[str, Any] = {
            "device": default_device(),
            "timeout": timeout,
            "join_timeout": join_timeout,
        }
        self.barrier_on_close: tokenyard.Group | None = None
        """A group whose peers may still need this rank after its own last call."""

    def add(self, peers: Any, **uses: Any) -> tokenyard.Group:
        self.check_awake()
        self.made.append(DropInGroup(peers, **self._common, **uses))
        return self.made[-1]

    def add_storage(
        self, group: tokenyard.Group, nbytes: int, on_host: bool = False
    ) -> tokenyard.Storage:
        self.check_awake()
        self.storages.append(group.create_storage(nbytes, memory="host" if on_host else None))
        return self.storages[-1]

    def drop(self, *groups: Any) -> None:
        with contextlib.ExitStack() as stack:
            for group in groups:
                self.made.remove(stack.enter_context(group))

    def drop_storage(self, storage: tokenyard.Storage) -> None:
        self.storages.remove(storage)
        storage.close()

    def close(self) -> None:
        last, self.barrier_on_close = self.barrier_on_close, None
        try:
            if last is not None and not last.asleep:
                last.barrier()
        finally:
            super().close()


class Groups(Runtime):
    """For each device, a group that is replaced by a larger one when a call outgrows it."""

    def __init__(
        self,
        peers: Any,
        lanes: int,
        route: Route,
        timeout: float | None,
        join_timeout: float = JOIN_TIMEOUT,
    ) -> None:
        super().__init__()
        self._peers = peers
        self._lanes = lanes
        self._route = _unless_set("TOKENYARD_ROUTE", route)
        self._timeout = timeout
        self._join_timeout = join_timeout
        self._largest: dict[torch.device, tuple[Limits, DropInGroup]] = {}

    def at_least(self, device: torch.device, needed: Limits) -> DropInGroup:
        self._check_open()
        if device in self._largest:
            limits, group = self._largest[device]
            if all(map(operator.le, needed, limits)):
                return group
            needed = Limits(*map(max, limits, needed))
        self.check_awake()
        with outside_capture(device):
            return self._grow(device, needed)

    def _grow(self, device: torch.device, needed: Limits) -> DropInGroup:
        return self.add(self._peers, device, needed)

    def add(
        self, peers: Any, device: torch.device, needed: Limits, joins: bool = False
    ) -> DropInGroup:
        group = DropInGroup(
            peers,
            joins=joins,
            device=device,
            lanes=self._lanes,
            route=self._route,
            timeout=self._timeout,
            join_timeout=self._join_timeout,
            **needed._asdict(),
        )
        self._largest[device] = needed, group
        self.made.append(group)
        return group

    def close(self) -> None:
        self._largest.clear()
        super().close()


class BufferBase:
    """Garbage collection frees a buffer, once its handles have gone too. So does `destroy`."""

    def __init__(self, explicitly_destroy: bool = False) -> None:
        self.explicitly_destroy = explicitly_destroy
        self.runtime: tuple[Runtime, ...] | None = ()
        """Opaque, and None after `destroy`."""

    @property
    def main_context(self) -> object:
        """Opaque, and None after `destroy`."""
        return self.runtime

    def _drop_tensors(self) -> None:
        """Drops the buffer's own tensors of its storage, which would keep the memory."""

    def destroy(self) -> None:
        """Waits for this rank's calls, and frees the buffer's memory. Repeatable."""
        require(self.explicitly_destroy, "destroy needs a buffer made with explicitly_destroy=True")
        runtime, self.runtime = self.runtime, None
        self._drop_tensors()
        with contextlib.ExitStack() as stack:
            for groups in runtime or ():
                stack.callback(groups.close)

    def _sleepers(self) -> list[DropInGroup]:
        require(self.runtime is not None, "the buffer has been destroyed")
        return [group for groups in self.runtime or () for group in groups.made]

    def sleep(self) -> None:
        """Collective: gives the windows' memory back until `wake`. Graphs and handles stay valid.

        DeepEP has neither method; see `tokenyard.Group.sleep`.
        """
        for group in self._sleepers():
            group.sleep()
        for groups in self.runtime or ():
            groups.asleep = True

    def wake(self) -> None:
        """Collective. If a rank lacks the memory, all raise, and may try again."""
        for group in self._sleepers():
            group.wake()
        for groups in self.runtime or ():
            groups.asleep = False

    def print_memory_usage(self) -> None:
        """Prints the windows and the storage that this rank has allocated so far."""
        made = [group for groups in self.runtime or () for group in groups.made]
        total = sum(group.window_bytes for group in made)
        print(f"{type(self).__name__}: {total / 2**20:.0f} MiB of windows")
        for group in made:
            print(f"  {group.window_bytes / 2**20:.0f} MiB for {group}")
        for storage in (storage for groups in self.runtime or () for storage in groups.storages):
            print(f"  and {storage.nbytes / 2**20:.0f} MiB of storage")


class ObservedBuffer(BufferBase):
    """A buffer that dispatches. DeepEP has neither of these methods."""

    def _observe(self, ranks: int, *pools: Groups) -> None:
        self._observed, self._observed_ranks = pools, ranks

    def _made(self) -> list[DropInGroup]:
        require(self.runtime is not None, "the buffer has been destroyed")
        return [group for groups in self._observed for group in groups.made]

    def metrics(self) -> tokenyard.Metrics:
        """`tokenyard.Group.metrics`, of all modes together. Any thread may call it."""
        return add_up([group.metrics() for group in self._made()], self._observed_ranks)

    def diagnose(self, *, reset: bool = True) -> tokenyard.Diagnosis:
        """Collective: finds what slows the ranks down, as `tokenyard.Group.diagnose` does.

        It covers the mode with the most calls since that was last diagnosed.
        """
        groups = self._made()
        require(bool(groups), "there is nothing to diagnose before the first dispatch")
        return diagnose_busiest(groups, reset)
