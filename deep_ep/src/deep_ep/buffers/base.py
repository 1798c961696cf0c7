"""DeepEP's path to the base class of its buffers."""

from deep_ep._common.groups import BufferBase

__all__ = ["BufferBase"]
