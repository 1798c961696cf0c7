"""Sessions, which hand out a storage from its start, and V2's all-gathers in them."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tokenyard
from deep_ep._common.checks import UsageError, fail_together, listed, positive, require
from deep_ep._common.events import EventOverlap
from deep_ep._common.groups import TransferGroups, aligned
from deep_ep._common.streams import STREAMS, Launch
from tokenyard._drop_in import uncompiled

_ALIGNMENT = 32
_MOST_BUCKETS = 64

Shape = Sequence[int]
Shapes = Shape | Sequence[Shape] | int


def list_shapes(shapes: Shapes) -> tuple[list[Shape], bool]:
    """Also tells whether there were several, as opposed to one bare shape."""
    if isinstance(shapes, int):
        return [(shapes,)], False
    nested = [shape for shape in shapes if isinstance(shape, Sequence)]
    if nested and len(nested) == len(shapes):
        return nested, True
    return [shapes], False  # type: ignore[list-item]


class Arena:
    def __init__(self, storage: tokenyard.Storage, alignment: int) -> None:
        self._storage, self._alignment = storage, alignment
        self._used = 0

    def take(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        nbytes, left = math.prod(shape) * dtype.itemsize, self._storage.nbytes - self._used
        require(
            nbytes <= left,
            f"{list(shape)} of {dtype} takes {nbytes} bytes, but the session has {left} left of "
            f"{self._storage.nbytes}",
        )
        tensor = self._storage.tensor(shape, dtype, self._used)
        self._used = min(aligned(self._used + nbytes, self._alignment), self._storage.nbytes)
        return tensor


def session_bytes(ranks: int, shapes: Shapes, dtype: torch.dtype) -> int:
    sizes = (ranks * math.prod(shape) * dtype.itemsize for shape in list_shapes(shapes)[0])
    return sum(aligned(size, _ALIGNMENT) for size in sizes)


class Gathers:
    def __init__(self, groups: TransferGroups, peers: Any, nbytes: int) -> None:
        positive("num_max_session_bytes", nbytes)
        self._groups = groups
        self._group = groups.add(peers, collectives=True)
        self._storage = groups.add_storage(self._group, nbytes)
        self._arena: Arena | None = None
        """That of the open session."""
        self._latest: EventOverlap | None = None

    def _session(self) -> Arena:
        if self._arena is None:
            raise UsageError("there is no session: call create_agrs_session first")
        return self._arena

    def resize(self, nbytes: int) -> None:
        require(self._arena is None, "the configuration cannot change within a session")
        positive("num_max_session_bytes", nbytes)
        old, self._storage = self._storage, self._groups.add_storage(self._group, nbytes)
        self._groups.drop_storage(old)

    def begin(self) -> None:
        require(self._arena is None, "a session is already open, and sessions do not nest")
        self._arena = Arena(self._storage, _ALIGNMENT)

    def end(self) -> None:
        """The next session writes over this one's tensors, so no gather may still be using them."""
        self._session()
        latest, self._arena, self._latest = self._latest, None, None
        if latest is not None:
            latest.wait()

    def own_slots(self, shapes: Shapes, dtype: torch.dtype) -> Tensor | tuple[Tensor, ...]:
        wanted, several = list_shapes(shapes)
        ahead, group = copy.copy(self._session()), self._group
        slots = tuple(ahead.take((group.ranks, *shape), dtype)[group.rank] for shape in wanted)
        return slots if several else slots[0]

    @uncompiled
    def all_gather(self, given: Tensor | Sequence[Tensor]) -> tuple[Any, ...]:
        with fail_together(self._group):
            shards, arena = listed("t", given), copy.copy(self._session())
            wholes = [arena.take((self._group.ranks, *t.shape), t.dtype) for t in shards]
        with Launch(STREAMS, self._group.device, asynchronous=True) as launch:
            for first in range(0, len(shards), _MOST_BUCKETS):
                some = slice(first, first + _MOST_BUCKETS)
                self._storage.all_gather(wholes[some], shards[some])
        self._arena, self._latest = arena, launch.overlap
        return *wholes, launch.overlap.wait
