"""Masking a rank that has failed in a CUDA graph.

That takes the host, and a query must not hold the host up. A program that has seen the mask goes on
with its next replay, and makes no other call before it. So that is where its groups recover.
"""

import functools
import weakref

import torch

from deep_ep._shrink.masks import Masks

_captured: weakref.WeakKeyDictionary[Masks, None] = weakref.WeakKeyDictionary()
"""Ordered, since all ranks must recover their buffers in one order."""


def resume_before_replays(masks: Masks) -> None:
    _wrap_replay()
    _captured[masks] = None


def forget(masks: Masks) -> None:
    _captured.pop(masks, None)


@functools.cache
def _wrap_replay() -> None:
    plain = torch.cuda.CUDAGraph.replay

    @functools.wraps(plain)
    def replay(self: torch.cuda.CUDAGraph) -> None:
        for masks in list(_captured):
            masks.resume()
        plain(self)

    torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign]
