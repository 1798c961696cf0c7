"""Expert outputs that homes read in place."""

import contextlib
import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenyard._errors import AbortedError, ArgumentError, ArgumentTypeError, Error
from tokenyard._runtime.lifetime import Lease, Owner
from tokenyard._runtime.limits import positive


class Buffer:
    """Memory that the whole group can read, from `Group.create_buffer`.

    It lasts until `close`, or the group's. Its tensors stay valid for as long as you keep them.
    """

    def __init__(self, owner: Owner | None, rank: int, nbytes: int) -> None:
        if owner is None:
            raise AbortedError("the group is closed")
        try:
            self.nbytes = 0 if nbytes == 0 else positive("nbytes", nbytes, 2**62)
        except ArgumentError as error:
            error.rank = rank
            with contextlib.suppress(Error):
                owner.native.buffer_create(-1, None)  # so that no peer waits
            raise
        lease = Lease(owner)
        self._lease = weakref.ref(lease)
        self._native = owner.native
        self._handle: object
        self._bytes: Tensor | None
        with torch.inference_mode(False):
            self._handle, self._bytes = owner.native.buffer_create(self.nbytes, lease)
        owner.buffers.add(self)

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

    def close(self) -> None:
        """Waits for this rank's work and frees the memory. Not collective.

        If you still hold one of its tensors, the memory goes with the group instead.
        """
        handle = self._drop()
        if handle is not None and self._lease() is None:
            self._native.synchronize()
            self._native.buffer_destroy(handle)

    def _drop(self) -> object:
        handle, self._handle, self._bytes = self._handle, None, None
        return handle
