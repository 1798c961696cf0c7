"""Which stream a call runs on, and what PyTorch's allocator must be told of that.

This uses the C functions behind `torch.accelerator`: `torch.cuda` takes several times as long.
"""

from typing import Any

import torch
from torch._C import _accelerator_getDeviceIndex as current_device
from torch._C import _accelerator_getStream as current_stream
from torch._C import _accelerator_setStream as set_stream

from deep_ep._common.checks import expect
from deep_ep._common.events import EventHandle, EventOverlap
from tokenyard._drop_in import record_event

Previous = EventOverlap | EventHandle | None

_HIGHEST_PRIORITY = -100  # PyTorch clamps it to the device's range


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

    def on(self, device: torch.device) -> torch.cuda.Stream | None:
        """None for the CPU."""
        stream = self._streams.get(device)
        if stream is None and device.type == "cuda":
            stream = self._streams[device] = torch.cuda.Stream(device, priority=_HIGHEST_PRIORITY)
        return stream

    def are_idle(self, previous: Previous, asynchronous: bool) -> bool:
        """Whether a call can do without a `Launch`, since it stays in the current stream and has
        nothing to follow."""
        return previous is None and self.latest is None and not (asynchronous or self.handed_out)

    def hand_out(self, device: torch.device) -> torch.cuda.Stream | None:
        self.handed_out |= device.type == "cuda"
        return self.on(device)


STREAMS = CommStreams()
"""V2 has one for the process."""


class Launch:
    """The block in which a call is made: without autograd, and on the stream that it belongs on.

    A call that starts after the current stream, and that the current stream then waits for, simply
    runs there. Going to another stream and back would cost a decode step several microseconds, and
    PyTorch never reuses memory within a CUDA graph once two streams have touched it.
    """

    _caller: torch.Stream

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
        self._after = None if previous is None else event_of(previous)
        self._asynchronous = asynchronous
        leaves = asynchronous or self._after is not None or streams.handed_out
        self._comm = streams.on(device) if leaves and not stays else None
        self.overlap = EventOverlap()

    def __enter__(self) -> "Launch":
        if (comm := self._comm) is not None:
            self._device = current_device()
            gpu = self._gpu = comm.device_index
            self._caller = current_stream(gpu)
            start = record_event(gpu) if self._after is None else self._after._event
            set_stream(comm)  # and its device
            if start is not None:
                start.wait(gpu)
        elif self._streams.latest is not None:
            # Tokenyard orders the calls of one group, but a buffer may have several.
            self._streams.latest._wait_unless_awaited()
            self._streams.latest = None
        self._grad = torch.is_grad_enabled()
        if self._grad:
            torch._C._set_grad_enabled(False)
        return self

    def share(self, *outputs: Any) -> None:
        """Keeps the block's outputs from being reused before the caller's stream has read them."""
        if self._comm is not None:
            for output in outputs:
                if output is not None:
                    output.record_stream(self._caller)

    def borrow(self, tensor: torch.Tensor | None) -> None:
        """Likewise for an input that the block reads. Tokenyard's own calls do this themselves."""
        if self._comm is not None and tensor is not None:
            tensor.record_stream(self._comm)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._grad:
            torch._C._set_grad_enabled(True)
        returns_event = self._asynchronous and failure is None
        if self._comm is None:
            if returns_event:
                self.overlap.event = EventHandle()
            return
        try:
            end = record_event(self._gpu)
        finally:
            set_stream(self._caller)
            if self._device != self._gpu:
                torch.cuda.set_device(self._device)
        if returns_event:
            self.overlap.event = EventHandle._of(end)
        else:
            end.wait(self._gpu)
        self._streams.latest = self.overlap.event
