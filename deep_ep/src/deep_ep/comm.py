"""V2.5's functions on groups and buffers."""

import torch

from deep_ep._v2.base import RankedBuffer
from deep_ep.buffers.bucket import BucketBuffer
from deep_ep.buffers.engram import EngramBuffer
from deep_ep.buffers.ep import EPBuffer
from deep_ep.utils.comm import destroy_all_managed_nccl_comm
from deep_ep.utils.envs import get_logical_domain_size, get_physical_domain_size

__all__ = [
    "barrier",
    "destroy_all_managed_nccl_comm",
    "get_comm_stream",
    "get_logical_domain_size",
    "get_physical_domain_size",
]


def barrier(
    buffer: EPBuffer | BucketBuffer | EngramBuffer,
    wait_comm_stream: bool = True,
    with_cpu_sync: bool = False,
    sequential: bool = True,
) -> None:
    buffer.barrier(wait_comm_stream, with_cpu_sync, sequential)


def get_comm_stream(buffer: RankedBuffer) -> torch.cuda.Stream | None:
    return buffer.get_comm_stream()
