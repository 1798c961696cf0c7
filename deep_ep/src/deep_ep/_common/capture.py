"""Allocating while a CUDA graph is being captured, for callers that make no eager call first."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from tokenyard._drop_in import beside_capture, is_capturing

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@contextlib.contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """The block's work happens now, and is no part of a graph. It must not wait for the whole GPU.

    A capture forbids its thread to allocate, unless that thread says that it means to.
    """
    if not is_capturing(device):
        yield
        return
    exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.byref(ctypes.c_int(_RELAXED))
    exchange(mode)
    try:
        with beside_capture(device), torch.cuda.stream(torch.cuda.default_stream(device)):
            yield
    finally:
        exchange(mode)
