"""The results of a dispatch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenyard._calls.formats import dequantize
from tokenyard._errors import ArgumentError

CASTS = (None, "fp8_per_128", "fp8_per_token", "mxfp8", "nvfp4")
SCALE_FORMATS = ("float", "power_of_two", "ue8m0")
"""Both in the order of their constants in tokenyard.h."""


class Shape(NamedTuple):
    """All that the host knows of a plan. The same order as `ext_shape` in the extension."""

    group: int
    tokens: int
    top_k: int
    num_experts: int
    local_experts: int
    id_bytes: int
    by_rank: int
    alignment: int
    expert_stride: int
    masked: int
    capacity: int
    dense: int
    """Every row holds a token or zeros."""
    on_default_stream: int
    placement: int
    """Nonzero if there was one. For an operator, its number."""
    tag: int
    most_arrivals: int
    """Nonzero if it drops what overflows: the tokens that it has records for."""

    def per_slot(self) -> tuple[int, ...]:
        """The sizes of the weights and of the ids."""
        return (self.capacity, self.top_k) if self.by_rank else (self.capacity,)


State = tuple[tuple[int, ...], Tensor | None, Tensor]
"""A shape and the plan's two memories. Without the first, the second holds both."""

Labels = tuple[Tensor | int | None, ...]
"""The arrays from `weights` on in `Outputs`: each a tensor, or its place in the second memory."""

WEIGHTS, IDS, ORIGINS, COUNTS, OFFSETS, SOURCE_COUNTS, DROPPED = range(7)
_LOCAL_EXPERTS, DENSE = map(Shape._fields.index, ("local_experts", "dense"))


class Outputs(NamedTuple):
    """Tensors of your own for a dispatch to fill, shaped as the attributes of `Routed`.

    The rest are allocated. All are contiguous but `scales`, which may have any strides, and with
    an `expert_stride` may also be [local experts, expert_stride, scales]. With `blocked_scales` it
    is contiguous, and of any shape.
    """

    rows: Tensor | None = None
    scales: Tensor | None = None
    weights: Tensor | None = None
    ids: Tensor | None = None
    origins: Tensor | None = None
    counts: Tensor | None = None
    offsets: Tensor | None = None
    source_counts: Tensor | None = None
    dropped: Tensor | None = None


@dataclass(slots=True, eq=False, repr=False)
class Plan:
    """One routing, resolved to rows. It serves any number of combines and replays.

    Its tensors lie on the group's device. A row that holds no token has id -1, origin -1 and
    weight 0.
    """

    _state: State
    _labels: Labels
    # What sum "exact" applies. True stands for the weights that the routing's memory holds. A
    # replay shares that memory with the plan's other calls, so its weights are a tensor of its own.
    _home_weights: Tensor | bool
    host_counts: tuple[int, ...] | None
    """`counts` on the host, if the dispatch waited for them, and its capacity cut none."""
    # An output of the dispatch's autograd node, if it has one. Every combine takes it as an input,
    # so that the node runs even on a rank whose experts did not touch the rows.
    _link: Tensor | None

    def _words(self, which: int, count: int) -> Tensor:
        """A view costs as much host time as an allocation, so none is made until it is used."""
        label = self._labels[which]
        assert label is not None
        return self._state[2][label : label + count] if isinstance(label, int) else label

    def _label(self, which: int, dtype: torch.dtype, *size: int) -> Tensor:
        label = self._labels[which]
        if isinstance(label, Tensor):
            return label
        view = self._words(which, math.prod(size) * dtype.itemsize // 4).view(dtype)
        return view.view(size) if len(size) > 1 else view

    def _per_slot(self, which: int, dtype: torch.dtype) -> Tensor:
        return self._label(which, dtype, *Shape(*self._state[0]).per_slot())

    @property
    def counts(self) -> Tensor:
        """int32 [local experts]: the tokens that each expert got, without padding."""
        return self._words(COUNTS, self._state[0][_LOCAL_EXPERTS])

    @property
    def offsets(self) -> Tensor:
        """int32 [local experts + 1], in layout "expert": each expert's first row, then the end."""
        if self._labels[OFFSETS] is None:
            raise AttributeError('layout "rank" does not group rows by expert, so has no offsets')
        return self._words(OFFSETS, self._state[0][_LOCAL_EXPERTS] + 1)

    @property
    def weights(self) -> Tensor | None:
        """float32 [rows], or [rows, top_k] in layout "rank": the `topk_weights`, if any."""
        return None if self._labels[WEIGHTS] is None else self._per_slot(WEIGHTS, torch.float32)

    @property
    def ids(self) -> Tensor:
        """Local expert ids or -1, shaped like `weights`. int64, unless `topk_idx` was int32."""
        wide = Shape(*self._state[0]).id_bytes == 8
        return self._per_slot(IDS, torch.int64 if wide else torch.int32)

    @property
    def origins(self) -> Tensor:
        """int32 [rows, 3]: the rank, token and top-k slot that each row came from."""
        return self._label(ORIGINS, torch.int32, Shape(*self._state[0]).capacity, 3)

    @property
    def source_counts(self) -> Tensor:
        """int32 [ranks]: the tokens that came from each rank."""
        label = self._labels[SOURCE_COUNTS]
        return label if isinstance(label, Tensor) else self._state[2][label:]  # it comes last

    @property
    def dropped(self) -> Tensor | None:
        """int32 [1], with overflow "drop": the choices that this rank had no room for."""
        return None if self._labels[DROPPED] is None else self._words(DROPPED, 1)

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """`Tensor.record_stream` for all these tensors, if your work on `stream` reads them."""
        for tensor in (*self._state[1:], *self._labels):
            if isinstance(tensor, Tensor):
                tensor.record_stream(stream)


@dataclass(slots=True, eq=False, repr=False)
class Routed(Plan):
    """The rows that reached this rank's experts, with their plan.

    Local expert `e` reads `rows[offsets[e]:][:counts[e]]`. Order is source rank, then token.
    """

    rows: Tensor
    """[rows, hidden], or after a cast to NVFP4 uint8 [rows, hidden / 2]."""
    scales: Tensor | None
    """[rows, scales], after a cast or if the tokens came with scales."""
    _host_tokens: int
    _cast: int
    _global_scale: Tensor | None
    _block_sizes: tuple[int, ...] | None
    """Of blocked scales, which may lie in a caller's tensor of any shape."""
    grad_rows: Tensor | None = None
    """After a cast under autograd: bfloat16 zeros of [rows, hidden], which take no memory.

    The gradient that they receive passes straight through to `x`. FP8 `rows` cannot carry it, since
    autograd rounds a gradient to its tensor's dtype.
    """

    def __repr__(self) -> str:
        rows = self.rows
        return f"<tokenyard.Routed {list(rows.shape)} of {rows.dtype} on {rows.device}>"

    @property
    def plan(self) -> Plan:
        """All but `rows` and `scales`, so that those can be freed."""
        return Plan(self._state, self._labels, self._home_weights, self.host_counts, self._link)

    def dequantize(self) -> Tensor:
        """After a cast: `rows` times `scales`, in bfloat16. Its gradient passes straight to `x`."""
        if not self._cast or self.scales is None:
            raise ArgumentError("dequantize needs the result of a dispatch with a cast")
        stride = Shape(*self._state[0]).expert_stride
        scales = self.scales.view(self._block_sizes) if self._block_sizes else self.scales
        rows = dequantize(self.rows, scales, CASTS[self._cast], stride, self._global_scale)
        return rows if self.grad_rows is None else rows + self.grad_rows

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """`Tensor.record_stream` for all these tensors, if your work on `stream` reads them."""
        Plan.record_stream(self, stream)
        self.rows.record_stream(stream)
        for tensor in (self.scales, self._global_scale):
            if tensor is not None:
                tensor.record_stream(stream)


def weights_for_replay(plan: Plan, weights: Tensor | None) -> Tensor | None:
    """A copy, if a combine may apply them. Bad input is left for the extension to refuse."""
    kept = isinstance(plan, Plan) and not Shape(*plan._state[0]).by_rank
    return weights.clone() if kept and isinstance(weights, Tensor) else weights
