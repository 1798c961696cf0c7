"""Which stream a call runs on, and what that asks of PyTorch's allocator."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from deep_ep._common.checks import expect
from deep_ep.utils.event import EventHandle, EventOverlap

Previous = EventOverlap | EventHandle | None

_HIGHEST_PRIORITY = -100  # PyTorch clamps it to the device's range


class Memory(Protocol):
    def record_stream(self, stream: torch.cuda.Stream, /) -> None: ...


def event_of(previous: Previous) -> EventHandle | None:
    event = previous.event if isinstance(previous, EventOverlap) else previous
    return None if event is None else expect("previous_event", event, EventHandle)


class CommStreams:
    """A communication stream for each GPU, made when it is first needed."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self.handed_out = False
        """The caller may then queue work of its own there, and count on the order."""
        self.latest: EventHandle | None = None
        """The end of the last asynchronous call."""

    def on(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=_HIGHEST_PRIORITY)
        return self._streams[device]

    def hand_out(self, device: torch.device) -> torch.cuda.Stream | None:
        if device.type != "cuda":
            return None
        self.handed_out = True
        return self.on(device)


STREAMS = CommStreams()
"""V2 has one for the process."""


class Launch:
    """The block in which a call is made: without autograd, and on the stream that it belongs on.

    A call that starts after the current stream, and that the current stream then waits for, simply
    runs there. Going to another stream and back would cost a decode step several microseconds, and
    PyTorch never reuses memory within a CUDA graph once two streams have touched it.
    """

    _caller: torch.cuda.Stream

    def __init__(
        self,
        streams: CommStreams,
        device: torch.device,
        previous: Previous = None,
        asynchronous: bool = False,
        stays: bool = False,
    ) -> None:
        """With `stays`, even an asynchronous call runs on the current stream."""
        self._streams = streams
        self._after = event_of(previous)
        self._asynchronous = asynchronous
        leaves = asynchronous or self._after is not None or streams.handed_out
        self._comm = streams.on(device) if leaves and not stays and device.type == "cuda" else None
        self.overlap = EventOverlap()

    def __enter__(self) -> "Launch":
        if self._comm is not None:
            self._caller = torch.cuda.current_stream(self._comm.device)
            if self._after is None:
                self._comm.wait_stream(self._caller)
            self._switch: AbstractContextManager[Any] = torch.cuda.stream(self._comm)
            self._switch.__enter__()
            if self._after is not None:
                self._after._hold_back()
        elif self._streams.latest is not None:
            # Tokenyard orders the calls of one group, but a buffer may have several.
            self._streams.latest._hold_back_unless_awaited()
            self._streams.latest = None
        self._grad = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        return self

    def share(self, *memories: Memory | None) -> None:
        """Keeps memory that both streams touch from being reused before both have finished.

        That is every output, and every input that is read other than by Tokenyard.
        """
        if self._comm is not None:
            for memory in memories:
                if memory is not None:
                    memory.record_stream(self._comm)
                    memory.record_stream(self._caller)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        torch.set_grad_enabled(self._grad)
        hands_over = self._asynchronous and failure is None
        try:
            if hands_over:
                self.overlap.event = EventHandle()
        finally:
            if self._comm is not None:
                self._switch.__exit__(None, None, None)
        if self._comm is None:
            return
        self._streams.latest = self.overlap.event
        if not hands_over:
            self._caller.wait_stream(self._comm)
