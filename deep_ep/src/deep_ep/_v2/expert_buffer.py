"""Dispatch and combine for V2's `ElasticBuffer` and V2.5's `EPBuffer`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep._common import checks, groups
from deep_ep._common.checks import UsageError, expect, matrix, positive, require
from deep_ep._common.dispatch import Arrival, Payload, Rows, check_may_wait, dispatch
from deep_ep._common.events import EventHandle, EventOverlap
from deep_ep._common.groups import Groups, Limits, ObservedBuffer, Route, TransferGroups, aligned
from deep_ep._common.islands import islands_of
from deep_ep._common.peers import rank_and_size
from deep_ep._common.streams import STREAMS, Launch, Previous, event_of
from deep_ep._v2.base import RankedBuffer, barrier, sms_for_links, sms_of
from deep_ep._v2.handle import EPHandle, Settings, worst_case_rows
from tokenyard._drop_in import DropInGroup, Tokens, uncompiled

Received = tuple[Rows, Tensor | None, Tensor | None, EPHandle]
Returned = tuple[Any, ...] | EventOverlap
Bias = Tensor | tuple[Tensor, Tensor] | None

CAP = "num_max_tokens_per_rank"
EARLY_EXPERTS = 512
"""The constructor is not told the number of experts. A call with more gets a larger group."""
HINT_PER_TOKEN = 128
SMALL_BATCH = 256
"""Up to here latency counts, not the link, and Tokenyard's own budget is all the SMs."""
FEWEST_SMS, FEWEST_SMS_ALONE = 4, 64


class Routing(NamedTuple):
    """A dispatch's arguments that say where rows go. None is the default, or the handle's."""

    topk_idx: Tensor | None
    handle: EPHandle | None
    num_experts: int | None
    num_max_tokens_per_rank: int | None
    expert_alignment: int | None
    do_expand: bool
    do_cpu_sync: bool | None
    do_handle_copy: bool
    statistics: Tensor | None


class Timing(NamedTuple):
    """A call's arguments that say when it runs."""

    previous_event: Previous
    asynchronous: bool
    before_epilogue: Previous = None
    defers: bool = False

    def launch(self, device: torch.device) -> Launch:
        require(self.asynchronous or not self.defers, "defer_epilogue needs an asynchronous call")
        return Launch(STREAMS, device, self.previous_event, self.asynchronous)


def _window_tokens(cap: int) -> int:
    """A call with a larger cap streams. The floor leaves room for rows wider than foreseen."""
    return min(max(cap, 16), groups.STREAM_TOKENS) if cap else groups.STREAM_TOKENS


def _route_between_islands(hybrid: bool, multiple_reduction: bool) -> Route:
    """A relay adds up its island's rows, which counts as a second reduction."""
    return "relayed" if hybrid and multiple_reduction else "direct"


class ExpertBuffer(RankedBuffer, ObservedBuffer):
    _LANES = 1
    _SM_STEP = 2
    _GUARDS_TOPK_IDX = False

    def __init__(
        self,
        group: Any,
        num_bytes: int | None,
        shape: tuple[int, int, int],
        deterministic: bool,
        allow_hybrid_mode: bool,
        allow_multiple_reduction: bool,
        prefer_overlap_with_compute: bool,
        num_allocated_qps: int,
        timeouts: tuple[float, float | None],
        explicitly_destroy: bool,
    ) -> None:
        """`shape` is the token cap, hidden and top-k, and `timeouts` the CPU's and the GPU's."""
        super().__init__(group, allow_hybrid_mode, timeouts[0], explicitly_destroy)
        cap, hidden, top_k = shape
        self.num_max_tokens_per_rank = cap
        modes = allow_hybrid_mode, allow_multiple_reduction
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(group, *shape, False, *modes)
        self.num_bytes = num_bytes
        self.deterministic = deterministic
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or (65 if allow_hybrid_mode else 17)

        self._least = Limits(hidden or 1, self.num_ranks, top_k or 1, _window_tokens(cap))
        route = _route_between_islands(*modes)
        self._groups = Groups(group, self._LANES, route, timeouts[1], timeouts[0])
        self._transfers = TransferGroups(timeouts[1], timeouts[0])
        self.runtime = (self._groups, self._transfers)
        self._observe(self.num_ranks, self._groups)
        if cap and hidden and top_k:  # so that even the first call can be captured
            self._group_for(self._device, hidden, EARLY_EXPERTS, top_k)

    def _group_for(self, device: torch.device, *shape: int) -> DropInGroup:
        return self._groups.at_least(device, Limits(*map(max, self._least, (*shape, 0))))

    @classmethod
    def get_buffer_size_hint(
        cls,
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """What such a buffer allocates. Combine sets its size, so FP8 saves nothing.

        Large batches stream through the same window. The hint still rises a little with each
        token, because torchtitan raises a buffer's token cap only if it does.

        Collective, unless the group already has a buffer or has been asked about.
        """
        require(hidden > 0, f"hidden is {hidden}, but a buffer without num_bytes needs one")
        ranks, tokens = rank_and_size(group)[1], _window_tokens(num_max_tokens_per_rank)
        limits = Limits(hidden, max(EARLY_EXPERTS, ranks), num_topk or groups.MOST_TOP_K, tokens)
        route = _route_between_islands(allow_hybrid_mode, allow_multiple_reduction)
        window = limits.window_bytes(ranks, cls._LANES, route, islands_of(group).largest)
        return window + HINT_PER_TOKEN * max(0, num_max_tokens_per_rank - tokens)

    @uncompiled
    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 0,
        sm_write_gbs: float = 0,
    ) -> int:
        """The SMs that keep the slowest link busy, up to a third of the GPU.

        The rates of an SM describe DeepEP's kernels, so Tokenyard's own take their place.
        """
        require(num_scaleout_topk == 0, f"num_scaleout_topk is {num_scaleout_topk}, but must be 0")
        made, all_sms = self._groups.made, sms_of(self._device)
        if made and made[-1].window_memory == "host" and made[-1].sms:
            return min(aligned(made[-1].sms, self._SM_STEP), all_sms)  # more would be slower
        wanted = sms_for_links(
            self._device, self.num_ranks, nvlink_gbs, hosts=self.num_rdma_ranks,
            network_gbs=rdma_gbs, num_experts=num_experts, top_k=num_topk,
        )  # fmt: skip
        fewest = FEWEST_SMS if self.prefer_overlap_with_compute else FEWEST_SMS_ALONE
        return min(aligned(max(min(wanted, all_sms // 3), fewest), self._SM_STEP), all_sms)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """DeepEP's figure. Tokenyard has one endpoint for each rank, whatever it says."""
        wanted = 16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9)
        return min(wanted, self.num_allocated_qps)

    @uncompiled
    def _barrier(self, after_comm_stream: bool, with_cpu_sync: bool) -> None:
        made = self._groups.made
        group = made[-1] if made else self._group_for(self._device, 1, 1, 1)
        barrier(group, after_comm_stream, with_cpu_sync)

    @uncompiled
    def _dispatch(
        self,
        x: Rows,
        weights: Tensor | None,
        routing: Routing,
        num_sms: int,
        column_major: bool,
        timing: Timing,
    ) -> Returned:
        payload, cached = Payload(x), routing.handle
        launch = timing.launch(payload.device)
        if cached is None:
            topk_idx = matrix("topk_idx", routing.topk_idx)
            settings = self._resolve(routing, topk_idx.shape[1], num_sms)
            shape = payload.hidden, settings.num_experts, topk_idx.shape[1]
            group = self._group_for(payload.device, *shape)
            checks.check_tokens(group, payload.tokens, CAP, settings.num_max_tokens_per_rank)
            checks.check_statistics(group, routing.statistics, self._count_local(settings))
            capacity = self._capacity(routing, settings, topk_idx.shape[1])
        else:
            _check_cached(routing, expect("handle", cached, EPHandle))
            group, settings, topk_idx = cached._group, cached._settings, cached._topk_idx
            capacity = cached._expanded if routing.do_expand else cached._tokens
        sms = num_sms or _budget((cached or settings).num_sms, settings, timing)
        route = _route(routing, settings, topk_idx)
        source = Tokens(payload.rows, topk_weights=weights, scales=payload.scales, sms=sms, **route)
        if capacity is None:
            check_may_wait(payload.device, "pass do_cpu_sync=False")

        def finish(launch: Launch, sent: Any) -> Arrival:
            rows = None if source.replay else capacity
            arrival = dispatch(group, payload, source, rows, True, column_major, sent)
            if routing.statistics is not None:
                routing.statistics.add_(arrival.routed.counts)
            launch.borrow(routing.statistics)
            launch.share(arrival.routed, arrival.weights)
            return arrival

        def results_of(arrival: Arrival, ready: EventHandle | None) -> Received:
            handle = cached
            if handle is None:
                guards, experts = self._GUARDS_TOPK_IDX, self._count_local(settings)
                handle = EPHandle(group, settings, topk_idx, guards, experts, arrival)
                handle._copies = bool(routing.do_handle_copy)
                handle._set_plan(arrival.routed, ready)
            return arrival.x, arrival.ids, arrival.weights, handle

        if timing.defers and capacity is None:
            with launch:
                sent = group.send_packed(source)
            after = launch.overlap.event

            # On the communication stream, so that it overlaps what the caller has queued by then.
            def receive() -> Received:
                with Launch(STREAMS, payload.device, after) as second_half:
                    return results_of(finish(second_half, sent), None)

            launch.overlap.register_hook_after_wait(receive)
            return launch.overlap

        # With no counts to wait for, even a deferred call runs now, where it overlaps the most.
        with launch:
            first_half = None
            if (epilogue := event_of(timing.before_epilogue)) is not None:
                first_half = group.send_packed(source)
                if capacity is None:
                    first_half.counts()
                epilogue._wait()
            arrival = finish(launch, first_half)
        return _deliver(results_of(arrival, launch.overlap.event), launch.overlap, timing)

    def _count_local(self, settings: Settings) -> int:
        return len(groups.experts_of(self.rank_idx, self.num_ranks, settings.num_experts))

    def _resolve(self, routing: Routing, top_k: int, num_sms: int) -> Settings:
        experts, alignment = positive("num_experts", routing.num_experts), routing.expert_alignment
        alignment = positive("expert_alignment", 1 if alignment is None else alignment)
        cap = positive(CAP, routing.num_max_tokens_per_rank or self.num_max_tokens_per_rank)
        sms = num_sms or self.get_theoretical_num_sms(experts, top_k)
        expands = bool(routing.do_expand)
        return Settings(expands, experts, alignment, cap, sms, not num_sms, self.num_scaleup_ranks)

    def _capacity(self, routing: Routing, settings: Settings, top_k: int) -> int | None:
        if routing.do_cpu_sync is None or routing.do_cpu_sync:
            return None
        if settings.do_expand:
            return worst_case_rows(settings, self.num_ranks, self._count_local(settings), top_k)
        return self.num_ranks * settings.num_max_tokens_per_rank

    @uncompiled
    def _combine(
        self,
        x: Tensor,
        handle: EPHandle,
        weights: Tensor | None,
        bias: Bias,
        num_sms: int,
        timing: Timing,
    ) -> Returned:
        group, plan = expect("handle", handle, EPHandle)._group, handle._received_plan()
        launch, settings = timing.launch(group.device), handle._settings
        if settings.do_expand and len(matrix("x", x)) > handle._rows:
            x = x[: handle._rows]  # a GEMM's padding
        source: dict[str, Any] = {
            "sum": "per_rank" if self.allow_multiple_reduction else "exact",
            "weights": False,
            "side": weights,
            "sms": num_sms or _budget(handle.num_sms, settings, timing),
        }

        def paired(result: Any) -> tuple[Tensor, Tensor | None]:
            return (result, None) if weights is None else result

        # Of a deferred call's arguments, only the bias may still be unwritten.
        if timing.defers and bias is not None:
            with launch:
                pending = group.combine_send(x, plan, lend=True, **source)
            launch.overlap.register_hook_after_wait(lambda: paired(pending.receive(bias=bias)))
            return launch.overlap

        with launch:
            if (epilogue := event_of(timing.before_epilogue)) is None:
                results = paired(group.combine(x, plan, bias=bias, **source))
            else:
                pending = group.combine_send(x, plan, lend=True, **source)
                epilogue._wait()
                results = paired(pending.receive(bias=bias))
            launch.share(*results)
        return _deliver(results, launch.overlap, timing)


def _deliver(results: tuple[Any, ...], overlap: EventOverlap, timing: Timing) -> Returned:
    if not timing.defers:
        return *results, overlap
    overlap.register_hook_after_wait(lambda: results)
    return overlap


def _budget(sms: int, settings: Settings, timing: Timing) -> int | None:
    """A small synchronous call gets all SMs, unless the caller has set a budget."""
    estimated = settings.chose_sms and sms == settings.num_sms
    urgent = settings.num_max_tokens_per_rank <= SMALL_BATCH and not timing.asynchronous
    return None if estimated and urgent else sms


def _check_cached(routing: Routing, handle: EPHandle) -> None:
    require(
        routing.topk_idx is None and routing.statistics is None and not routing.do_cpu_sync,
        "a handle takes no topk_idx, cumulative_local_expert_recv_stats or do_cpu_sync",
    )
    for name in ("num_experts", "expert_alignment", CAP):
        given, inherited = getattr(routing, name), getattr(handle._settings, name)
        if given not in (None, inherited):
            raise UsageError(f"{name} is {given}, but the handle's is {inherited}")


def _route(routing: Routing, settings: Settings, topk_idx: Tensor) -> dict[str, Any]:
    """A plan has one layout, so a handle used in the other is routed again, to the same order."""
    if routing.handle is not None:
        if bool(routing.do_expand) == settings.do_expand:
            return {"replay": routing.handle._received_plan()}
        topk_idx = routing.handle.topk_idx
    layout = {"alignment": settings.expert_alignment} if routing.do_expand else {"layout": "rank"}
    return {"topk_idx": topk_idx, "num_experts": settings.num_experts, **layout}
