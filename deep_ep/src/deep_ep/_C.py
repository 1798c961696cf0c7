"""DeepEP 2's name for its native module."""

import torch

from deep_ep._v1.config import Config
from deep_ep.utils.event import EventHandle

topk_idx_t = torch.int64
"""The dtype that callers give to expert ids. int32 works as well."""

__all__ = ["Config", "EventHandle", "topk_idx_t"]
