"""Memory for expert outputs, which a combine reads in place."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenyard._errors import ArgumentError, ArgumentTypeError
from tokenyard._runtime.checks import natural
from tokenyard._runtime.lifetime import Owner, SharedMemory


class Buffer(SharedMemory):
    """Memory that the whole group can read, from `Group.create_buffer`.

    It lasts until `close`, or the group's. Its tensors stay valid for as long as you keep them.
    """

    def __init__(self, owner: Owner | None, nbytes: int) -> None:
        super().__init__(owner, "buffer_create", lambda: (natural("nbytes", nbytes, 2**62),))

    def acquire(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The start of the buffer as a tensor, for the experts to fill. Call it before each fill.

        The current stream first waits until every rank has finished the last combine that read it.
        """
        if not isinstance(shape, Sequence) or not isinstance(dtype, torch.dtype):
            raise ArgumentTypeError(f"expected a shape and a dtype, but got {shape!r}, {dtype!r}")
        needed = math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or needed > self.nbytes:
            raise ArgumentError(
                f"{list(shape)} of {dtype} takes {needed} bytes, but the buffer has {self.nbytes}"
            )
        self._native.buffer_acquire(self._handle)
        assert self._bytes is not None
        # Detached, so that no fill's autograd history sticks to the next one's tensor.
        return self._bytes[:needed].view(dtype).view(shape).detach()
