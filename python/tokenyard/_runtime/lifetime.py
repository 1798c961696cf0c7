"""When a group's memory is freed.

Freeing it waits for the GPU, which would ruin a graph capture, and tensors of the group's buffers
point into it. So a group that is closed, or collected, may have to linger.
"""

import contextlib
import itertools
import os
import weakref
from typing import TYPE_CHECKING, Any

import torch

from tokenyard import _native
from tokenyard._errors import AbortedError, ArgumentError, ArgumentTypeError, Error
from tokenyard._runtime.limits import MEMORIES, Limits, positive, seconds, word
from tokenyard._runtime.rendezvous import Team

if TYPE_CHECKING:
    from tokenyard._runtime.buffer import Buffer
    from tokenyard._transfers.storage import Storage

Options = tuple[bool, int, float, int, int, str | None, str | None]

_LIKES = (torch.int32, torch.int64, torch.float32, torch.float8_e4m3fn)

_handles = itertools.count()
_alive: dict[int, _native.Group] = {}
_lingering: list[tuple[_native.Group, torch.device]] = []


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
    timeout: float,
    sms: int | None,
    memory: str | None,
    provider: str | None,
    interface: str | None,
) -> Options:
    if is_capturing(device):
        raise ArgumentError("cannot create a group during the capture of a graph")
    return (
        device.type == "cuda",
        device.index or 0,
        seconds("timeout", timeout),
        0 if sms is None else positive("sms", sms),
        word("window_memory", memory, MEMORIES),
        _name("network_provider", provider),
        _name("network_interface", interface),
    )


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _shortcut(device: torch.device) -> tuple[Any, Any, Any]:
    """Inductor's allocator, and the two questions that say when the extension may use it."""
    core: Any = torch._C
    guards, is_deterministic = core._dynamo.guards, core._get_deterministic_algorithms
    if device.type == "cuda":
        return guards._empty_strided_cuda, core._cuda_getDevice, is_deterministic
    return guards._empty_strided_cpu, lambda: 0, is_deterministic


def _sweep() -> None:
    for _ in range(len(_lingering)):
        native, device = _lingering.pop(0)
        # From a signal handler, this thread may itself be inside one of the group's calls.
        if native.shut() or is_capturing(device):
            _lingering.append((native, device))
            continue
        try:
            with contextlib.suppress(Error):
                native.finish()
        finally:
            native.destroy()


def _retire(handle: int, device: torch.device) -> None:
    if native := _alive.pop(handle, None):
        _lingering.append((native, device))
        _sweep()


def _disown() -> None:
    """A forked child shares the windows, and must neither call nor leave in its parent's name."""
    for native in (*_alive.values(), *(native for native, _ in _lingering)):
        native.disown()
    _alive.clear()
    _lingering.clear()


os.register_at_fork(after_in_child=_disown)


class Owner:
    """The group's memory lasts as long as this. The `Group` holds it, as do buffers' tensors."""

    def __init__(
        self, team: Team, joins: bool, device: torch.device, limits: Limits, options: Options
    ) -> None:
        _sweep()
        with torch.inference_mode(False):
            likes = tuple(torch.empty(0, dtype=dtype, device=device) for dtype in _LIKES)
        self.handle = next(_handles)
        self.device = device
        joins = joins or len(team.members) < team.ranks  # how the library hears of missing ranks
        joined = (team.rank, team.ranks, joins, team.gather_joined)
        self.native = _alive[self.handle] = _native.Group(
            self.handle, joined, limits, options, likes, _shortcut(device)
        )
        self.buffers: weakref.WeakSet[Buffer | Storage] = weakref.WeakSet()
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._retire = weakref.finalize(self, _retire, self.handle, device)

    def close(self) -> None:
        try:
            ours = self.handle in _alive
            if ours and not self.native.shut() and not is_capturing(self.device):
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
