"""V2's handle."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep._common.capture import outside_capture
from deep_ep._common.checks import require
from deep_ep._common.dispatch import Arrival, Handle, version_of
from deep_ep._common.groups import aligned, experts_of
from tokenyard._drop_in import DropInGroup


class Settings(NamedTuple):
    """What a dispatch resolved its arguments to."""

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    chose_sms: bool
    """The caller left `num_sms` to the buffer."""
    num_scaleup_ranks: int


class derived:
    """A property that assignment overrides, as DeepEP's fields are plain attributes."""

    def __init__(self, compute: Callable[["EPHandle"], Tensor]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, handle: "EPHandle | None", owner: type) -> Any:
        return self if handle is None else self._compute(handle)


def worst_case_rows(settings: Settings, ranks: int, local_experts: int, top_k: int) -> int:
    """Of an expanded dispatch."""
    pairs = ranks * settings.num_max_tokens_per_rank * min(top_k, local_experts)
    alignment = settings.expert_alignment
    return aligned(pairs + (alignment - 1) * local_experts, alignment)


@functools.cache
def _holders(num_experts: int, ranks: int, device: torch.device) -> Tensor:
    """Whether each expert is on each rank, between two rows for ids of no expert.

    The copy to the device blocks, after which any stream may read it.
    """
    holders = torch.zeros(num_experts + 2, ranks, dtype=torch.bool, device="cpu")
    for rank in range(ranks):
        experts = experts_of(rank, ranks, num_experts)
        holders[experts.start + 1 : experts.stop + 1, rank] = True
    with outside_capture(device):
        return holders.to(device)


class EPHandle(Handle):
    """The routing of a dispatch, for any number of combines and cached dispatches.

    Without a host wait, the two token counts are the worst case's and the list is empty.
    """

    token_metadata_at_forward = None
    channel_linked_list = None

    def __init__(
        self,
        group: DropInGroup,
        settings: Settings,
        topk_idx: Tensor,
        guards_topk_idx: bool,
        local_experts: int,
        arrival: Arrival,
    ) -> None:
        super().__init__(group)
        self._settings = settings
        self._topk_idx = topk_idx
        self._topk_version = version_of(topk_idx) if guards_topk_idx else None
        self._rows = arrival.routed.rows.shape[0]
        self._copies = False
        self._copy: Tensor | None = None
        self.do_expand = settings.do_expand
        self.num_experts = settings.num_experts
        self.expert_alignment = settings.expert_alignment
        self.num_max_tokens_per_rank = settings.num_max_tokens_per_rank
        self.num_sms = settings.num_sms
        if (counts := arrival.routed.host_counts) is None:
            padded = []
            tokens = group.ranks * settings.num_max_tokens_per_rank
            expanded = worst_case_rows(settings, group.ranks, local_experts, topk_idx.shape[1])
        else:
            padded = [aligned(count, settings.expert_alignment) for count in counts]
            tokens, expanded = arrival.tokens, sum(padded)
        self.num_recv_tokens_per_expert_list: list[int] = padded
        self.num_recv_tokens = self._tokens = tokens
        self.num_expanded_tokens = self._expanded = expanded

    @property
    def topk_idx(self) -> Tensor:
        if self._copies:
            return self._copy_topk_idx()
        unchanged = self._topk_version in (None, version_of(self._topk_idx))
        require(unchanged, "topk_idx has been changed in place since its dispatch")
        return self._topk_idx

    @topk_idx.setter
    def topk_idx(self, topk_idx: Tensor) -> None:
        self._topk_idx, self._topk_version, self._copies = topk_idx, None, False

    def _copy_topk_idx(self) -> Tensor:
        """The plan remembers every choice, so the dispatch itself need not copy them."""
        rank, local = self._group.destinations(self._readable()).unbind(2)
        share, larger = divmod(self._settings.num_experts, self._group.ranks)
        ids = (rank * share + rank.clamp(max=larger) + local).masked_fill_(rank < 0, -1)
        with torch.inference_mode(False):
            if self._copy is None:
                self._copy = torch.empty_like(self._topk_idx)
        return self._copy.copy_(ids)

    @derived
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        """The tokens from the ranks at each position in a scale-up domain, and those before it."""
        counts, positions = self._readable().source_counts, self._settings.num_scaleup_ranks
        if positions < len(counts):
            counts = counts.view(-1, positions).sum(0)
        return counts.cumsum(0, dtype=torch.int32)

    @derived
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        return self._received_plan().counts

    @derived
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """Expanded, where each expert's real rows end. Compact, where its padding would end."""
        expanded, alignment = self._settings.do_expand, self._settings.expert_alignment
        if expanded and alignment == 1:
            return self._received_plan().offsets[1:]
        plan = self._readable()
        if expanded:
            return plan.offsets[:-1] + plan.counts
        counts = plan.counts
        if alignment > 1:
            counts = (counts + (alignment - 1)) // alignment * alignment
        return counts.cumsum(0, dtype=torch.int32)

    @derived
    def recv_src_metadata(self) -> Tensor:
        """[tokens, 2 + top_k]: each token's number among all ranks', the number of its last slot
        here, and if expanded each slot's row. Whatever is absent is -1."""
        origins = self._readable().origins
        top_k, cap = self._topk_idx.shape[1], self._settings.num_max_tokens_per_rank
        rank, token, slot = origins.unbind(1)
        absent = rank < 0
        numbers = (rank * cap + token).masked_fill_(absent, -1)
        slots = (rank * top_k + slot).masked_fill_(absent, -1)
        table = origins.new_full((self._tokens + 1, 2 + top_k), -1)
        if not self._settings.do_expand:
            table[:-1, 0], table[:-1, 1] = numbers, slots
            return table[:-1]

        # A token's row counts the tokens with smaller numbers. Empty rows go to the spare last one.
        present = origins.new_zeros(self._group.ranks * cap + 1, dtype=torch.int64)
        present.index_fill_(0, numbers.long() + 1, 1)
        places = (present[1:].cumsum(0) - 1)[numbers].masked_fill_(absent, self._tokens)
        table[places, 0] = numbers
        table[:, 1].scatter_reduce_(0, places, slots, "amax")
        table[places, 2 + slot] = torch.arange(
            len(numbers), dtype=torch.int32, device=numbers.device
        )
        return table[:-1]

    @derived
    def dst_buffer_slot_idx(self) -> Tensor:
        """[tokens, top_k]: how many earlier tokens went to that slot's rank, or -1."""
        self._readable()
        experts, ids = self._settings.num_experts, self.topk_idx
        rows = (ids.long() + 1).clamp_(0, experts + 1)  # an id out of range counts as none
        holders = _holders(experts, self._group.ranks, ids.device)[rows]
        reached = holders.any(1, keepdim=True).cumsum(0)
        return (holders * reached).sum(2, dtype=torch.int32) - 1
