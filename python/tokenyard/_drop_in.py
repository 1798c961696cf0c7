"""What DeepEP's interface needs, and ours does not. Only `deep_ep` uses these."""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from tokenyard import _native
from tokenyard._calls.arguments import Bias
from tokenyard._calls.pending import Counts
from tokenyard._calls.routed import Plan, Routed, Shape
from tokenyard._errors import ArgumentTypeError
from tokenyard._group import Group
from tokenyard._runtime.limits import positive
from tokenyard._runtime.placement import MOST_EXPERTS


class Census(NamedTuple):
    per_expert: Tensor
    per_rank: Tensor
    """A token counts once for each rank that it reaches, and likewise for each island."""
    per_island: Tensor
    in_rank: Tensor
    """bool [tokens, ranks]"""


def _dense_ids(topk_idx: Tensor) -> Tensor:
    """The extension gets only its address."""
    device = topk_idx.device
    inexact = topk_idx.is_floating_point() or topk_idx.is_complex()
    if inexact or topk_idx.dtype is torch.bool or device.type not in ("cpu", "cuda"):
        raise ArgumentTypeError(
            f"topk_idx is {topk_idx.dtype} on {device}, but must be integers on a CPU or GPU"
        )
    if topk_idx.layout is not torch.strided or (topk_idx.numel() and not topk_idx.data_ptr()):
        raise ArgumentTypeError(
            "topk_idx must be a dense tensor with memory of its own, but is a "
            f"{type(topk_idx)} with layout {topk_idx.layout}"
        )
    return (topk_idx if topk_idx.dtype is torch.int32 else topk_idx.long()).contiguous()


def take_census(topk_idx: Tensor, num_experts: int, island_of: tuple[int, ...]) -> Census:
    """Local, on the current stream. An id out of range counts as none: a dispatch reports it."""
    positive("num_experts", num_experts, MOST_EXPERTS)
    ids, sizes = _dense_ids(topk_idx), (num_experts, len(island_of), max(island_of) + 1)
    device = ids.device
    counts = ids.new_empty(sum(sizes), dtype=torch.int32)
    in_rank = ids.new_empty((ids.shape[0], len(island_of)), dtype=torch.bool)
    stream = torch._C._cuda_getCurrentRawStream(device.index) if ids.is_cuda else 0
    _native.take_census(
        (ids.is_cuda, device.index or 0, stream),
        (ids.data_ptr(), *ids.shape, ids.dtype is torch.int64),
        (num_experts, sizes[2], array("h", island_of).tobytes()),
        (counts.data_ptr(), in_rank.data_ptr()),
    )
    per_expert, per_rank, per_island = counts.split_with_sizes(sizes)
    return Census(per_expert, per_rank, per_island, in_rank)


def counts_of(routed: Routed) -> Counts:
    """Of a dispatch that waited for them, and whose capacity was exact."""
    return Counts(len(routed.rows), routed._host_tokens, routed.host_counts or ())


def combine_with_floats(
    group: Group, x: Tensor, floats: Tensor, plan: Plan, bias: Bias, sms: int
) -> tuple[Tensor, Tensor]:
    """Sums the rows of both in layout "rank", without autograd.

    A float for each top-k slot travels with its row. A routing by mask has no slots, so there they
    take a round of their own. Only what all ranks share may decide that, or they fall out of step.
    """
    if Shape(*plan._state[0]).masked:
        return group.combine(x, plan, bias=bias, sms=sms), group.combine(floats, plan, sms=sms)
    source = (x, plan, "exact", False, floats, None, sms, False)
    return group._native.combine_adding_side(source, (bias, None, None, None))[0]
