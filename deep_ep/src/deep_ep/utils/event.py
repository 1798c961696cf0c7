"""DeepEP's path to its events."""

from deep_ep._common.events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
