"""DeepEP's V1, V2, V2.5 and HybridEP interfaces, running on Tokenyard."""

from deep_ep import comm, utils
from deep_ep._C import Config, EventHandle, topk_idx_t
from deep_ep._common.groups import GRANULE
from deep_ep.buffers.allocator import BufferAllocator
from deep_ep.buffers.base import BufferBase
from deep_ep.buffers.bucket import BucketBuffer, BucketSession
from deep_ep.buffers.elastic import ElasticBuffer
from deep_ep.buffers.engram import EngramBuffer
from deep_ep.buffers.ep import EPBuffer, EPHandle
from deep_ep.buffers.legacy import Buffer
from deep_ep.buffers.pp import PPBuffer
from deep_ep.comm import (
    destroy_all_managed_nccl_comm,
    get_logical_domain_size,
    get_physical_domain_size,
)
from deep_ep.hybrid_ep_buffer import HybridEPBuffer
from deep_ep.utils.event import EventOverlap

__version__ = "2.5.0+tokenyard"
"""The newest interface that this module follows."""

__all__ = [
    "BucketBuffer",
    "BucketSession",
    "Buffer",
    "BufferAllocator",
    "BufferBase",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EngramBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "PPBuffer",
    "__version__",
    "comm",
    "destroy_all_managed_nccl_comm",
    "get_logical_domain_size",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "get_physical_domain_size",
    "topk_idx_t",
    "utils",
]


def get_num_allocation_alignment() -> int:
    """Memory is allocated in multiples of this."""
    return GRANULE


def get_num_rdma_alignment() -> int:
    """DeepEP's figure. Tokenyard needs only an element's own alignment."""
    return 64


def get_num_tma_alignment() -> int:
    """DeepEP's figure. Tokenyard needs only an element's own alignment."""
    return 32
