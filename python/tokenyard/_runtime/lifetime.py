"""When a group's memory is freed.

Freeing it waits for the GPU, which would ruin a graph capture, and tensors of the group's buffers
point into it. So freeing a group that was closed or collected may have to be deferred.
"""

import contextlib
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tokenyard import _native
from tokenyard._errors import AbortedError, ArgumentError, ArgumentTypeError, Error
from tokenyard._runtime import log
from tokenyard._runtime.checks import is_capturing, positive, seconds, word
from tokenyard._runtime.limits import MEMORIES, Limits
from tokenyard._runtime.rendezvous import Bootstrap

_LIKES = (
    torch.int32,
    torch.int64,
    torch.float32,
    torch.float8_e4m3fn,
    torch.uint8,
    torch.float8_e8m0fnu,
)
_TIME_SCALE = 1.0
"""Multiplies the default timeouts. Only tests change it."""

_handles = itertools.count()
_alive: dict[int, _native.Group] = {}
_deferred: list[tuple[_native.Group, torch.device]] = []
_captures: list[torch.device] = []
"""The devices with a capture that the current stream does not show."""


def find(handle: int) -> _native.Group:
    """Operators name their group by a number, since they can take no Python object."""
    try:
        return _alive[handle]
    except KeyError:
        raise AbortedError("the group is closed") from None


def _name(option: str, value: Any) -> str | None:
    if value is None or (isinstance(value, str) and value.isprintable()):
        return value
    raise ArgumentTypeError(f"{option} must be a name, but is {value!r}")


def options(
    device: torch.device,
    timeout: float | None,
    sms: int | None,
    memory: str | None,
    provider: str | None,
    interface: str | None,
) -> tuple[Any, ...]:
    if is_capturing(device):
        raise ArgumentError("cannot create a group during the capture of a graph")
    return (
        device.type == "cuda",
        device.index or 0,
        0.0 if timeout is None else seconds("timeout", timeout),
        _TIME_SCALE,
        0 if sms is None else positive("sms", sms),
        word("window_memory", memory, MEMORIES),
        _name("network_provider", provider),
        _name("network_interface", interface),
    )


def _fast_allocator(device: torch.device) -> tuple[Any, Any, Any]:
    """Inductor's allocator, and two functions that tell the extension whether it may use that."""
    core: Any = torch._C
    guards, is_deterministic = core._dynamo.guards, core._get_deterministic_algorithms
    if device.type == "cuda":
        return guards._empty_strided_cuda, core._cuda_getDevice, is_deterministic
    return guards._empty_strided_cpu, lambda: 0, is_deterministic


@contextlib.contextmanager
def beside_capture(device: torch.device) -> Iterator[None]:
    """For a block that leaves a capturing stream: it frees no group either."""
    _captures.append(device)
    try:
        yield
    finally:
        _captures.remove(device)


def free_deferred() -> None:
    for _ in range(len(_deferred)):
        native, device = _deferred.pop(0)
        # From a signal handler, this thread may itself be inside one of the group's calls.
        if native.refuse_calls() or is_capturing(device) or device in _captures:
            _deferred.append((native, device))
            continue
        try:
            with contextlib.suppress(Error):
                native.finish()
        finally:
            native.destroy()


def _retire(handle: int, device: torch.device) -> None:
    if native := _alive.pop(handle, None):
        _deferred.append((native, device))
        free_deferred()


def _disown() -> None:
    """A forked child shares the windows, and must not use or close its parent's groups."""
    for native in (*_alive.values(), *(native for native, _ in _deferred)):
        native.disown()
    _alive.clear()
    _deferred.clear()


os.register_at_fork(after_in_child=_disown)


class Owner:
    """The group's memory lasts as long as this. The `Group` holds it, as do buffers' tensors."""

    def __init__(
        self,
        bootstrap: Bootstrap,
        joins: bool,
        join_timeout: float,
        device: torch.device,
        limits: Limits,
        options: Any,
    ) -> None:
        free_deferred()
        log.start()
        with torch.inference_mode(False):
            likes = tuple(torch.empty(0, dtype=dtype, device=device) for dtype in _LIKES)
        self.handle = next(_handles)
        self.device, self.rank, self.ranks = device, bootstrap.rank, bootstrap.ranks
        joins = (
            joins or len(bootstrap.members) < bootstrap.ranks
        )  # makes the library expect missing ranks
        joined = (bootstrap.rank, bootstrap.ranks, joins, bootstrap.gather_joined, join_timeout)
        self.native = _alive[self.handle] = _native.Group(
            self.handle, joined, limits, options, likes, _fast_allocator(device)
        )
        self.buffers: weakref.WeakSet[SharedMemory] = weakref.WeakSet()
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._retire = weakref.finalize(self, _retire, self.handle, device)

    def close(self) -> None:
        try:
            ours = self.handle in _alive
            if ours and not self.native.refuse_calls() and not is_capturing(self.device):
                self.native.finish()
        finally:
            for buffer in self.buffers:
                buffer._drop()
            if not self.leases:
                self._retire()


class Lease:
    """Lives as long as any tensor of one buffer or storage."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        owner.leases.add(self)


class SharedMemory:
    """What a buffer and a storage have in common: a collective creation, and a lifetime."""

    nbytes: int
    _handle: object
    _bytes: Tensor | None

    def __init__(
        self, owner: Owner | None, create: str, read: Callable[[], tuple[Any, ...]]
    ) -> None:
        """`create` names the extension's method. `read` checks its arguments, `nbytes` first."""
        if owner is None:
            raise AbortedError("the group is closed")
        self._native, self._device = owner.native, owner.device
        self._rank, self._ranks = owner.rank, owner.ranks
        try:
            request = read()
        except ArgumentError as error:
            error.rank = owner.rank
            with contextlib.suppress(Error):
                getattr(owner.native, create)(None, -1)  # so that no peer waits
            raise
        lease = Lease(owner)
        self._lease, self.nbytes = weakref.ref(lease), request[0]
        with torch.inference_mode(False):
            self._handle, memory = getattr(owner.native, create)(lease, *request)
        self._bytes, self._start = memory, memory.data_ptr()
        owner.buffers.add(self)

    def _inside(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.numel() and not 0 <= tensor.data_ptr() - self._start < self.nbytes:
            raise ArgumentError(f"{name} must lie in the storage: make it with Storage.tensor")
        return tensor

    def close(self) -> None:
        """Waits for this rank's work and frees the memory. Not collective.

        If you still hold one of its tensors, the memory goes with the group instead.
        """
        handle = self._drop()
        if handle is not None and self._lease() is None and not is_capturing(self._device):
            self._native.synchronize()
            self._native.destroy_handle(handle)

    def _drop(self) -> object:
        handle, self._handle, self._bytes = self._handle, None, None
        return handle
