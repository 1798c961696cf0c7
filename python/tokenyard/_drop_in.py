"""All that only the `deep_ep` package needs of Tokenyard, and the only private module that it uses.

The two distributions are released together, and pinned to each other.
"""

from array import array
from typing import Any

import torch
from torch import Tensor

from tokenyard import _native
from tokenyard._calls.arguments import SEPARATE_SLOTS, Bias, Packed, Tokens
from tokenyard._calls.routed import Plan, Routed, Shape
from tokenyard._calls.sizes import cast_scales
from tokenyard._errors import ArgumentTypeError
from tokenyard._group import Group
from tokenyard._runtime.checks import dense, is_capturing, positive, uncompiled
from tokenyard._runtime.placement import MOST_EXPERTS

__all__ = ["Tokens", "cast_scales", "is_capturing", "uncompiled"]


class DropInGroup(Group):
    """DeepEP's calls have no gradient, and its combine never applies its dispatch's weights."""

    _guards_weights = False

    def dispatch_packed(
        self, source: Tokens, capacity: int | None, labelled: bool, column_major: bool, sent: Any
    ) -> tuple[Routed, Tensor | None, Any, int]:
        """A whole dispatch, or else the second half of `sent`.

        It also returns the ids, the weights and the number of tokens. If `labelled`, the first two
        are not views of the plan: autograd functions and custom operators may return no aliases.
        """
        target = (capacity, column_major, None, SEPARATE_SLOTS if labelled else None, None)
        result = sent.receive(target) if sent else self._native.dispatch(source, target)
        routed = Routed(*result[0])
        weights, ids = routed._labels[:2]
        # An autograd function that returned the plan's own weights, and kept the plan, would leak.
        routed._labels = (None, *routed._labels[1:])
        own_ids = ids if labelled and isinstance(ids, Tensor) else None
        return routed, own_ids, weights, routed._host_tokens

    def send_packed(self, source: Tokens) -> _native.Call:
        return self._native.dispatch_send(source, True)

    def combine_ranks(
        self, x: Tensor, floats: Tensor | None, plan: Plan, bias: Bias, sms: int
    ) -> Packed:
        """Sums the rows of `x`, and those of `floats`, in layout "rank".

        A float for each top-k slot travels with its row. A routing by mask has no slots, so there
        they take a round of their own. All ranks route alike, so they agree on that.
        """
        if floats is not None and Shape(*plan._state[0]).masked:
            return self.combine(x, plan, bias=bias, sms=sms), self.combine(floats, plan, sms=sms)
        source, target = (
            (x, plan, "exact", False, floats, None, sms, False),
            (bias, None, None, None),
        )
        if floats is None:
            return self._native.combine(source, target)[0], None
        return tuple(self._native.combine_adding_side(source, target)[0])


def count_routing(topk_idx: Tensor, num_experts: int, island_of: tuple[int, ...]) -> Packed:
    """The choices of each expert, the tokens for each rank and island, and bool [tokens, ranks].

    Local, on the current stream. An id out of range counts as none: a dispatch reports it.
    """
    ids, index = dense("topk_idx", topk_idx, topk_idx.device), topk_idx.get_device()
    if ids.dtype not in (torch.int64, torch.int32):
        if ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool:
            raise ArgumentTypeError(f"topk_idx is {ids.dtype}, but must be integers")
        ids = ids.long()
    if not (ids.is_cuda or ids.is_cpu):
        raise ArgumentTypeError(f"topk_idx is on {ids.device}, but must be on a CPU or GPU")
    ids, wide = ids.contiguous(), ids.dtype is torch.int64
    sizes = positive("num_experts", num_experts, MOST_EXPERTS), len(island_of), max(island_of) + 1
    tokens, top_k = ids.shape
    counts = ids.new_empty(sum(sizes), dtype=torch.int32)
    in_rank = ids.new_empty(tokens, sizes[1], dtype=torch.bool)
    _native.count_routing(
        index, torch._C._cuda_getCurrentRawStream(index) if index >= 0 else 0, ids.data_ptr(),
        tokens, top_k, wide, sizes[0], sizes[2], array("h", island_of).tobytes(), counts.data_ptr(),
        in_rank.data_ptr(),
    )  # fmt: skip
    return *counts.split_with_sizes(sizes), in_rank
