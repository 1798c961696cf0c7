"""The group: its creation, dispatch and combine, recovery and teardown."""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar, overload

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from tokenyard import _native
from tokenyard._calls import autograd, tracing
from tokenyard._calls.arguments import (
    Bias,
    Capacity,
    Cast,
    CombineCast,
    CombineOut,
    Layout,
    Overflow,
    Ready,
    Results,
    ScaleFormat,
    Sum,
    Tokens,
    scale_layout,
)
from tokenyard._calls.pending import PendingCombine, PendingDispatch
from tokenyard._calls.routed import Outputs, Plan, Routed, weights_for_replay
from tokenyard._diagnostics import metrics
from tokenyard._diagnostics.diagnosis import Diagnosis
from tokenyard._diagnostics.metrics import Metrics, Stats
from tokenyard._diagnostics.profile import Profile
from tokenyard._errors import ArgumentError, ArgumentTypeError, Error, PeerError
from tokenyard._experts.layer import LayerRunner
from tokenyard._runtime import lifetime
from tokenyard._runtime.buffer import Buffer
from tokenyard._runtime.checks import is_capturing, seconds, some_ranks, uncompiled
from tokenyard._runtime.limits import MEMORIES, ROUTES, Limits, Route, resolve
from tokenyard._runtime.placement import Placement, Placements, Seating, Seats
from tokenyard._runtime.rendezvous import Bootstrap, join
from tokenyard._runtime.steps import Steps
from tokenyard._runtime.watch import MemberWatch
from tokenyard._transfers.messages import Messenger
from tokenyard._transfers.storage import Memory, Storage

_FOR_EVER = 1e9
"""The most seconds that the library takes."""

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Group(LayerRunner, Messenger):
    """The ranks of an expert-parallel layer, or of many such layers.

    Creation, dispatch and combine are collective: every rank makes the same calls in the same
    order, even with no tokens. A group that is only for transfers leaves out `hidden`,
    `num_experts` and `top_k`.

    Args:
        process_group: a `torch.distributed` group of any backend, None for the default one, a
            `DeviceMesh` of one dimension, an mpi4py communicator or a `Rendezvous`. It only carries
            addresses, and is not used once the group exists.
        hidden: with `dtype`, the row that windows are sized for. Calls may use other rows.
        num_experts: of all ranks together; the limit for a call.
        top_k: the limit for a call.
        max_tokens: the tokens that a window holds at once. Larger batches stream through it.
        device: "cuda" is the current GPU.
        timeout: the seconds that a call may wait for a peer. By default TOKENYARD_TIMEOUT, or else
            600 for a rank that has a heartbeat and 30 for any other.
        placement: the rank of each expert. By default ranks hold consecutive experts.
        spare_experts: the seats that each rank has for replicas; see `Group.placement`.
        lanes: the calls that may be between their halves at once.
        sms: the SMs that a kernel may use. By default, what `sm_budget` finds.
        window_memory: by default TOKENYARD_WINDOW_MEMORY, or else "device", or "host" where GPUs
            lack peer access.
        join_timeout: the seconds to wait for all ranks to reach this constructor, and for a live
            one to reach `create_buffer`, `create_storage` or `diagnose`.
        joins: this process replaces a rank of a running group, whose others call `admit`.
        message_bytes: prepares for `send` and `receive`, with room for `messages` of this size from
            each partner.
        messages: by default 2.
        partners: the ranks that this one exchanges messages with, each of which names it too. By
            default all others.
        collectives: prepares for a storage's `all_gather`, `reduce_scatter` and `all_reduce`.
        lookups: and for its `lookup`.
        route: how rows cross the network between islands, the sets of ranks that can map each
            other's memory. By default "direct" up to a `max_tokens` of 512, and "relayed" beyond.
        island_ranks: cuts the ranks into islands of this many, even on one host.
        network_provider: libfabric's name for it. By default the best.
        network_interface: by default the nearest NIC.

    The last four default to TOKENYARD_ROUTE, TOKENYARD_ISLAND_RANKS, TOKENYARD_PROVIDER and
    TOKENYARD_INTERFACE, where those are set.
    """

    def __init__(
        self,
        process_group: Any = None,
        *,
        hidden: int | None = None,
        num_experts: int | None = None,
        top_k: int | None = None,
        max_tokens: int = 128,
        device: torch.device | str | int = "cuda",
        timeout: float | None = None,
        dtype: torch.dtype = torch.bfloat16,
        placement: Sequence[int] | Tensor | None = None,
        spare_experts: int = 0,
        lanes: int = 2,
        sms: int | None = None,
        window_memory: Literal["device", "host"] | None = None,
        join_timeout: float = 300.0,
        joins: bool = False,
        message_bytes: int = 0,
        messages: int | None = None,
        partners: Iterable[int] | None = None,
        collectives: bool = False,
        lookups: bool = False,
        route: Route = None,
        island_ranks: int | None = None,
        network_provider: str | None = None,
        network_interface: str | None = None,
    ) -> None:
        bootstrap = join(process_group, join_timeout)
        with bootstrap.attend(joins):
            with bootstrap.fail_together("joining"):
                self.device = resolve(device)
                limits = Limits.checked(
                    bootstrap.ranks, hidden, dtype, num_experts, top_k, max_tokens, lanes, route,
                    island_ranks, spare_experts, placement, message_bytes, messages, partners,
                    collectives, lookups,
                )  # fmt: skip
                options = lifetime.options(
                    self.device, timeout, sms, window_memory, network_provider, network_interface
                )
            self._owner: lifetime.Owner | None = lifetime.Owner(
                bootstrap, joins, join_timeout, self.device, limits, options
            )
        self._native = self._owner.native
        self._bootstrap = bootstrap._replace(gather=self._native.all_gather)
        info = self._native.info()

        self.rank = bootstrap.rank
        self.ranks = bootstrap.ranks
        self.hidden: int = limits.hidden
        self.dtype: torch.dtype = dtype
        self.num_experts = limits.num_experts
        self.top_k = limits.top_k
        self.max_tokens = limits.max_tokens
        self.split_tokens: int = info["split_tokens"]
        """The tokens that a split call holds without `lend`. At most `max_tokens`."""
        self.lanes: int = limits.lanes
        self.timeout: float | None = timeout or _native.default_timeout()
        """As given, or from TOKENYARD_TIMEOUT."""
        self.local_experts: tuple[int, ...] = info["local_experts"]
        """The global ids of this rank's experts, ascending: local expert `e` is the `e`-th."""
        self.num_local_experts = len(self.local_experts)
        self.spare_experts = limits.spare_experts
        seating = Seating(self.ranks, self.num_experts, self.spare_experts)
        self._placements = Placements(self._native, self.device, self.rank, seating)
        self._homes = limits.placement
        self._has_first_ranks = not joins
        """Whether all ranks have been there since creation, and so have built the same layers."""
        self._handle = self._owner.handle
        self._steps = Steps(self._native)
        self._layer_tags = itertools.count(2)  # a compiler takes 0 and 1 for constants
        self._read_state()

    def _read_state(self) -> None:
        """Reads the attributes that a recovery may change."""
        info = self._native.info()
        members = info["members"]
        self._epoch += 1
        self._bootstrap = self._bootstrap._replace(members=members)
        self._reported: set[int] = set()
        """The members that an admission has failed for. The next one awaits their replacements."""
        self.excluded: tuple[int, ...] = tuple(sorted(set(range(self.ranks)).difference(members)))
        """The ranks that the group goes on without."""
        self._calls_ahead: int = info["calls_ahead"]
        self._calls_kept: int = info["calls_kept"]
        self.sms: int = info["sms"]
        """The default SM budget of a call; 0 on a CPU."""
        self.ranks_on_device: int = info["ranks_on_device"]
        self.window_bytes: int = info["window_bytes"]
        self.window_memory: str | None = MEMORIES[info["window_memory"]]
        self.path: str = info["path"]
        """The code that moves rows, such as "bulk" or "avx2"."""
        self.islands: int = info["islands"]
        self.island_of: tuple[int, ...] = info["island_of"]
        """For each rank; -1 if it is excluded."""
        self.route: str | None = ROUTES[info["route"]]
        """None on one island, as are the next three."""
        self.network_provider: str | None = info["network_provider"] or None
        self.network_interface: str | None = info["network_interface"] or None
        self.network_memory: str | None = MEMORIES[info["network_memory"]]
        """Where the NIC reads and writes rows: "device" or "host"."""
        self.fallback: str | None = info["fallback"] or None
        """Why rows take a slower way than the hardware should allow."""
        self._plan_words, self._choice_words = info["plan_words"], info["choice_words"]

    @property
    def calls_ahead(self) -> int:
        """The calls that this rank had finished before the last recovery, and another had not."""
        self._native.resume(False)
        return self._calls_ahead

    @property
    def calls_kept(self) -> int:
        """The calls since creation that all ranks had finished at the last recovery."""
        self._native.resume(False)
        return self._calls_kept

    @property
    def process_group(self) -> ProcessGroup | None:
        """The `torch.distributed` group that this was made from or last admitted with, if any."""
        return self._bootstrap.process_group

    @property
    def _mesh(self) -> DeviceMesh | None:
        """The mesh that `process_group` was given as, if any."""
        return self._bootstrap.mesh

    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        capacity: Capacity = None,
        overflow: Overflow = "raise",
        layout: Layout = "expert",
        alignment: int = 1,
        expert_stride: int | None = None,
        num_experts: int | None = None,
        placement: Placement | None = None,
        tag: int = 0,
        mask: Tensor | None = None,
        replay: Plan | None = None,
        cast: Cast = None,
        scale_format: ScaleFormat = "float",
        global_scale: Tensor | None = None,
        scales: Tensor | None = None,
        column_major_scales: bool = False,
        blocked_scales: bool = False,
        out: Tensor | Outputs | None = None,
        sms: int | None = None,
        waits: Tensor | None = None,
    ) -> Routed:
        """Takes each token to the ranks that hold its experts.

        Args:
            x: [tokens, hidden] of bfloat16, float16, float32 or any one-byte dtype.
            topk_idx: [tokens, top_k] of any integer dtype. -1 is no expert.
            topk_weights: [tokens, top_k] of any float dtype. `combine` applies them as they
                are now, so the tensor may be changed or reused at once.
            capacity: the rows of the output. "exact" makes the host wait for the counts.
                "worst_case" (see `worst_case_rows`) and a number do not. The default is "exact",
                and "worst_case" while a CUDA graph is being captured.
            overflow: with "drop", in layout "expert", choices that find no room in the capacity or
                the `expert_stride` are dropped, and add nothing to any sum. `Routed.dropped`
                counts them.
            layout: "expert" gives a row for each token and local expert, grouped by expert.
                "rank" gives a row for each token that chose any local expert.
            alignment: pads each expert's rows with zeros to a multiple of this.
            expert_stride: starts expert `e` at row `e * expert_stride`, which sets the capacity.
            num_experts: fewer than the group's, for this call.
            placement: where this layer's experts sit. The local experts are then its seats.
            tag: says which dispatch this is, such as its layer's number; 0 for none. Ranks whose
                tags differ get a `MismatchError`.
            mask: bool [tokens, ranks] instead of `topk_idx`, in layout "rank".
            replay: an earlier result instead of `topk_idx`. Rows land where they did then.
            cast: turns bfloat16 into FP8 E4M3 on the way, with a scale for each 128 channels or
                for each token, or into MXFP8 or NVFP4. Gradients pass through `Routed.dequantize`.
            scale_format: of the first two casts. "ue8m0" packs four exponent bytes into an int32.
            global_scale: one float32, the same on all ranks, which multiplies NVFP4's scales.
            scales: [tokens, scales] of a one- or four-byte dtype, for an `x` already quantised.
            column_major_scales: lays received scales out as DeepGEMM reads them.
            blocked_scales: or in blocks of 128 rows, as block-scaled GEMMs do.
            out: where to put the rows, whose number sets the capacity, and other arrays.
            sms: the SM budget of this call.
            waits: int64 [ranks], to which the call adds the nanoseconds that it waited for each.
        """
        if replay is not None:
            topk_weights = weights_for_replay(replay, topk_weights)
        if global_scale is not None:
            global_scale = self._keep_scale(global_scale)
        source = (
            x, topk_idx, topk_weights, mask, replay, layout, alignment, expert_stride, num_experts,
            cast, scale_format, scales, sms, placement, tag, overflow, global_scale, False,
            None, is_grad_enabled(),
        )  # fmt: skip
        target = (capacity, scale_layout(column_major_scales, blocked_scales), out, None, waits)
        if is_compiling():
            return tracing.dispatch(self, Tokens(*source), target)
        result = self._native.dispatch(source, target)
        return autograd.routed_from(result, source) if result[1] else Routed(*result[0])

    def _keep_scale(self, scale: Tensor) -> Tensor:
        """A copy, since `dequantize` needs it as it is now. The extension refuses bad input."""
        return scale.detach().clone() if isinstance(scale, Tensor) else scale

    def _dispatch_in_layer(self, tokens: Tokens, capacity: Capacity) -> Routed:
        """A dispatch that every rank follows with its combine.

        If it fails on this rank, it abandons that combine, so the ranks stay in step.
        """
        # The compiler cannot carry the result of `_replace` across a break in its graph.
        tokens = Tokens(*tokens[:-3], True, tokens.most_tokens, is_grad_enabled())
        dispatch = tracing.dispatch if is_compiling() else tracing.dispatch_eagerly
        return dispatch(self, tokens, (capacity, False, None, None, None))

    @overload
    def combine(
        self,
        expert_outputs: Tensor,
        routed: Plan,
        *,
        sum: Sum = ...,
        cast: CombineCast = ...,
        weights: Tensor | bool = ...,
        bias: Bias = ...,
        side: None = ...,
        buffer: Buffer | None = ...,
        out: Tensor | None = ...,
        sms: int | None = ...,
        waits: Tensor | None = ...,
        lost: Tensor | None = ...,
    ) -> Tensor: ...

    @overload
    def combine(
        self,
        expert_outputs: Tensor,
        routed: Plan,
        *,
        sum: Sum = ...,
        cast: CombineCast = ...,
        weights: Tensor | bool = ...,
        bias: Bias = ...,
        side: Tensor,
        buffer: Buffer | None = ...,
        out: CombineOut = ...,
        sms: int | None = ...,
        waits: Tensor | None = ...,
        lost: Tensor | None = ...,
    ) -> tuple[Tensor, Tensor]: ...

    def combine(
        self,
        expert_outputs: Tensor,
        routed: Plan,
        *,
        sum: Sum = "exact",
        cast: CombineCast = None,
        weights: Tensor | bool = True,
        bias: Bias = None,
        side: Tensor | None = None,
        buffer: Buffer | None = None,
        out: CombineOut = None,
        sms: int | None = None,
        waits: Tensor | None = None,
        lost: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Brings the experts' results home, and returns their weighted sum: [tokens, hidden].

        Args:
            expert_outputs: bfloat16, float16 or float32, with a row for each of `routed.rows`.
            routed: what `dispatch` returned, or its `plan`.
            sum: "exact" sends every row home, and gives the same bits on any number of ranks.
                With "per_rank", a rank first sums its own rows of a token.
            cast: rounds bfloat16 rows to MXFP8 for the way home, which halves their bytes.
                Gradients pass straight through.
            weights: True for the dispatch's, False for none, or others: [tokens, top_k] with sum
                "exact", [rows] with "per_rank". In layout "rank" you apply `routed.weights`.
            bias: one or two tensors like the result, which start the sum.
            side: floats shaped like `routed.weights`, to go home unchanged. The result is then a
                pair, whose second is float32 [tokens, top_k].
            buffer: the buffer in which `expert_outputs` lies, for homes to read it there.
            out: where to put the result.
            sms: the SM budget of this call.
            waits: as in `dispatch`.
            lost: int32 [tokens] to fill. Bit `k` is set if the token's `k`-th expert is on an
                excluded rank, and so is missing from its sum.
        """
        grad = is_grad_enabled()
        source = (expert_outputs, routed, sum, weights, side, buffer, sms, cast, None, grad)
        if is_compiling():
            return tracing.combine(self, Results(*source), bias, out, waits, lost)
        result, tracked = self._native.combine(source, (bias, out, waits, lost))
        return autograd.track_combine(result, Results(*source), bias) if tracked else result

    @uncompiled
    def dispatch_send(
        self,
        x: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        lend: bool = False,
        overflow: Overflow = "raise",
        layout: Layout = "expert",
        alignment: int = 1,
        expert_stride: int | None = None,
        num_experts: int | None = None,
        placement: Placement | None = None,
        tag: int = 0,
        mask: Tensor | None = None,
        replay: Plan | None = None,
        cast: Cast = None,
        scale_format: ScaleFormat = "float",
        global_scale: Tensor | None = None,
        scales: Tensor | None = None,
        sms: int | None = None,
    ) -> PendingDispatch:
        """The first half of `dispatch`. It holds a lane, but no SM, until its `receive`.

        It takes at most `split_tokens` tokens, unless you `lend` the inputs until `receive`, which
        raises if they have changed. It also reports bad input, so that the ranks stay in step.
        """
        if replay is not None:
            topk_weights = weights_for_replay(replay, topk_weights)
        if global_scale is not None:
            global_scale = self._keep_scale(global_scale)
        source = (
            x, topk_idx, topk_weights, mask, replay, layout, alignment, expert_stride, num_experts,
            cast, scale_format, scales, sms, placement, tag, overflow, global_scale, False,
            None, is_grad_enabled(),
        )  # fmt: skip
        lent = {"x": x, "topk_weights": topk_weights, "scales": scales} if lend else {}
        return PendingDispatch(self._native.dispatch_send(source, lend), source, self.rank, lent)

    @uncompiled
    def combine_send(
        self,
        expert_outputs: Tensor,
        routed: Plan,
        *,
        lend: bool = False,
        sum: Sum = "exact",
        cast: CombineCast = None,
        weights: Tensor | bool = True,
        side: Tensor | None = None,
        buffer: Buffer | None = None,
        ready: Ready = None,
        sms: int | None = None,
    ) -> PendingCombine:
        """The first half of `combine`, on the same terms as `dispatch_send`.

        With `ready`, a kernel in another stream may still be writing `expert_outputs`. It is
        (counters, rows, value): each int32 or uint32 counter covers that many rows, which leave
        once it has reached the value. With an `expert_stride`, each expert begins a new counter.
        `sms` then limits only this half, and is 4 by default.
        """
        grad = is_grad_enabled()
        source = (expert_outputs, routed, sum, weights, side, buffer, sms, cast, ready, grad)
        lent: dict[str, object] = {"expert_outputs": expert_outputs, "side": side} if lend else {}
        if weights is not True and (lend or sum == "exact"):
            lent["weights"] = weights
        if isinstance(buffer, Buffer):
            lent["the buffer"] = buffer._bytes
        return PendingCombine(self._native.combine_send(source, lend), source, self.rank, lent)

    def abandon(self) -> None:
        """Takes the place of a dispatch, combine or collective transfer that this rank cannot make.

        That call raises `ArgumentError` on the other ranks, and the next one works.
        """
        self._native.abandon()

    def placement(self, experts: Seats | None = None) -> Placement:
        """Assigns one layer's experts to seats. Not collective, but the ranks must agree.

        Args:
            experts: for each seat of each rank in turn, an expert or -1, as `balance` plans them.
                By default a rank has its own experts, then empty spares.
        """
        return Placement(self._placements, experts)

    def create_buffer(self, nbytes: int) -> Buffer:
        """Collective: memory for expert outputs that `combine` reads in place. Sizes may differ.

        The first calls of a rank that has joined are not collective: they give it the buffers that
        the group already has, oldest first.
        """
        return Buffer(self._owner, nbytes)

    def create_storage(self, nbytes: int | Storage, *, memory: Memory = None) -> Storage:
        """Collective: memory for collectives, replicas and tables, of the same size on all ranks.

        Args:
            nbytes: or another group's storage on this device, to share its memory and its tensors.
            memory: by default `window_memory`. A table for several islands must be in "host".
        """
        return Storage(self._owner, nbytes, memory)

    @uncompiled
    def barrier(self) -> None:
        """Collective: later work in the current stream follows every rank's earlier work."""
        self._native.barrier()

    def check(self) -> None:
        """Raises the oldest error that the GPU has found and nobody has reported. Never waits."""
        self._native.check()

    def synchronize(self) -> None:
        """Waits for the current stream and this group's eager calls, then acts as `check`."""
        self._native.synchronize()

    @uncompiled
    def sleep(self) -> None:
        """Collective: waits for the group's calls, and gives its windows' memory back until `wake`.

        Calls raise meanwhile. Graphs, plans, buffers and storages stay valid.
        """
        self._native.sleep()

    @uncompiled
    def wake(self) -> None:
        """Collective. If a rank lacks the memory, all raise and stay asleep, and may try again."""
        self._native.wake()

    @property
    def asleep(self) -> bool:
        return self._native.is_asleep()

    def stats(self) -> Stats:
        """Totals since creation. Waits for no call."""
        return Stats(*self._native.stats())

    def metrics(self) -> Metrics:
        """This rank's totals, and whom it is waiting for. Not collective.

        Any thread may call it, even while another is in a call, a capture or a recovery.
        """
        return metrics.unpack(self._native.metrics(), self.excluded)

    def diagnose(self, *, reset: bool = True) -> Diagnosis:
        """Collective, among the ranks that are not excluded: finds what slows the group down.

        It first acts as `synchronize`, and covers the calls since the last `reset`.
        """
        bootstrap = self._bootstrap
        with bootstrap.fail_together("diagnose"):
            self.synchronize()
            mine = Profile(*self._native.profile(False))
        reports = map(pickle.loads, bootstrap.all_gather(pickle.dumps(mine), "diagnose"))
        if reset:
            self._native.profile(True)
        return Diagnosis(dict(zip(bootstrap.members, reports, strict=True)), self.island_of)

    @uncompiled
    def retry(self, step: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Collective: returns `step(*args, **kwargs)`, once every rank has finished it.

        If a rank fails, the survivors `recover`, and either all repeat the step or all return. So
        change what must change only once, such as weights, after this and not in `step`. A rank
        that is left out gets a `PeerError` that names itself. Within a step, this is a plain call.
        """
        return self._steps.retry(functools.partial(step, *args, **kwargs), self._recover_any)

    def _recover_any(self) -> bool:
        """Returns whether that has left a rank out."""
        before = self.excluded
        self.recover()
        return self.excluded != before

    def recover(
        self,
        exclude: Iterable[int] = (),
        *,
        timeout: float | None = None,
        allow_minority: bool = False,
    ) -> None:
        """Collective among the survivors of a failure, who go on without the ranks at fault.

        It needs no process group. A rank that is left out gets a `PeerError` that names itself.
        Calls between their halves are dropped. Buffers and graphs stay valid. Earlier plans still
        combine, but have no replay and so no backward pass.

        Args:
            exclude: more ranks to leave out, even of a healthy group. Any one rank may name them.
            timeout: the seconds to wait for a rank that is alive; by default as long as a call
                would, and 10 more.
            allow_minority: go on even without a majority. The ranks that are out of reach may be
                going on too.
        """
        ranks = some_ranks("exclude", exclude, self.ranks)
        patience = 0.0 if timeout is None else min(seconds("timeout", timeout), _FOR_EVER)
        self._drain()
        self._native.recover(ranks, patience, allow_minority)
        self._has_first_ranks = False
        self._read_state()
        self._steps.decide()

    def admit(self, process_group: Any = None, *, join_timeout: float = 300.0) -> None:
        """Collective among the ranks of `process_group`, who are the group from now on.

        They keep their numbers, and may be survivors, ranks that were left out, and new processes
        that create a `Group` with `joins`. This acts as `recover`, except that earlier plans are
        refused. If it fails, nobody is admitted, and the group is as usable as before.
        """
        bootstrap = join(process_group, join_timeout)
        members = [rank for rank in bootstrap.members if rank in self._bootstrap.members]
        if not is_capturing(self.device):
            self._drain()
        watch = MemberWatch(self._native, members, self._reported)
        try:
            with bootstrap.attend(False, watch):
                with bootstrap.fail_together("joining"):
                    self._check_admission(bootstrap)
                was_member = self._native.admit(bootstrap.gather_joined)
        except Error as error:
            if not self.closed and self._native.info()["members"] != self._bootstrap.members:
                self._has_first_ranks = False
                self._read_state()
            if isinstance(error, PeerError):
                self._reported.add(error.rank)
            raise
        self._bootstrap = bootstrap._replace(gather=self._native.all_gather)
        self._has_first_ranks = False
        self._read_state()
        self._reported.clear()
        self._steps.skipped = 0
        self._steps.decide(was_member)

    def _check_admission(self, bootstrap: Bootstrap) -> None:
        if (bootstrap.rank, bootstrap.ranks) != (self.rank, self.ranks):
            raise ArgumentError(
                f"this is rank {bootstrap.rank} of {bootstrap.ranks} in process_group, but "
                f"{self.rank} of {self.ranks} in the group; to leave ranks out, pass a Rendezvous"
            )
        self._drain()

    def _drain(self) -> None:
        """Waits for the queued calls, and ignores their errors."""
        if is_capturing(self.device):
            raise ArgumentError("cannot change a group's ranks during the capture of a graph")
        with contextlib.suppress(Error):
            self.synchronize()

    def abort(self) -> None:
        """Ends this rank's waits and fails the group. Safe from any thread."""
        self._native.abort()

    @property
    def closed(self) -> bool:
        return self._owner is None

    def close(self) -> None:
        """Lets the calls queued on the GPU finish, then frees the group. Not collective.

        It raises an error that no call has reported. Closing twice is harmless.
        """
        owner, self._owner = self._owner, None
        if owner is not None:
            owner.close()
        lifetime.free_deferred()  # a signal handler may have closed it within a call

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(Error) if kind else contextlib.nullcontext():
            self.close()

    def __deepcopy__(self, _: object = None) -> "Group":
        """A copy of a model shares its group."""
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a Group cannot be pickled: save the state_dict of its model")

    def __repr__(self) -> str:
        return (
            f"<tokenyard.Group rank {self.rank} of {self.ranks} on {self.device}, "
            f"top-{self.top_k} of {self.num_experts} experts{', closed' * self.closed}>"
        )
