"""`HybridEPBuffer`, from DeepEP's branch of that name."""

import ctypes
import operator
from array import array
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from deep_ep._common.checks import (
    UsageError,
    expect,
    fail_together,
    matrix,
    positive,
    refuse,
    require,
)
from deep_ep._common.dispatch import Arrival, Payload, check_may_wait, dispatch
from deep_ep._common.groups import Groups, ObservedBuffer
from deep_ep._common.peers import rank_and_size
from deep_ep._hybrid.handles import CompactHandle, HybridHandle, PermutedHandle
from deep_ep._hybrid.router import Choices, Router
from deep_ep._hybrid.routing import Routing, checked_ids, floats
from tokenyard._drop_in import DropInGroup, Tokens, uncompiled

__all__ = ["HybridEPBuffer", "indices_to_map"]

Permuted = tuple[Tensor, Tensor | None, Tensor | None, Tensor, Sequence[Any]]
Compact = tuple[Tensor, Tensor | None, Tensor | None, Sequence[Any]]


@uncompiled
def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """Returns bool [tokens, experts], and the weights in that shape. A repeat is left out."""
    ids = checked_ids(topk_idx, num_of_tokens, matrix("topk_idx", topk_idx).device)
    weights = floats("topk_weights", topk_weights, ids.shape, ids.device)
    routing, _ = Routing.pack(ids, positive("num_of_experts", num_of_experts), ids.shape[1], None)
    return routing.spread(weights)


class HybridEPBuffer(ObservedBuffer):
    """Dispatch and combine by routing maps, on the current stream.

    Windows are sized by the calls, and ranks may have different numbers of tokens. Of the tuning
    options only the SMs of dispatch and combine have an effect.
    """

    def __init__(
        self,
        group: Any,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        super().__init__(explicitly_destroy=True)
        self.group, self.use_fp8 = group, use_fp8
        self.rank, self.group_size = rank_and_size(group)
        self._local_experts = positive("num_local_experts", num_local_experts)
        self._dispatch_sms, self._combine_sms = num_sms_dispatch_api, num_sms_combine_api
        self._largest = SimpleNamespace(
            hidden_dim=hidden_dim,
            max_num_of_tokens_per_rank=max_num_of_tokens_per_rank,
            num_of_experts_per_rank=num_local_experts,
        )
        self.configurer = SimpleNamespace(buffer_config=self._largest)
        groups = Groups(group, 1, "relayed", None)
        self._router = Router(groups)
        self.runtime = (groups,)
        self._observe(self.group_size, groups)

    @uncompiled
    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: SupportsIndex | None = None,
        pad_multiple: int | None = None,
        handle: Sequence[Any] | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
    ) -> Permuted:
        """Gives each local expert its rows, by source rank and token, padded with zeros.

        Tokens follow `handle`, else `routing_map`, else `topk_idx`. Rows beyond
        `num_permuted_tokens` are dropped, and `handle[-1]` is then 1. The host waits for the
        counts, unless there is a handle or the call is `non_blocking`.

        Returns:
            The rows, their probs and their scales; each expert's rows with its padding, as int64 on
            the host if that has waited; and the handle.
        """
        payload, alignment = _payload(hidden, scaling_factor), pad_multiple or 1
        capacity = None if num_permuted_tokens is None else operator.index(num_permuted_tokens)
        if handle is not None:
            known = expect("handle", handle, PermutedHandle)
            asked = (
                (known._rows if capacity is None else capacity),
                pad_multiple or known._alignment,
            )
            if asked != (had := (known._rows, known._alignment)):
                names = "num_permuted_tokens and pad_multiple"
                refuse(known._group, f"{names} are {asked}, but the handle's are {had}")
            return *_outputs(self._replay(known, payload, probs)), known._counts, known

        blocks = not non_blocking if use_host_meta is None else use_host_meta
        require(blocks or capacity is not None, "non_blocking needs num_permuted_tokens")
        if blocks:
            check_may_wait(payload.device, "pass num_permuted_tokens and non_blocking=True")

        def send(group: DropInGroup, routing: Routing, weights: Tensor | None) -> Permuted:
            source = self._tokens(
                payload, routing, weights, topk_idx=routing.ids, num_experts=routing.experts,
                alignment=alignment, overflow="raise" if capacity is None else "drop",
                most_tokens=self._largest.max_num_of_tokens_per_rank * routing.parts,
            )  # fmt: skip
            arrival = dispatch(group, payload, source, capacity, True)
            fresh = PermutedHandle(group, routing, arrival.routed.rows.shape[0])
            fresh._set_plan(arrival.routed, None)
            fresh._alignment = alignment
            fresh._counts = _padded_counts(arrival, alignment, blocks)
            return *_outputs(arrival), fresh._counts, fresh

        experts = self._experts(payload, num_of_experts_per_rank, num_of_experts, routing_map)
        choices = Choices(routing_map, probs, topk_idx, topk_weights, experts)
        return self._router.send(payload, choices, capacity is None, send)

    @uncompiled
    @torch.no_grad()
    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: Sequence[Any],
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Sums each token's rows. `probs` multiply nothing: they return as [tokens, experts]."""
        known = expect("handle", handle, PermutedHandle)
        if pad_multiple and pad_multiple != known._alignment:
            refuse(known._group, f"pad_multiple is {pad_multiple}, but was {known._alignment}")
        return self._combine(known, hidden, probs)

    @uncompiled
    def dispatch(
        self,
        hidden: Tensor,
        scaling_factor: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts: int | None = None,
        probs: Tensor | None = None,
        routing_map: Tensor | None = None,
        num_dispatched_tokens_tensor: Tensor | None = None,
        num_dispatched_tokens: int | None = None,
        handle: Sequence[Any] | None = None,
    ) -> Compact:
        """Sends each token once to each of its ranks. Without a handle, the host waits.

        Returns:
            The rows; their probs, with a column for each expert of this island, of which this
            rank's are filled; their scales; and the handle.
        """
        payload = _payload(hidden, scaling_factor)

        def finish(known: CompactHandle, arrival: Arrival) -> Compact:
            rows, weights, scales = _outputs(arrival)
            return rows, None if weights is None else known._in_island.probs(weights), scales, known

        def send(group: DropInGroup, routing: Routing, weights: Tensor | None) -> Compact:
            if routing.parts > 1:
                refuse(group, "only dispatch_with_permute takes a token with over 32 experts")
            source = self._tokens(
                payload, routing, weights, topk_idx=routing.ids, num_experts=routing.experts,
                layout="rank",
            )  # fmt: skip
            arrival = dispatch(group, payload, source, None, True)
            fresh = CompactHandle(group, routing, len(arrival.routed.rows))
            fresh._set_plan(arrival.routed, None)
            fresh._number_experts(expect("ids", arrival.ids, Tensor))
            return finish(fresh, arrival)

        if handle is not None:
            known = expect("handle", handle, CompactHandle)
            return finish(known, self._replay(known, payload, probs))
        check_may_wait(payload.device, "use dispatch_with_permute with non_blocking=True")
        experts = self._experts(payload, None, num_of_experts, routing_map)
        choices = Choices(routing_map, probs, topk_idx, topk_weights, experts)
        return self._router.send(payload, choices, True, send, in_parts=False)

    @uncompiled
    @torch.no_grad()
    def combine(
        self, hidden: Tensor, probs: Tensor | None = None, handle: Sequence[Any] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """As `combine_with_unpermute`, for the rows and probs of `dispatch`."""
        known = expect("handle", handle, CompactHandle)
        with fail_together(known._group):
            shape = known._rows, known._in_island.experts
            weights = known._in_island.weights(floats("probs", probs, shape, known._group.device))
        return self._combine(known, hidden, weights)

    def _experts(self, payload: Payload, local: int | None, total: int | None, map_: Any) -> int:
        """Of all ranks. It also records the call's sizes, for callers that read them."""
        if local is None and total is None and map_ is not None:
            total = matrix("routing_map", map_).shape[1]
        local = local or (total or 0) // self.group_size or self._local_experts
        experts = local * self.group_size
        if total not in (None, experts):
            raise UsageError(f"{total} experts are not {local} on each of {self.group_size} ranks")
        sizes = self._largest
        sizes.hidden_dim = max(sizes.hidden_dim, payload.rows.shape[1])
        sizes.max_num_of_tokens_per_rank = max(sizes.max_num_of_tokens_per_rank, payload.tokens)
        sizes.num_of_experts_per_rank = max(sizes.num_of_experts_per_rank, local)
        return experts

    def _tokens(
        self, payload: Payload, routing: Routing, weights: Tensor | None, **more: Any
    ) -> Tokens:
        scales = None if payload.scales is None else routing.repeat(payload.scales)
        rows = routing.repeat(payload.rows)
        return Tokens(rows, topk_weights=weights, scales=scales, sms=self._dispatch_sms, **more)

    def _replay(self, known: HybridHandle, payload: Payload, probs: Tensor | None) -> Arrival:
        group, routing, weights = known._group, known._routing, None
        if probs is not None:
            with fail_together(group):
                shape = len(routing.ids) // routing.parts, routing.experts
                weights = routing.weights(floats("probs", probs, shape, group.device))
        source = self._tokens(payload, routing, weights, replay=known._received_plan())
        return dispatch(group, payload, source, None, False)

    def _combine(
        self, known: HybridHandle, rows: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        group, plan, routing = known._group, known._received_plan(), known._routing
        manner: dict[str, Any] = {"sum": "per_rank", "weights": False, "sms": self._combine_sms}
        if weights is None:
            return routing.add_up(group.combine(rows, plan, **manner)), None
        sums, returned = group.combine(rows, plan, side=weights, **manner)
        return routing.add_up(sums), routing.probs(returned)


def _payload(hidden: Tensor, scales: Tensor | None) -> Payload:
    rows = matrix("hidden", hidden)
    return Payload(rows if scales is None else (rows, matrix("scaling_factor", scales)))


def _outputs(arrival: Arrival) -> tuple[Tensor, Tensor | None, Tensor | None]:
    rows, scales = arrival.x if isinstance(arrival.x, tuple) else (arrival.x, None)
    return rows, arrival.weights, scales


def _padded_counts(arrival: Arrival, alignment: int, on_host: bool) -> Tensor:
    routed = arrival.routed
    if routed.host_counts is not None:
        counts = [count + -count % alignment for count in routed.host_counts]
    elif on_host:
        counts = routed.offsets.diff().tolist()
    else:
        return routed.offsets.diff().long()
    # The GPU will soon be idle, and `torch.tensor` takes as long as a native dispatch.
    made = torch.empty(len(counts), dtype=torch.int64, device="cpu", pin_memory=routed.rows.is_cuda)
    ctypes.memmove(made.data_ptr(), array("q", counts).tobytes(), made.nbytes)
    return made
