"""The low-latency half of V1's `Buffer`."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tokenyard
from deep_ep._common import checks
from deep_ep._common.checks import UsageError, expect, matrix, positive, refuse, require
from deep_ep._common.events import EventOverlap
from deep_ep._common.groups import (
    Groups,
    Limits,
    ObservedBuffer,
    default_device,
    experts_of,
)
from deep_ep._common.peers import rank_and_size
from deep_ep._common.streams import CommStreams, Launch
from deep_ep._common.zero_copy import Staging
from deep_ep._shrink import replays
from deep_ep._shrink.retry import RetryingGroup, check_members
from deep_ep._shrink.shrink import Shrink
from deep_ep._v1 import encodings
from deep_ep._v1.config import TYPICAL_TOP_K
from deep_ep._v1.handles import LowLatencyHandle
from tokenyard._drop_in import DropInGroup, default_timeout, is_capturing, uncompiled

CAP = "num_max_dispatch_tokens_per_rank"
LANES = 2
"""The hooks that may be pending at once."""

Hook = Callable[[], None] | None
Encode = Callable[[Tensor, torch.Size], encodings.Encoded]
Dispatched = tuple[Any, Tensor, Sequence[Any], EventOverlap, Hook]

_MASK_TIMEOUT = 100.0
"""The seconds after which `enable_shrink` masks a rank, even one that is only late."""
_SMS_BESIDE_A_GEMM = 32
"""What a caller with `src_signals` leaves to a combine."""


class LowLatencyBuffer(ObservedBuffer):
    _TIMEOUT: float | None = None

    def __init__(
        self, peers: Any, low_latency_mode: bool, explicitly_destroy: bool, enable_shrink: bool
    ) -> None:
        super().__init__(explicitly_destroy)
        self.rank, self.group_size = rank_and_size(peers)
        self.low_latency_mode = low_latency_mode
        self._streams = CommStreams()
        self._fp8_combine = _is_set("TOKENYARD_FP8_COMBINE")
        self.enable_shrink = enable_shrink
        masks_after = self._TIMEOUT or default_timeout() or _MASK_TIMEOUT
        self._shrink = shrink = Shrink(peers, masks_after) if enable_shrink else None
        make = shrink.groups if shrink else partial(Groups, peers, timeout=self._TIMEOUT)
        self._low_latency = make(LANES, "direct")
        self._normal = make(1, "relayed")
        self._staging = shrink.staging if shrink else Staging()
        self.runtime = (self._normal, self._low_latency, *([shrink.control] if shrink else []))
        self._observe(self.group_size, self._normal, self._low_latency)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """What low-latency mode will allocate at top-8, with eight ranks on a host."""
        limits = Limits(hidden, num_experts, TYPICAL_TOP_K, num_max_dispatch_tokens_per_rank)
        return limits.window_bytes(num_ranks, LANES, "direct")

    def destroy(self) -> None:
        if self._shrink is not None and self.explicitly_destroy:
            replays.forget(self._shrink.masks)
        super().destroy()
        self._staging.clear()

    def _sleepers(self) -> list[DropInGroup]:
        """The groups that find failures are on the CPU, and stay awake."""
        groups = super()._sleepers()
        return [g for g in groups if self._shrink is None or g not in self._shrink.control.made]

    def sleep(self) -> None:
        self._despite_failures(super().sleep)

    def wake(self) -> None:
        self._despite_failures(super().wake)

    def _despite_failures(self, meeting: Callable[[], None]) -> None:
        if self._shrink is None:
            meeting()
        else:
            self._shrink.masks.retry(meeting)

    @uncompiled
    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """No call leaves anything to clean. With `enable_shrink`, masks the ranks that miss it."""
        if self._shrink is not None and not is_capturing(default_device()):
            check_members(self._shrinking().masks)

    def _caller(self, group: DropInGroup) -> tokenyard.Group | RetryingGroup:
        if self._shrink is None:
            return group
        masks = self._shrink.masks
        if not is_capturing(group.device):
            return RetryingGroup(masks, group)
        masks.check_unmasked()
        replays.resume_before_replays(masks)
        return group

    def _launch(self, device: torch.device, asynchronous: bool, hooked: bool) -> Launch:
        """These kernels take every SM, so another stream would overlap nothing. It would only keep
        the allocator from reusing their large outputs."""
        require(self.low_latency_mode, "this call needs a buffer made with low_latency_mode=True")
        require(not (asynchronous and hooked), "async_finish excludes return_recv_hook")
        return Launch(self._streams, device, None, asynchronous, stays=True)

    @uncompiled
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        use_ue8m0_for_sf: bool = False,
    ) -> Dispatched:
        """Sends each token to each of its experts. Only with `enable_shrink` does the host wait.

        To `dispatch_wait_recv_cost_stats`, int64 [ranks], it adds the nanoseconds that it waited
        for each rank.

        Returns:
            The rows as [local experts, ranks * the token cap, hidden], paired with column-major
            scales if `use_fp8`; each expert's count; the handle; the event; and with
            `return_recv_hook` the receive half, before which none of them is valid. With
            `use_nvfp4`, rows and scales are views in the order that FlashInfer's GEMM takes.
        """
        require(not (use_fp8 and use_nvfp4), "use_nvfp4 needs use_fp8=False")
        if use_nvfp4 and use_ue8m0_for_sf:
            raise checks.unsupported("use_ue8m0_for_sf")
        encode: Encode = encodings.plain
        if use_fp8:
            encode = partial(encodings.fp8, round_scale, use_ue8m0)
        elif use_nvfp4:
            encode = partial(encodings.nvfp4, x_global_scale)
        return self._dispatch(
            x, matrix("x", x).shape[1], encode, topk_idx, num_max_dispatch_tokens_per_rank,
            num_experts, async_finish, return_recv_hook, cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
        )  # fmt: skip

    @uncompiled
    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        scales: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        per_token_scale: Tensor | None = None,
        swizzle_scales: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> Dispatched:
        """`low_latency_dispatch` of tokens in FP4, which have a scale for each 16 channels.

        Its first result is the rows; their scales, as with `use_nvfp4` if `swizzle_scales`; and
        with a `per_token_scale`, that of each row.
        """
        top_k = matrix("topk_idx", topk_idx).shape[1]
        encode = partial(encodings.given_fp4, scales, per_token_scale, top_k, bool(swizzle_scales))
        return self._dispatch(
            x, 2 * matrix("x", x).shape[1], encode, topk_idx, num_max_dispatch_tokens_per_rank,
            num_experts, async_finish, return_recv_hook,
        )  # fmt: skip

    def _dispatch(
        self,
        x: Tensor,
        hidden: int,
        encode: Encode,
        topk_idx: Tensor,
        cap: int,
        num_experts: int,
        async_finish: bool,
        return_recv_hook: bool,
        statistics: Tensor | None = None,
        waits: Tensor | None = None,
    ) -> Dispatched:
        launch = self._launch(x.device, async_finish, return_recv_hook)
        columns = hidden * ((x.itemsize + 1) // 2)
        top_k = matrix("topk_idx", topk_idx).shape[1]
        limits = Limits(columns, positive("num_experts", num_experts), top_k, positive(CAP, cap))
        group = self._low_latency.at_least(x.device, limits)
        experts = len(experts_of(self.rank, self.group_size, num_experts))
        caller = self._caller(group)
        checks.check_tokens(caller, len(x), CAP, cap)
        checks.check_statistics(caller, statistics, experts)
        checks.check_waits(caller, "dispatch", waits, self.group_size)

        shape = torch.Size((experts, self.group_size * cap, hidden))
        handle = LowLatencyHandle(group, topk_idx, shape, num_experts)
        try:
            source, result, rows, scales, blocked, weights = encode(x, shape)
        except UsageError as error:
            refuse(caller, str(error))
        source |= {"expert_stride": shape[1], "num_experts": num_experts}
        counts = x.new_empty(experts, dtype=torch.int32)
        out = tokenyard.Outputs(rows.flatten(0, 1), scales, weights, counts=counts)
        target: dict[str, Any] = {"out": out, "blocked_scales": blocked, "waits": waits}

        def received(routed: tokenyard.Routed) -> None:
            handle._set_plan(routed, None)
            if statistics is not None:
                statistics.add_(counts)

        with launch:
            if return_recv_hook:
                pending = caller.dispatch_send(x, topk_idx, **source)
            else:
                received(caller.dispatch(x, topk_idx, **source, **target))
        hook = None
        if return_recv_hook:
            hook = uncompiled(lambda: received(pending.receive(**target)))
        return result, counts, handle, launch.overlap, hook

    @uncompiled
    def get_next_low_latency_combine_buffer(self, handle: Sequence[Any]) -> Tensor:
        """Where to write the experts' results for the next combine with `zero_copy`.

        The combine then reads them in place. All ranks must call this in step.
        """
        known = expect("handle", handle, LowLatencyHandle)
        return self._staging.next(known._group, known._shape, known._num_experts)

    @uncompiled
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Sequence[Any],
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        use_fp8: bool | None = None,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Sums each token's rows, times their weights, in slot order and with one rounding.

        Rows travel without loss, whatever `use_logfmt` says, unless `use_fp8` or else
        TOKENYARD_FP8_COMBINE asks for MXFP8. The statistics are as in dispatch.

        With `overlap`, a GEMM may still be writing `x`. Each `block_m` rows of an expert leave, on
        `num_sms` SMs, once their entry of `comp_signal` has reached `threshold`. Or all of its rows
        do, once its entry of `src_signals` has reached `src_signal_expect_value`.
        """
        if overlap and self._shrink is not None:
            raise checks.unsupported("overlap with enable_shrink")
        known = expect("handle", handle, LowLatencyHandle)
        group, plan = known._group, known._received_plan()
        caller, waits = self._caller(group), combine_wait_recv_cost_stats
        launch = self._launch(group.device, async_finish, return_recv_hook)
        expect("topk_weights", topk_weights, Tensor)
        if expect("x", x, Tensor).dim() != 3 or x.shape[:2] != known._shape[:2]:
            refuse(caller, f"x has shape {list(x.shape)}, but arrived as {list(known._shape)}")
        if matrix("topk_idx", topk_idx).shape != topk_weights.shape:
            shapes = f"{list(topk_idx.shape)} and {list(topk_weights.shape)}"
            refuse(caller, f"topk_idx and topk_weights have different shapes, {shapes}")
        checks.check_waits(caller, "combine", waits, self.group_size)
        stage = self._staging.latest(group, x.shape) if zero_copy else None
        source: dict[str, Any] = {"buffer": stage and stage.buffer}
        if self._fp8_combine if use_fp8 is None else use_fp8:
            source = {"buffer": None, "cast": "mxfp8"}  # only a copy can be cast
        if overlap and (comp_signal is None) == (src_signals is None):
            refuse(caller, "overlap needs one of comp_signal and src_signals")
        if overlap and stage is None and not x.is_contiguous():  # a copy would precede the GEMM
            refuse(caller, f"overlap needs a contiguous x, but its strides are {x.stride()}")
        if overlap and comp_signal is not None:
            source |= {"buffer": None, "ready": (comp_signal, block_m, threshold), "sms": num_sms}
        elif overlap:
            ready = src_signals, x.shape[1], src_signal_expect_value
            source |= {"buffer": None, "ready": ready, "sms": _SMS_BESIDE_A_GEMM}

        with launch:
            if not known._was_routed_by(topk_idx):
                topk_weights = _without_dropped(topk_weights, topk_idx)
            rows = (x if stage is None else stage.rows).flatten(0, 1)
            source["weights"] = topk_weights
            if not (return_recv_hook or overlap):
                sums = caller.combine(rows, plan, out=out, waits=waits, **source)
                return sums, launch.overlap, None
            sums = rows.new_empty((len(topk_idx), rows.shape[1])) if out is None else out
            pending = caller.combine_send(rows, plan, **source)
            if not return_recv_hook:
                return pending.receive(out=sums, waits=waits), launch.overlap, None

        @uncompiled
        def hook() -> None:
            if stage is not None:
                stage.busy = False
            pending.receive(out=sums, waits=waits)

        if stage is not None:
            stage.busy = True
        return sums, launch.overlap, hook

    @uncompiled
    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Every rank that is not masked makes this call, and so does one that is to be unmasked.

        It takes effect at once, also for graphs.
        """
        shrink = self._shrinking()
        within = isinstance(rank_to_mask, int) and 0 <= rank_to_mask < self.group_size
        require(within, f"rank_to_mask is {rank_to_mask!r}, but there are {self.group_size} ranks")
        if mask:
            shrink.mask({rank_to_mask})
        else:
            shrink.unmask({rank_to_mask}, patient=True)

    @uncompiled
    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fills int32 [ranks] with 1 for each masked rank, in stream order. The host never waits.

        That includes a rank that has failed in a graph, which the next call or replay masks.
        """
        masks, status = self._shrinking().masks, expect("mask_status", mask_status, Tensor)
        fits = (status.dtype, status.shape) == (torch.int32, (self.group_size,))
        require(fits, f"mask_status must be int32 [{self.group_size}]")
        status.copy_(masks.query())

    @uncompiled
    def low_latency_clean_mask_buffer(self) -> None:
        """Collective: unmasks the ranks that make this call too. It waits for none that is dead."""
        self._shrinking().unmask(set(range(self.group_size)), patient=False)

    def _shrinking(self) -> Shrink:
        require(self.runtime is not None, "the buffer has been destroyed")
        if self._shrink is None:
            raise UsageError("this call needs a buffer made with enable_shrink=True")
        return self._shrink


def _is_set(variable: str) -> bool:
    value = os.environ.get(variable) or "0"
    require(value in ("0", "1"), f"{variable} is {value!r}, but must be 0 or 1")
    return value == "1"


def _without_dropped(weights: Tensor, topk_idx: Tensor) -> Tensor:
    """The plan is the dispatch's, but the caller may have set more slots to -1 since.

    This is `weights.masked_fill(topk_idx < 0, 0)` in one kernel.
    """
    masked: Tensor = torch.ops.aten.threshold_backward(weights.float(), topk_idx, -1)
    return masked
