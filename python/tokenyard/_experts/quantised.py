"""Weights that stay quantised in memory, and are widened for each product.

| Format | A weight `w` of [out, in] is stored as                                                 |
|--------|----------------------------------------------------------------------------------------|
| FP8    | `w` in E4M3, and `w_scale_inv` with a factor for each block                            |
| MXFP4  | `w_blocks` [out, in / 32, 16] of E2M1 pairs, and `w_scales` [out, in / 32] of exponents |
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tokenyard._calls.formats import widen_fp4
from tokenyard._calls.routed import Plan
from tokenyard._experts.grouped import grouped_linear

SUFFIXES = ("_scale_inv", "_blocks", "_scales")


def from_fp8(weight: Tensor, scales: Tensor, block: tuple[int, int], gated: bool = False) -> Tensor:
    (rows, columns), halves = weight.shape, 1
    if gated and len(scales) == 2 * -(-rows // 2 // block[0]):
        halves = 2  # a gate and an up projection, each with blocks of its own
    factors = scales.float().unflatten(0, (halves, -1)).repeat_interleave(block[0], 1)
    factors = factors[:, : rows // halves].flatten(0, 1).repeat_interleave(block[1], 1)
    return torch.mul(weight.float(), factors[:, :columns])


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    return (widen_fp4(blocks) * torch.exp2(scales.float() - 127)[..., None]).flatten(-2)


def _widening_twice(product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """So that the backward pass keeps no wide weights."""
    if not torch.is_grad_enabled():
        return product(x)
    return checkpoint(product, x, use_reentrant=False, preserve_rng_state=False)  # type: ignore[no-any-return]


def quantised_linear(
    rows: Tensor,
    routed: Plan,
    widen: Callable[[int], Tensor],
    shape: tuple[int, int, int],
    bias: Tensor | None,
) -> Tensor:
    """As `grouped_linear` with a weight of `shape`, whose slices come from `widen`."""
    counts = routed.host_counts

    def product(rows: Tensor) -> Tensor:
        weight = rows.new_empty(shape)
        for seat in range(shape[0]):
            if counts is None or counts[seat]:
                weight[seat] = widen(seat)
        return grouped_linear(rows, routed, weight, bias)

    return _widening_twice(product, rows)


class Fp8Linear(nn.Linear):
    """For the dense layers of a checkpoint in FP8."""

    weight_scale_inv: Tensor
    block_size: tuple[int, int]

    def forward(self, x: Tensor) -> Tensor:
        def product(x: Tensor) -> Tensor:
            weight = from_fp8(self.weight, self.weight_scale_inv, self.block_size)
            return functional.linear(x, weight.to(x.dtype), self.bias)

        return _widening_twice(product, x)
