"""Undoes a dispatch's cast, in plain PyTorch."""

import torch
from torch import Tensor

_GROUPS = {"fp8_per_128": 128, "mxfp8": 32, "nvfp4": 16}
"""The channels that share a scale, unless all do."""


def _row_major(scales: Tensor, rows: int, expert_stride: int) -> Tensor:
    if scales.dim() >= 5:  # blocked: [..., blocks, words, 32, 4, scales in a word]
        scales = scales.transpose(-4, -2).flatten(-2).flatten(-4, -2)
        scales = scales[..., : expert_stride or rows, :]
    if scales.dim() == 3:  # each expert's stride apart
        scales = scales.flatten(0, 1)
        scales = torch.nn.functional.pad(scales, (0, 0, 0, rows - len(scales)))
    return scales


def _widen_scales(scales: Tensor, cast: str | None) -> Tensor:
    if scales.dtype == torch.float32:
        return scales
    if scales.dtype == torch.int32:  # four bytes each
        shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=scales.device)
        scales = (scales[..., None] >> shifts & 0xFF).flatten(1).to(torch.uint8)
    if cast == "nvfp4":
        return scales.view(torch.float8_e4m3fn).float()
    return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)  # 2^-127 is denormal


def widen_fp4(pairs: Tensor) -> Tensor:
    """E2M1's fields in the places of E4M3's make a number 64 times too small."""
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).float().mul_(64)


def dequantize(
    rows: Tensor, scales: Tensor, cast: str | None, expert_stride: int, global_scale: Tensor | None
) -> Tensor:
    values = widen_fp4(rows.view(torch.uint8)) if cast == "nvfp4" else rows.float()
    if scales.dtype.itemsize == 1:
        scales = scales.view(torch.uint8)
    scales = _widen_scales(_row_major(scales, len(rows), expert_stride), cast)
    if global_scale is not None:
        scales = scales / global_scale.reshape(())
    if cast in _GROUPS:
        scales = scales.repeat_interleave(_GROUPS[cast], 1)[:, : values.shape[1]]
    else:
        scales = scales[:, :1]
    return values.mul_(scales).bfloat16()
