"""The number formats of a low-latency dispatch, and the views in which their rows are returned.

With a hook, the caller gets those before the receive half has run, so they are allocated here.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep._common.checks import UsageError, expect, matrix, require
from tokenyard._drop_in import cast_scales

FP8 = torch.float8_e4m3fn
_FP4_BLOCK = 16
"""The channels that share a scale."""


class Encoded(NamedTuple):
    """For each local expert, its rows."""

    source: dict[str, Any]
    """Keywords of the dispatch."""
    result: Any
    rows: Tensor
    scales: Tensor | None = None
    blocked: bool = False
    weights: Tensor | None = None


def plain(x: Tensor, shape: torch.Size) -> Encoded:
    rows = x.new_empty(shape)
    return Encoded({}, rows, rows)


def fp8(round_scale: bool, use_ue8m0: bool, x: Tensor, shape: torch.Size) -> Encoded:
    require(round_scale or not use_ue8m0, "use_ue8m0 needs round_scale")
    scale_format = "ue8m0" if use_ue8m0 else "power_of_two" if round_scale else "float"
    experts, count, hidden = shape
    columns, dtype = cast_scales(hidden, "fp8_per_128", scale_format)
    rows = x.new_empty(shape, dtype=FP8)
    scales = x.new_empty_strided(
        (experts, count, columns), (count * columns, 1, count), dtype=dtype
    )
    source = {"cast": "fp8_per_128", "scale_format": scale_format}
    return Encoded(source, (rows, scales), rows, scales)


def nvfp4(global_scale: Tensor | None, x: Tensor, shape: torch.Size) -> Encoded:
    """vLLM repeats the global scale for each expert."""
    if global_scale is not None:
        global_scale = expect("x_global_scale", global_scale, Tensor).reshape(-1)[:1]
    rows, tiles = _fp4_rows(x, shape), _tiles(x, shape)
    result = rows.permute(1, 2, 0), _for_gemm(tiles)
    return Encoded({"cast": "nvfp4", "global_scale": global_scale}, result, rows, tiles, True)


def given_fp4(
    scales: Tensor,
    per_token: Tensor | None,
    top_k: int,
    blocked: bool,
    x: Tensor,
    shape: torch.Size,
) -> Encoded:
    """A token's scale travels as the weight of each of its slots."""
    wanted = len(x), shape[2] // _FP4_BLOCK
    if matrix("scales", scales).shape != wanted or scales.itemsize != 1 or x.itemsize != 1:
        found = f"{x.dtype} and {scales.dtype} {list(scales.shape)}"
        raise UsageError(
            f"x and scales must be of bytes, the second {list(wanted)}, but are {found}"
        )
    require(wanted[1] % 4 == 0, f"x has {x.shape[1]} bytes in a row, which 32 must divide")
    source = {
        "scales": scales.contiguous().flatten().view(torch.int32).view(len(x), wanted[1] // 4)
    }
    rows = _fp4_rows(x, shape).view(x.dtype)
    stored = _tiles(x, shape) if blocked else x.new_empty((*shape[:2], wanted[1]), dtype=FP8)
    result, weights = (rows, _for_gemm(stored) if blocked else stored), None
    if per_token is not None:
        if expect("per_token_scale", per_token, Tensor).shape != (len(x),):
            raise UsageError(f"per_token_scale is {list(per_token.shape)}, but x has {len(x)} rows")
        source["topk_weights"] = per_token[:, None].expand(-1, top_k)
        weights = x.new_empty(shape[:2], dtype=torch.float32)
    words = stored.view(torch.int32)
    if weights is None:
        return Encoded(source, result, rows, words, blocked)
    return Encoded(source, (*result, weights), rows, words, blocked, weights.flatten())


def _fp4_rows(x: Tensor, shape: torch.Size) -> Tensor:
    return x.new_empty((shape[0], shape[1], shape[2] // 2), dtype=torch.uint8)


def _tiles(x: Tensor, shape: torch.Size) -> Tensor:
    """Each has four scales of 128 rows."""
    experts, rows, hidden = shape
    return x.new_empty(
        (experts, -(-rows // 128), -(-hidden // (4 * _FP4_BLOCK)), 32, 4, 4), dtype=FP8
    )


def _for_gemm(tiles: Tensor) -> Tensor:
    return tiles.permute(3, 4, 1, 5, 2, 0)
