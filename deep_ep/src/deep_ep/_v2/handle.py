"""V2's handle."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tokenyard
from deep_ep._common.checks import require
from deep_ep._common.groups import aligned
from deep_ep._common.layout import holders_of
from deep_ep._v1.handles import Handle, version_of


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

    def __init__(self, work_out: Callable[["EPHandle"], Tensor]) -> None:
        self._work_out = work_out
        self.__doc__ = work_out.__doc__

    def __get__(self, handle: "EPHandle | None", owner: type) -> Any:
        return self if handle is None else self._work_out(handle)


def worst_case_rows(settings: Settings, ranks: int, local_experts: int, top_k: int) -> int:
    """Of an expanded dispatch."""
    pairs = ranks * settings.num_max_tokens_per_rank * min(top_k, local_experts)
    alignment = settings.expert_alignment
    return aligned(pairs + (alignment - 1) * local_experts, alignment)


class EPHandle(Handle):
    """The routing of a dispatch, for any number of combines and cached dispatches.

    Without a host wait, the two token counts are the worst case's and the list is empty.
    """

    token_metadata_at_forward = None
    channel_linked_list = None

    def __init__(
        self,
        group: tokenyard.Group,
        settings: Settings,
        topk_idx: Tensor,
        guards_topk_idx: bool,
        local_experts: int,
        counts: tokenyard.Counts | None,
    ) -> None:
        super().__init__(group)
        self._settings = settings
        self._topk_idx = topk_idx
        self._topk_version = version_of(topk_idx) if guards_topk_idx else None
        self._copies = False
        self._copy: Tensor | None = None
        self.do_expand = settings.do_expand
        self.num_experts = settings.num_experts
        self.expert_alignment = settings.expert_alignment
        self.num_max_tokens_per_rank = settings.num_max_tokens_per_rank
        self.num_sms = settings.num_sms
        if counts is None:
            padded = []
            tokens = group.ranks * settings.num_max_tokens_per_rank
            expanded = worst_case_rows(settings, group.ranks, local_experts, topk_idx.shape[1])
        else:
            padded = [aligned(count, settings.expert_alignment) for count in counts.per_expert]
            tokens, expanded = counts.tokens, sum(padded)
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
        return self._landed().counts

    @derived
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """Expanded, where each expert's real rows end. Compact, where its padding would end."""
        expanded, alignment = self._settings.do_expand, self._settings.expert_alignment
        if expanded and alignment == 1:
            return self._landed().offsets[1:]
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
        names = (rank * cap + token).masked_fill_(absent, -1)
        slots = (rank * top_k + slot).masked_fill_(absent, -1)
        table = origins.new_full((self._tokens + 1, 2 + top_k), -1)
        if not self._settings.do_expand:
            table[:-1, 0], table[:-1, 1] = names, slots
            return table[:-1]

        # A token's place is the number of smaller names. Empty rows go to the spare last place.
        present = origins.new_zeros(self._group.ranks * cap + 1, dtype=torch.int64)
        present.index_fill_(0, names.long() + 1, 1)
        places = (present[1:].cumsum(0) - 1)[names].masked_fill_(absent, self._tokens)
        table[places, 0] = names
        table[:, 1].scatter_reduce_(0, places, slots, "amax")
        table[places, 2 + slot] = torch.arange(len(names), dtype=torch.int32, device=names.device)
        return table[:-1]

    @derived
    def dst_buffer_slot_idx(self) -> Tensor:
        """[tokens, top_k]: how many earlier tokens went to that slot's rank, or -1."""
        self._readable()
        holders = holders_of(self.topk_idx, self._settings.num_experts, self._group.ranks)
        reached = holders.any(1, keepdim=True).cumsum(0)
        return (holders * reached).sum(2, dtype=torch.int32) - 1
