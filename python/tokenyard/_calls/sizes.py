"""The sizes of a dispatch's outputs.

A compiler knows counts of tokens and rows only as symbols, which the extension cannot take. So what
depends on them is arithmetic here, and tests compare it with what the extension allocates.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenyard import _native
from tokenyard._calls.arguments import Layout
from tokenyard._calls.routed import CASTS, SCALE_FORMATS, Plan, Shape
from tokenyard._errors import ArgumentError
from tokenyard._runtime.placement import Placement

_MICROSCALES = {"mxfp8": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}


def cast_scales(hidden: int, cast: str, scale_format: str) -> tuple[int, torch.dtype]:
    """A row's 32-bit words of scales, and their dtype. A symbolic `hidden` becomes a constant."""
    kind = CASTS.index(cast), SCALE_FORMATS.index(scale_format)
    dtype = _MICROSCALES.get(cast, torch.int32 if scale_format == "ue8m0" else torch.float32)
    return _native.count_scales(int(hidden), *kind), dtype


def plan_words(bound: Sequence[int], count: int) -> int:
    """The size of one of a plan's memories, from the extension's linear bound on it."""
    return (bound[0] + bound[1] * count + 3) // 4 * 4


class GroupSizes:
    """The part of a `Group` that shapes its calls."""

    device: torch.device
    rank: int
    ranks: int
    num_experts: int
    num_local_experts: int
    spare_experts: int
    top_k: int
    max_tokens: int
    _native: _native.Group
    _handle: int
    _epoch: int = 0
    """Rises with each recovery and admission."""
    _plan_words: tuple[int, ...]
    _choice_words: tuple[int, int]

    def worst_case_rows(
        self,
        tokens: int = 0,
        *,
        top_k: int | None = None,
        layout: Layout = "expert",
        alignment: int = 1,
        num_experts: int | None = None,
        placement: Placement | None = None,
    ) -> int:
        """The capacity that "worst_case" stands for, on a rank that sends `tokens`.

        No routing exceeds it if no rank sends more than `max_tokens`, or more than this one.
        """
        if layout not in ("expert", "rank"):
            raise ArgumentError(f"layout is {layout!r}, but must be 'expert' or 'rank'")
        if alignment < 1:
            raise ArgumentError(f"alignment is {alignment}, but must be at least 1")
        windows = max(1, (tokens + self.max_tokens - 1) // self.max_tokens)
        rows = self.ranks * self.max_tokens
        if layout == "expert":
            experts = self._count_local(num_experts, placement)
            pairs = rows * (top_k or self.top_k) if experts else 0
            rows = (pairs + min(pairs, experts) * (alignment - 1)) // alignment * alignment
        return rows * windows

    def destinations(self, routed: Plan) -> Tensor:
        """int16 [tokens, top_k, 2]: the rank and the local expert that each of this rank's choices
        went to, or a rank of -1."""
        shape, routing, arrivals = Shape(*routed._state[0]), *routed._state[1:]
        if shape.group != self._handle:
            raise ArgumentError("routed came from another group")
        if routing is None:
            routing = arrivals[
                plan_words(self._plan_words[2:], shape.most_arrivals or shape.capacity) :
            ]
        first, each = self._choice_words
        choices = routing[first:][: each * shape.tokens * shape.top_k].view(torch.int16)
        return choices.view(shape.tokens, shape.top_k, 2 * each)[..., :2].clone()

    def _count_local(self, num_experts: int | None, placement: Placement | None) -> int:
        if placement is not None:
            return self.num_local_experts + self.spare_experts
        if num_experts is None or num_experts == self.num_experts:
            return self.num_local_experts
        return (num_experts + self.ranks - 1 - self.rank) // self.ranks
