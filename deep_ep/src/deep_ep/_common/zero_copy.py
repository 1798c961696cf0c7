"""Memory for `zero_copy`: experts write their results there, and a combine reads them in place."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import tokenyard
from deep_ep._common.capture import outside_capture
from deep_ep._common.checks import UsageError


@dataclass
class StagingBuffer:
    group: tokenyard.Group
    buffer: tokenyard.Buffer
    rows: Tensor
    busy: bool = False
    """A combine from it awaits its hook."""


class Staging:
    """Staging buffers are as large as the padded output, so one is made only if none is free."""

    def __init__(self) -> None:
        self._stages: list[StagingBuffer] = []
        self._latest: StagingBuffer | None = None

    def clear(self) -> None:
        self._stages, self._latest = [], None

    def release(self) -> None:
        """Frees the buffers whose hooks will never run."""
        for stage in self._stages:
            stage.busy = False

    def next(self, group: tokenyard.Group, shape: torch.Size, num_experts: int) -> Tensor:
        # Sized for the rank with the most experts, so that all ranks make the same choice.
        nbytes = math.ceil(num_experts / group.ranks) * shape[1:].numel() * torch.bfloat16.itemsize
        for stage in self._stages:
            if stage.group is group and stage.buffer.nbytes >= nbytes and not stage.busy:
                break
        else:
            with outside_capture(group.device):
                stage = self._grow(group, nbytes)
        self._acquire(stage, shape)
        self._latest = stage
        return stage.rows

    def _acquire(self, stage: StagingBuffer, shape: torch.Size) -> None:
        stage.rows = stage.buffer.acquire(shape, torch.bfloat16)

    def _grow(self, group: tokenyard.Group, nbytes: int) -> StagingBuffer:
        return self.add(group, nbytes)

    def add(self, group: tokenyard.Group, nbytes: int) -> StagingBuffer:
        stage = StagingBuffer(
            group, group.create_buffer(nbytes), torch.empty(0, device=group.device)
        )
        self._stages.append(stage)
        return stage

    def sizes(self, group: tokenyard.Group) -> list[int]:
        """Oldest first."""
        return [stage.buffer.nbytes for stage in self._stages if stage.group is group]

    def latest(self, group: tokenyard.Group, shape: torch.Size) -> StagingBuffer:
        stage = self._latest
        if stage is None or stage.busy or stage.group is not group or stage.rows.shape != shape:
            raise UsageError("zero_copy needs get_next_low_latency_combine_buffer for this handle")
        return stage
