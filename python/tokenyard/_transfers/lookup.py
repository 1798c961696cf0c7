"""A storage's lookup."""

import math

import torch
from torch import Tensor

from tokenyard._errors import ArgumentError
from tokenyard._runtime.checks import budget, dense, natural, positive, source
from tokenyard._runtime.lifetime import SharedMemory

_SCALE_BYTES = 4
_COLUMN_ALIGNMENT = 4
"""As in a dispatch: each column of scales starts on 16 bytes."""


def _describe(table: Tensor, scales: int) -> tuple[int, int, int, int, int]:
    """The table's address, rows, a row's bytes, its scales and its stride."""
    shape, strides = list(table.shape), list(table.stride())
    if len(shape) != 2 or not table.numel():
        raise ArgumentError(f"table has shape {shape}, but must be [rows, hidden] and not empty")
    stride = strides[0] if shape[0] > 1 else shape[1]
    if (strides[1] != 1 and shape[1] > 1) or stride < shape[1]:
        raise ArgumentError(f"table has strides {strides}, but its rows must be whole and apart")
    row_bytes = shape[1] * table.itemsize - scales * _SCALE_BYTES
    if row_bytes <= 0 or row_bytes % table.itemsize:
        raise ArgumentError(
            f"scales is {scales}, which leaves no whole elements in rows of {shape[1]} "
            f"{table.dtype}"
        )
    pitch = natural("the bytes from row to row of table", stride * table.itemsize)
    return table.data_ptr(), shape[0], row_bytes, scales, pitch


def _allocate_scales(like: Tensor, tokens: int, columns: int, column_major: bool) -> Tensor:
    pitch = math.ceil(max(tokens, 1) / _COLUMN_ALIGNMENT) * _COLUMN_ALIGNMENT
    strides = (1, pitch) if column_major else (columns, 1)
    return like.new_empty_strided((tokens, columns), strides, dtype=torch.float32)


def look_up(
    storage: SharedMemory,
    table: Tensor,
    indices: Tensor,
    scales: int | None,
    column_major: bool,
    sms: int | None,
) -> Tensor | tuple[Tensor, Tensor]:
    if column_major and scales is None:
        raise ArgumentError("column_major_scales needs scales")
    count = 0 if scales is None else positive("scales", scales)
    layout = _describe(storage._inside("table", dense("table", table, storage._device)), count)
    indices = source("indices", indices, storage._device, [torch.int32, torch.int64])
    tokens, each = math.prod(indices.shape[:1]), math.prod(indices.shape[1:])
    wanted = (indices.data_ptr(), tokens if each else 0, each, indices.dtype == torch.int64)

    rows = table.new_empty((*indices.shape, layout[2] // table.itemsize))
    found = _allocate_scales(table, tokens, each * count, column_major) if count else None
    place = (0, 0, 0) if found is None else (found.data_ptr(), *found.stride())
    storage._native.lookup(
        storage._handle, layout, wanted, rows.data_ptr(), place, budget(sms), (indices,)
    )
    return rows if found is None else (rows, found)
