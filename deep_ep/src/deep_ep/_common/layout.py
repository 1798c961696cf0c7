"""What DeepEP tells its callers about a routing, and Tokenyard has no use for."""

import functools

import torch
from torch import Tensor

import tokenyard
from deep_ep._common.checks import check_not_capturing
from deep_ep._common.groups import experts_of


@functools.cache
def _holders(num_experts: int, ranks: int, device: torch.device) -> Tensor:
    """Whether each expert is on each rank, between two rows for ids of no expert.

    The copy to the device blocks, after which any stream may read it.
    """
    check_not_capturing(device, "upload a table of experts")
    holders = torch.zeros(num_experts + 2, ranks, dtype=torch.bool, device="cpu")
    for rank in range(ranks):
        experts = experts_of(rank, ranks, num_experts)
        holders[experts.start + 1 : experts.stop + 1, rank] = True
    return holders.to(device)


def holders_of(topk_idx: Tensor, num_experts: int, ranks: int) -> Tensor:
    """bool [tokens, top_k, ranks]. An id out of range counts as none: the dispatch reports it."""
    rows = (topk_idx.long() + 1).clamp_(0, num_experts + 1)
    return _holders(num_experts, ranks, topk_idx.device)[rows]


def total_expert_counts(group: tokenyard.Group, per_expert: Tensor) -> list[int]:
    """Sums every rank's counts of this rank's experts, for a dispatch that has no ids to count.

    Each rank sends each other one token, which is the counts themselves.
    """
    ranks, mine = group.ranks, experts_of(group.rank, group.ranks, len(per_expert))
    tokens = per_expert.to(torch.int32).repeat(ranks, 1).view(torch.uint8)
    targets = torch.arange(ranks, device=group.device).unsqueeze(1)
    routed = group.dispatch(tokens, targets, layout="rank", num_experts=ranks, capacity=ranks)
    counts = routed.rows[: ranks - len(group.excluded)].cpu().view(torch.int32)
    return counts[:, mine.start : mine.stop].sum(0).tolist()
