"""What the forward and backward passes of a whole layer's call share: its arguments and rounds."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tokenyard._calls import tracing
from tokenyard._calls.arguments import Packed, Tokens
from tokenyard._calls.routed import Routed
from tokenyard._calls.sizes import GroupSizes
from tokenyard._errors import ArgumentError, Error
from tokenyard._experts import kernels
from tokenyard._experts.kernels import address
from tokenyard._experts.weights import BLOCK, FLOATS, FP8, ExpertWeights, check_shape
from tokenyard._runtime.checks import source
from tokenyard._runtime.placement import Placement

LayerPath = Literal["fused", "kernels", "pytorch"]

_BF16, _BYTES = 1, 4  # ty_dtype
_IDS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Call(NamedTuple):
    """Checked arguments."""

    x: Tensor
    scales: Tensor | None
    ids: Tensor
    weights: Tensor
    lost: Tensor | None
    experts: ExpertWeights
    most_tokens: int
    capacity: int | None
    placement: Placement | None
    tag: int

    def pack(self) -> Packed:
        """The fields of a `ty_layer_input`."""
        return (
            len(self.x), self.most_tokens, self.ids.size(1), self.ids.dtype == torch.int64,
            self.tag, _BF16 if self.scales is None else _BYTES, self.capacity or 0,
            *map(address, self[:4]), *_handle_of(self.placement),
        )  # fmt: skip

    def parts(self, max_tokens: int) -> list[slice]:
        """The tokens of each pass."""
        passes = _count_passes(self.most_tokens, max_tokens)
        step = -(-self.most_tokens // passes)
        return [slice(index * step, (index + 1) * step) for index in range(passes)]

    def dispatch(self, group: GroupSizes, part: slice, **options: Any) -> Routed:
        tokens = Tokens(
            self.x[part], self.ids[part], self.weights[part], placement=self.placement,
            tag=self.tag, **options,
        )  # fmt: skip
        return tracing.dispatch_eagerly(group, tokens, (self.capacity, False, None, None, None))

    def empty_result(self) -> Tensor:
        dtype = self.x.dtype if self.scales is None else torch.bfloat16
        return self.x.new_empty(self.x.shape, dtype=dtype)


def _count_passes(most_tokens: int, max_tokens: int) -> int:
    return -(-most_tokens // max(max_tokens, 1))


@contextlib.contextmanager
def rounds(group: GroupSizes, most_tokens: int, fused: bool = False) -> Iterator[int]:
    """Within this, rounds meet those of the library's call. Gives the number of passes."""
    group._native.layer_rounds(most_tokens, fused)
    try:
        yield _count_passes(most_tokens, group.max_tokens)
    finally:
        group._native.layer_rounds(0, False)


def abandon(group: GroupSizes, count: int) -> None:
    """Fails that many rounds, which other ranks may have gone on to."""
    with contextlib.suppress(Error):
        for _ in range(count):
            group._native.abandon()


def _handle_of(placement: Placement | None) -> Packed:
    return () if placement is None else (placement._handle,)


def path_of(
    group: GroupSizes,
    experts: ExpertWeights,
    most_tokens: int,
    top_k: int,
    placement: Placement | None,
) -> LayerPath:
    """For tokens in bfloat16 or FP8."""
    if not (kernels.suit(experts) and group._native.has_gemms()):
        return "pytorch"
    # As `Call.pack`, with the defaults, a capacity of 1 and no arrays.
    tokens = (0, most_tokens, top_k, False, 0, _BF16, 1, 0, 0, 0, 0, *_handle_of(placement))
    fused, _ = group._native.describe_layer(kernels.pack(experts)[0], tokens)
    return "fused" if fused else "kernels"


def read_tokens(
    x: Tensor, scales: Tensor | None, experts: ExpertWeights, most_tokens: int
) -> tuple[Tensor, Tensor | None]:
    device, hidden = experts.down.device, experts.down.size(1)
    x = source("x", x, device, (torch.bfloat16, FP8) if experts.up.dtype == FP8 else FLOATS)
    if x.dim() != 2 or x.size(1) != hidden:
        raise ArgumentError(f"x has shape {list(x.shape)}, but must have [tokens, {hidden}]")
    if len(x) > most_tokens:
        raise ArgumentError(f"x has {len(x)} tokens, but most_tokens is {most_tokens}")
    if x.dtype == FP8:
        scales = source("scales", scales, device, (torch.float32,))
        check_shape("scales", scales, (len(x), -(-hidden // BLOCK)))
    elif scales is not None:
        raise ArgumentError(f"scales is given, but x is {x.dtype}, not {FP8}")
    return x, scales


def read_routing(x: Tensor, ids: Tensor, weights: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    ids = source("topk_idx", ids, x.device, _IDS)
    if ids.dim() != 2 or len(ids) != len(x) or not 1 <= ids.size(1) <= top_k:
        raise ArgumentError(
            f"topk_idx has shape {list(ids.shape)}, but must have [{len(x)}, 1 to {top_k}]"
        )
    weights = source("topk_weights", weights, x.device, (*FLOATS, torch.float64))
    check_shape("topk_weights", weights, tuple(ids.shape))
    return ids if ids.itemsize >= 4 else ids.int(), weights.float()
