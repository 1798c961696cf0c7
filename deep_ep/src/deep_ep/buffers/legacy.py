"""V1's `Buffer`, and its normal mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tokenyard
from deep_ep._common import groups
from deep_ep._common.checks import expect, matrix, positive, require
from deep_ep._common.dispatch import Payload, Rows, check_may_wait, dispatch
from deep_ep._common.events import EventHandle, EventOverlap, HoldingEvent, current_raw_stream
from deep_ep._common.groups import Limits, default_device, experts_of
from deep_ep._common.islands import islands_of
from deep_ep._common.streams import Launch, Previous
from deep_ep._v1.config import Config
from deep_ep._v1.handles import InternodeHandle, NormalHandle
from deep_ep._v1.low_latency import LowLatencyBuffer
from tokenyard._drop_in import DropInGroup, Tokens, count_routing, uncompiled

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap"]

Dispatched = tuple[
    Rows, Tensor | None, Tensor | None, list[int] | None, Sequence[Any] | None, EventOverlap
]


class Buffer(LowLatencyBuffer):
    """Dispatch and combine in normal and low-latency mode, which may be mixed freely.

    Windows are sized and allocated by the first call of each mode, so the byte counts are only
    recorded. The options about queue pairs, NVLink and fabrics do nothing. Between hosts, normal
    mode takes the relayed route and low-latency mode the direct one.

    Args:
        group: a process group of any backend. With None, `comm` is an mpi4py communicator.
        enable_shrink: low-latency calls mask the ranks that fail, and go on without them.
    """

    num_sms: int = 20
    """The SM budget of a normal call without a `config`."""

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        use_fabric: bool = False,
    ) -> None:
        peers = comm if group is None else group
        require(peers is not None, "a Buffer needs a group, or else a comm")
        super().__init__(peers, low_latency_mode, explicitly_destroy, enable_shrink)
        self.group = group
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self._islands = islands_of(peers)
        self._scratch: dict[bool, Tensor] = {}

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 works, which it does on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = Config(new_num_sms).num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        """The point that the current stream has reached, for a `previous_event`."""
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """None without a GPU."""
        return self._streams.hand_out(default_device())

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """A view, from byte `offset` on, of scratch memory as large as the constructor was told."""
        rdma = bool(use_rdma_buffer)
        total = self.num_rdma_bytes if rdma else self.num_nvl_bytes
        room = (total - offset) // dtype.itemsize
        shape = torch.Size([room] if size is None else size)
        require(
            offset >= 0 and 0 <= shape.numel() <= room,
            f"{list(shape)} of {dtype} from byte {offset} on do not fit the buffer's {total} bytes",
        )
        if rdma not in self._scratch:
            self._scratch[rdma] = torch.zeros(total, dtype=torch.uint8, device=default_device())
        end = offset + shape.numel() * dtype.itemsize
        return self._scratch[rdma][offset:end].view(dtype).view(shape)

    def destroy(self) -> None:
        super().destroy()
        self._scratch.clear()

    @uncompiled
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Previous = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Local. Returns the tokens for each rank, for each host (None if there is one) and for
        each expert, then bool [tokens, ranks] and the event."""
        islands = self._islands
        arguments = matrix("topk_idx", topk_idx), num_experts, islands.packed, islands.count
        positive("num_experts", num_experts)
        if self._streams.are_idle(previous_event, async_finish):
            return *count_routing(*arguments), EventOverlap()
        with Launch(self._streams, topk_idx.device, previous_event, async_finish) as launch:
            counted = count_routing(*arguments)
            launch.borrow(topk_idx)
            launch.share(*counted[2:])  # the counts lie in one allocation
        return *counted, launch.overlap

    @uncompiled
    def dispatch(
        self,
        x: Rows,
        handle: Sequence[Any] | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Previous = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Dispatched:
        """Sends each token once to each of its ranks, where rows lie by source rank, then token.

        Tokens follow `handle`, else `topk_idx`, else `is_token_in_rank`. The host waits for the
        counts, unless there is a handle or `num_worst_tokens` sets the rows of the output.

        Returns:
            The rows, their local expert ids and weights, each local expert's count rounded up to
            `expert_alignment`, the handle and the event. With a handle, only the first and last.
        """
        if self._shrink is not None:
            self._shrinking().masks.resume()
        sms, made, payload = _budget(config), self._normal.made, None
        if handle is not None:
            require(topk_idx is None and topk_weights is None, "a handle takes no top-k inputs")
            known, payload = expect("handle", handle, NormalHandle), Payload(x)
            plan = known._received_plan()
            source = Tokens(payload.rows, replay=plan, scales=payload.scales, sms=sms)
            with Launch(self._streams, payload.device, previous_event, async_finish) as launch:
                arrival = dispatch(known._group, payload, source, None, False)
                launch.share(arrival.routed.rows, arrival.routed.scales)
            return arrival.x, None, None, None, None, launch.overlap

        # The GPU idles while the host is here, so the usual call skips Python's checks.
        positive("expert_alignment", expert_alignment)
        by_ids = topk_idx is not None
        pair: Any = x if type(x) is tuple and len(x) == 2 else (x, None)
        rows, scales = pair
        routing: tuple[Any, Any, Any] = topk_idx, is_token_in_rank, num_tokens_per_expert
        if made and (experts := made[-1].experts_if_plain(rows, scales, *routing)):
            group = made[-1]
        else:
            payload = Payload(x)
            require(
                by_ids or (topk_weights is None and not num_worst_tokens),
                "topk_weights and num_worst_tokens need topk_idx",
            )
            rows, scales = payload.rows, payload.scales
            group, experts = self._group_for(payload, *routing), routing[2].numel()
            if not num_worst_tokens:
                check_may_wait(payload.device, "pass num_worst_tokens")

        source = Tokens(
            rows, topk_idx, topk_weights, None if by_ids else is_token_in_rank, None, "rank", 1,
            None, experts if by_ids else None, None, "float", scales, sms,
        )  # fmt: skip
        if by_ids and self._streams.are_idle(previous_event, async_finish):
            routed, ids, weights, _ = group.dispatch_packed(source, num_worst_tokens or None, True)
            overlap = EventOverlap()
        else:
            with Launch(self._streams, group.device, previous_event, async_finish) as launch:
                if not by_ids:
                    launch.borrow(routing[2])
                    counts = _total_expert_counts(group, routing[2])
                routed, ids, weights, _ = group.dispatch_packed(
                    source, num_worst_tokens or None, by_ids
                )
                launch.share(routed, weights)
            overlap = launch.overlap
        if by_ids:
            counts = list(routed.host_counts or ())
        if expert_alignment > 1:
            counts = [count + -count % expert_alignment for count in counts]
        known = (NormalHandle if group.islands == 1 else InternodeHandle)(group, routing[1], sms)
        known._set_plan(routed, overlap.event)
        received = routed.rows if routed.scales is None else (routed.rows, routed.scales)
        received = payload.as_given(routed) if payload else received
        return received, ids, weights, counts, known, overlap

    def _group_for(
        self, payload: Payload, topk_idx: Any, in_rank: Any, per_expert: Any
    ) -> DropInGroup:
        matrix("is_token_in_rank", in_rank)
        ranks, experts = (
            self.group_size,
            expect("num_tokens_per_expert", per_expert, Tensor).numel(),
        )
        top_k = (
            min(ranks, groups.MOST_TOP_K)
            if topk_idx is None
            else matrix("topk_idx", topk_idx).shape[1]
        )
        limits = Limits(payload.hidden, max(experts, ranks), top_k, groups.STREAM_TOKENS)
        return self._normal.at_least(payload.device, limits)

    @uncompiled
    def combine(
        self,
        x: Tensor,
        handle: Sequence[Any],
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: Previous = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sums each token's rows, after its biases. `topk_weights` multiply nothing: they are
        summed over the ranks too, slot by slot."""
        known, sms = expect("handle", handle, NormalHandle), _budget(config)
        group, plan = known._group, known._received_plan()
        if self._shrink is not None:
            self._shrinking().masks.resume()
        streams = self._streams
        plain = previous_event is None and topk_weights is None and not streams.handed_out
        comm = streams.on(group.device) if async_finish and plain else None
        if comm is not None and known._callers_stream == current_raw_stream(group.device):
            sums, end, used = group.combine_aside(x, plan, bias, sms, comm.cuda_stream)
            streams.latest = HoldingEvent(end, used, comm)
            return sums, None, EventOverlap(streams.latest)
        with Launch(streams, group.device, previous_event, async_finish) as launch:
            sums, weights = group.combine_ranks(x, topk_weights, plan, bias, sms)
            launch.share(sums, weights)
        return sums, weights, launch.overlap

    def internode_dispatch(
        self,
        x: Rows,
        handle: Sequence[Any] | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        config: Config | None = None,
        previous_event: Previous = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Dispatched:
        """`dispatch` without `num_worst_tokens`. Either works on any number of hosts."""
        return self.dispatch(
            x, handle, num_tokens_per_rank, num_tokens_per_rdma_rank, is_token_in_rank,
            num_tokens_per_expert, topk_idx, topk_weights, expert_alignment, 0, config,
            previous_event, async_finish, allocate_on_comm_stream,
        )  # fmt: skip

    internode_combine = combine


def _budget(config: Config | None) -> int:
    return Buffer.num_sms if config is None else expect("config", config, Config).num_sms


def _total_expert_counts(group: tokenyard.Group, per_expert: Tensor) -> list[int]:
    """Sums every rank's counts of this rank's experts, for a dispatch that has no ids to count.

    Each rank sends each other one token, which is the counts themselves.
    """
    ranks, mine = group.ranks, experts_of(group.rank, group.ranks, len(per_expert))
    tokens = per_expert.to(torch.int32).repeat(ranks, 1).view(torch.uint8)
    targets = torch.arange(ranks, device=group.device).unsqueeze(1)
    routed = group.dispatch(tokens, targets, layout="rank", num_experts=ranks, capacity=ranks)
    counts = routed.rows[: ranks - len(group.excluded)].cpu().view(torch.int32)
    return counts[:, mine.start : mine.stop].sum(0).tolist()
