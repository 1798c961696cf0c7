"""Which ranks are masked: those that all of a buffer's groups have excluded."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import torch

import tokenyard
from deep_ep._common.checks import check_not_capturing
from deep_ep._common.groups import default_device
from tokenyard._drop_in import DropInGroup

T = TypeVar("T")

_EXCLUDING_CAUSES = ("frozen", "absent", "link")
"""A rank that is blamed for these is excluded, even if it arrives later."""
_IDLE_RECOVERIES = 2
"""A call gives up after this many recoveries that masked nobody, since its ranks must disagree."""


def is_failure(error: BaseException) -> bool:
    return isinstance(error, tokenyard.PeerError) and not isinstance(error, tokenyard.MismatchError)


class Unfinished(Protocol):
    pending: Any
    """None until it is sent, and again once a recovery has dropped it."""

    def send(self) -> None: ...


class Masks:
    def __init__(self, rank: int, ranks: int, control: DropInGroup) -> None:
        self.rank = rank
        self.groups = [control]
        """In the order of their recovery, and then the control group."""
        self.unfinished: list[Unfinished] = []
        """Oldest first."""
        self.masked: set[int] = set()
        self.causes: dict[int, str | None] = {}
        """For each rank that was masked because it had failed."""
        self.ahead: set[tokenyard.Group] = set()
        """Where the last recovery found that this rank had finished a call and another had not."""
        with torch.inference_mode(False):
            self.status = torch.zeros(ranks, dtype=torch.int32, device=default_device())
            self._shown = torch.zeros(
                1, dtype=torch.int32, device="cpu", pin_memory=self.status.is_cuda
            )
        self._is_shown = ctypes.c_int32.from_address(self._shown.data_ptr())
        """A query has run since a failure that is still to be recovered from."""

    @property
    def control(self) -> DropInGroup:
        return self.groups[-1]

    def query(self) -> torch.Tensor:
        """In stream order: the masks, and those that the next recovery is expected to add."""
        found = self.status.clone()
        for group in self.groups:
            if group.device == found.device and self.rank not in self.masked:
                group.show_failure(found, self._shown)
        return found

    def set_masked(self, masked: Iterable[int]) -> None:
        self.masked = set(masked)
        self.causes = {rank: why for rank, why in self.causes.items() if rank in self.masked}
        flags = [rank in self.masked for rank in range(len(self.status))]
        self.status.copy_(torch.tensor(flags, dtype=torch.int32, device="cpu"))

    def check_unmasked(self) -> None:
        if self.rank in self.masked:
            raise tokenyard.PeerError(f"rank {self.rank} is masked", self.rank)

    @contextlib.contextmanager
    def unless_masked(self) -> Iterator[None]:
        """Ends the block quietly if this rank turns out to be masked."""
        try:
            yield
        except tokenyard.PeerError:
            if self.rank not in self.masked:
                raise

    def recover(self, exclude: Iterable[int]) -> None:
        check_not_capturing(self.status.device, "mask a rank", "make a mask call before it")
        masked, stale = self.masked.union(exclude), self.groups
        self.ahead = set()
        try:
            while stale:  # more ranks may fail on the way
                self._recover_each(stale, masked)
                self.ahead.update(group for group in stale if group.calls_ahead)
                stale = [group for group in self.groups if masked.difference(group.excluded)]
        except tokenyard.PeerError as error:
            if error.rank == self.rank:
                self.unfinished.clear()
                self.set_masked({*masked, self.rank})
            raise
        finally:
            self._is_shown.value = 0  # a recovery has waited for all queries
            for call in self.unfinished:
                call.pending = None
        self.set_masked(masked)

    def _recover_each(self, groups: list[DropInGroup], masked: set[int]) -> None:
        """Adds to `masked`. The control group uses no GPU, so it recovers beside the others."""
        control, before = self.control, masked.copy()
        errors: list[Exception] = []

        def recover_control() -> None:
            try:
                if control in groups:
                    control.recover(before)
            except Exception as error:
                errors.append(error)

        # An executor would refuse the work once the main thread has returned.
        aside = threading.Thread(target=recover_control)
        aside.start()
        try:
            for group in groups:
                if group is not control:
                    group.recover(masked)
                    masked.update(group.excluded)
            aside.join()
        except BaseException as error:
            if not isinstance(error, Exception):  # an interrupt, which only this thread gets
                control.abort()
            aside.join()
            raise
        if errors:
            raise errors[0]
        masked.update(control.excluded)

    def retry(self, work: Callable[[], T]) -> T:
        """Repeats `work` until no rank fails in it."""
        idle = 0
        while True:
            self.check_unmasked()
            try:
                return work()
            except tokenyard.PeerError as error:
                if not is_failure(error) or idle == _IDLE_RECOVERIES:
                    raise
                before = self.masked
                self.recover([error.rank] if error.cause in _EXCLUDING_CAUSES else [])
                self.causes |= dict.fromkeys(self.masked - before, error.cause)
                idle += self.masked == before

    def resume(self) -> None:
        """Catches up if a query has shown a failure, since the caller now counts on that mask."""
        if self._is_shown.value:
            self.catch_up()

    def catch_up(self) -> None:
        """Recovers from a failure that no call has waited for, as in a graph."""

        def synchronize() -> None:
            for group in self.groups:
                group.synchronize()

        with self.unless_masked():
            self.retry(synchronize)
