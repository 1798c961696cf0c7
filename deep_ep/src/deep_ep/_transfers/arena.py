"""A session's share of a storage, which is handed out from its start."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import tokenyard
from deep_ep._common.checks import require
from deep_ep._common.groups import aligned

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
