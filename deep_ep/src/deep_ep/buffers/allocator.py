"""V2.5's `BufferAllocator`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_ep._common.checks import UsageError, expect, require
from deep_ep._common.groups import GRANULE, aligned

__all__ = ["BufferAllocator"]


class BufferAllocator:
    """Plans the tensors of a buffer that does not exist yet. All ranks must plan alike."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self.materialized = False
        self._planned: list[tuple[Tensor, int]] = []

    def allocate(self, shape: Sequence[int] | int, dtype: torch.dtype) -> Tensor:
        """A meta tensor, which the buffer's constructor turns into a real one."""
        require(not self.materialized, "a buffer has taken this plan, so it can no longer grow")
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._planned.append((tensor, self.num_bytes))
        self.num_bytes += aligned(tensor.nbytes, GRANULE)
        return tensor

    def materialize(self, storage: Tensor) -> None:
        """Points the very objects that `allocate` returned into `storage`."""
        require(not self.materialized, "a buffer has already taken this plan")
        require(
            expect("storage", storage, Tensor).is_contiguous() and storage.nbytes >= self.num_bytes,
            f"storage must be contiguous and hold {self.num_bytes} bytes, but has {storage.nbytes}",
        )
        self.materialized = True
        start = storage.storage_offset() * storage.itemsize
        for planned, offset in self._planned:
            # Not a view: autograd would then take a write to one for a write to all.
            with torch.inference_mode(planned.is_inference()):
                real = storage.new_empty(0, dtype=planned.dtype)
                first = (start + offset) // planned.itemsize
                real.set_(storage.untyped_storage(), first, planned.shape, planned.stride())
            real.requires_grad = planned.requires_grad
            real.__dict__.update(planned.__dict__)
            try:
                torch.utils.swap_tensors(planned, real)
            except RuntimeError as error:
                raise UsageError(
                    f"the planned tensor of shape {list(planned.shape)} has a view or a weak "
                    "reference; make those after the buffer"
                ) from error
        self._planned.clear()


def bytes_in(name: str, plan: BufferAllocator | int) -> int:
    if isinstance(plan, BufferAllocator):
        require(not plan.materialized, f"another buffer has already taken the plan in {name}")
        return plan.num_bytes
    require(expect(name, plan, int) >= 0, f"{name} is {plan}, but must not be negative")
    return plan


def materialize(plan: BufferAllocator | int, storage: Tensor) -> None:
    if isinstance(plan, BufferAllocator):
        plan.materialize(storage)
