"""Events. Work on CPU tensors ends before its call returns, so without a GPU they are empty."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _accelerator_getDeviceIndex as current_device

from deep_ep._common.checks import UsageError, require
from tokenyard._drop_in import Event, record_event, uncompiled


def current_raw_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


class EventHandle:
    """The point that the current stream has reached."""

    __slots__ = ("_awaited", "_event")

    @uncompiled
    def __init__(self) -> None:
        self._event = record_event(current_device()) if torch.cuda.is_initialized() else None
        self._awaited = False

    @staticmethod
    def _of(event: Event) -> "EventHandle":
        handle = EventHandle.__new__(EventHandle)
        handle._event, handle._awaited = event, False
        return handle

    @uncompiled
    def current_stream_wait(self) -> None:
        """Makes the current stream, but not the host, wait for that point."""
        self._awaited = True
        self._wait()

    def _wait(self) -> None:
        if self._event is not None:
            self._event.wait(current_device())

    def _wait_unless_awaited(self) -> None:
        """For work that must follow a call, which its caller may not have waited for yet.

        No event may cross the edge of a capture, and by then the caller must have waited.
        """
        if self._event is None or self._awaited:
            return
        if self._event.is_captured() == torch.cuda.is_current_stream_capturing():
            self._event.wait(current_device())


class HoldingEvent(EventHandle):
    """The end of a call that uses tensors of the current stream on another.

    It holds them until the first has waited for it. That is quicker than `record_stream`, and lets
    their memory be reused sooner.
    """

    __slots__ = ("_comm", "_owner", "_tensors")

    def __init__(self, event: Event, tensors: Sequence[Tensor], comm: torch.cuda.Stream) -> None:
        self._event, self._awaited, self._tensors, self._comm = event, False, tensors, comm
        self._owner = comm.device_index, torch._C._cuda_getCurrentRawStream(comm.device_index)

    def _wait(self) -> None:
        assert self._event is not None
        gpu = current_device()
        self._event.wait(gpu)
        if self._owner == (gpu, torch._C._cuda_getCurrentRawStream(gpu)):
            self._tensors = ()

    def __del__(self) -> None:
        for tensor in self._tensors:
            tensor.record_stream(self._comm)


class EventOverlap:
    """What a call returns to wait on. `event` is None unless the call was asynchronous.

    As a context manager it waits at the end of the block, which overlaps the call.
    """

    num_sms: int
    """The budget of a `BucketBuffer`'s call."""

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: tuple[Any, ...] | None = None
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self._hook: Callable[[], Any] | None = None
        self._releases_on_exit = False

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        """The next wait calls this, and returns its result."""
        require(self._hook is None, "this event already has a hook that has not run")
        self._hook = hook_after_wait

    @uncompiled
    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Makes the current stream wait for the call. `release_handle` then drops `event`."""
        if self.event is None:
            raise UsageError("there is no event: the call was not asynchronous")
        self.event._awaited = True
        self.event._wait()
        if release_handle:
            self.event = None
        hook, self._hook = self._hook, None
        return None if hook is None else hook()

    def wait(self) -> Any:
        return self.current_stream_wait()

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._releases_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        releases, self._releases_on_exit = self._releases_on_exit, False
        if self.event is not None:
            self.current_stream_wait(releases)
