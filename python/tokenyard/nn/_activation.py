"""The router's weights, applied between an expert's two projections.

The second projection is linear, so the result is that of weighting its output, unless it has a
bias. Rows are narrower here, and the backward pass need not keep the experts' outputs.
"""

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard._calls.routed import Routed


def weighted(inner: Tensor, routed: Routed) -> Tensor:
    """`inner * routed.weights[:, None]`, rounded once. Rows that hold no token become zeros."""
    assert routed.weights is not None
    return (_without_spare_rows(inner, routed) * routed.weights[:, None]).to(inner.dtype)


def weighted_swiglu(gate_up: Tensor, routed: Routed) -> Tensor:
    """`weighted(silu(gate) * up, routed)` in float32, from [rows, 2 * inner], gate first."""
    gate, up = _without_spare_rows(gate_up, routed).float().chunk(2, dim=1)
    return weighted(functional.silu(gate) * up, routed).to(gate_up.dtype)


def _without_spare_rows(rows: Tensor, routed: Routed) -> Tensor:
    if routed.host_counts is not None:
        return rows
    return torch.where(routed.ids[:, None] >= 0, rows, 0)
