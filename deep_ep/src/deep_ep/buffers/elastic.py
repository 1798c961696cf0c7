"""V2's `ElasticBuffer`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from deep_ep._common.checks import UsageError, matrix, require
from deep_ep._common.dispatch import Rows
from deep_ep._common.events import EventOverlap
from deep_ep._common.groups import GRANULE, aligned
from deep_ep._common.peers import rank_and_size
from deep_ep._common.streams import Previous
from deep_ep._transfers import pipeline
from deep_ep._transfers.engram import Fetched, Layout, Tables
from deep_ep._transfers.sessions import Gathers, Shapes, session_bytes
from deep_ep._v2.expert_buffer import Bias, ExpertBuffer, Routing, Timing
from deep_ep._v2.handle import EPHandle

__all__ = ["EPHandle", "ElasticBuffer"]

T = TypeVar("T")

Dispatched = tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]
Combined = tuple[Tensor, Tensor | None, EventOverlap]


class ElasticBuffer(ExpertBuffer):
    """Dispatch and combine for any batch, always in deterministic order.

    Given the token cap, `hidden` and `num_topk`, the constructor allocates the window. Otherwise
    the first dispatch does. `num_bytes` is only recorded. Engram, pipeline transfers and
    all-gathers each have memory of their own, so one buffer can serve them all at once.
    """

    _tables: Tables | None = None
    _pipes: pipeline.Pipeline | None = None
    _sessions: Gathers | None = None

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float | None = None,
        explicitly_destroy: bool = False,
    ) -> None:
        super().__init__(
            group,
            num_bytes,
            (num_max_tokens_per_rank, hidden, num_topk),
            deterministic,
            allow_hybrid_mode,
            allow_multiple_reduction,
            prefer_overlap_with_compute,
            num_allocated_qps,
            (num_cpu_timeout_secs, num_gpu_timeout_secs),
            explicitly_destroy,
        )

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """The current stream goes on once every rank's has come this far."""
        self._barrier(use_comm_stream, with_cpu_sync)

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Previous = None,
        previous_event_before_epilogue: Previous = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> Dispatched:
        """Takes tokens to their experts' ranks, by `topk_idx` or as `handle` did before.

        There is a row for each token, or with `do_expand` for each token and local expert, grouped
        by expert and padded with zeros. Without `do_cpu_sync`, outputs have the worst case's rows.

        Returns:
            The rows, their local expert ids (None if expanded) and weights, the handle, the event.
        """
        routing = Routing(
            topk_idx, handle, num_experts, num_max_tokens_per_rank, expert_alignment, do_expand,
            do_cpu_sync, do_handle_copy, cumulative_local_expert_recv_stats,
        )  # fmt: skip
        timing = Timing(previous_event, async_with_compute_stream, previous_event_before_epilogue)
        column_major = use_tma_aligned_col_major_sf
        results = self._dispatch(x, topk_weights, routing, num_sms, column_major, timing)
        return cast(Dispatched, results)

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Previous = None,
        previous_event_before_epilogue: Previous = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Combined:
        """Sums each token's rows, after its biases. `topk_weights` multiply nothing: each slot's
        goes home from the rank of its expert."""
        timing = Timing(previous_event, async_with_compute_stream, previous_event_before_epilogue)
        return cast(Combined, self._combine(x, handle, topk_weights, bias, num_sms, timing))

    def _drop_tensors(self) -> None:
        self._tables = self._pipes = self._sessions = None

    def _prepared(self, part: T | None, step: str) -> T:
        require(self.runtime is not None, "the buffer has been destroyed")
        if part is None:
            raise UsageError(f"call {step} first")
        return part

    # ---- Engram ----

    @staticmethod
    def get_engram_storage_size_hint(
        num_entries: int,
        hidden: int,
        num_max_tokens_per_rank: int,
        dtype: torch.dtype = torch.bfloat16,
    ) -> tuple[int, int]:
        """The bytes on the GPU and on the host. FP8 is taken to have a scale for 128 channels."""
        scales = aligned(hidden, 128) // 128 if dtype.itemsize == 1 else 0
        return GRANULE, Layout((num_entries,), hidden, dtype, scales).checked().nbytes

    def engram_write(self, storage: Tensor, sf: Tensor | None = None) -> None:
        """Collective: copies this rank's rows to host memory. `sf` has all ranks' scales."""
        entries, hidden = matrix("storage", storage).shape
        scales = 0 if sf is None else matrix("sf", sf).shape[1]
        layout = Layout((entries,), hidden, storage.dtype, scales).checked()
        self._tables = self._tables or Tables(self._transfers, self.group, on_host=True)
        self._tables.arrange(layout)
        self._tables.write([storage], None if sf is None else [sf])

    def engram_fetch(
        self, indices: Tensor, num_qps: int = 0, use_tma_aligned_col_major_sf: bool = False
    ) -> Callable[[], Fetched]:
        """Starts to read the rows `owner * entries + row` that [tokens, n] name.

        Returns:
            A hook, which gives [tokens, n * hidden] and the scales or None.
        """
        tables = self._prepared(self._tables, "engram_write")
        return tables.fetch(matrix("indices", indices)[None], use_tma_aligned_col_major_sf)[0]

    # ---- Pipeline transfers ----

    @staticmethod
    def get_pp_buffer_size_hint(num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> int:
        return pipeline.size_hint(num_max_tensor_bytes, num_max_inflight_tensors)

    def pp_set_config(self, num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> None:
        """Collective: allocates as `PPBuffer` does. Tensors that are still in flight are lost."""
        self._transfers.check_awake()
        old, self._pipes = self._pipes, None
        if old is not None:
            self._transfers.drop(*old.groups)
        room = num_max_tensor_bytes, num_max_inflight_tensors
        self._pipes = pipeline.Pipeline(self._transfers, self.group, *room)

    def pp_send(self, t: Tensor, dst_rank_idx: int, num_sms: int = 0) -> None:
        self._prepared(self._pipes, "pp_set_config").send(t, dst_rank_idx, num_sms)

    def pp_recv(self, t: Tensor, src_rank_idx: int, num_sms: int = 0) -> None:
        self._prepared(self._pipes, "pp_set_config").receive(t, src_rank_idx, num_sms)

    # ---- All-gather ----

    @staticmethod
    def get_agrs_num_max_session_bytes(group: Any, shapes: Shapes, dtype: torch.dtype) -> int:
        """What a session takes that gathers a tensor of each of these shapes."""
        return session_bytes(rank_and_size(group)[1], shapes, dtype)

    @staticmethod
    def get_agrs_buffer_size_hint(group: Any, num_max_session_bytes: int) -> int:
        return aligned(num_max_session_bytes, GRANULE)

    def agrs_set_config(
        self, num_max_session_bytes: int, num_max_all_gathers_per_session: int
    ) -> None:
        """Collective: allocates the sessions' memory. Only their bytes are limited."""
        if self._sessions is None:
            self._sessions = Gathers(self._transfers, self.group, num_max_session_bytes)
        else:
            self._sessions.resize(num_max_session_bytes)

    def create_agrs_session(self) -> None:
        self._prepared(self._sessions, "agrs_set_config").begin()

    def destroy_agrs_session(self) -> None:
        """The current stream waits for the session's gathers, whose results then end."""
        self._prepared(self._sessions, "agrs_set_config").end()

    @contextlib.contextmanager
    def agrs_new_session(self, enabled: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if enabled:
                self.create_agrs_session()
                stack.callback(self.destroy_agrs_session)
            yield

    def agrs_get_inplace_tensor(
        self, shapes: Shapes, dtype: torch.dtype
    ) -> Tensor | tuple[Tensor, ...]:
        """This rank's slots in the next gathers. One that is gathered from there is not copied."""
        return self._prepared(self._sessions, "agrs_set_config").own_slots(shapes, dtype)

    def all_gather(self, t: Tensor | Sequence[Tensor]) -> tuple[Any, ...]:
        """Returns [ranks, *shape] for each tensor, then a function that waits for them."""
        return self._prepared(self._sessions, "agrs_set_config").all_gather(t)
