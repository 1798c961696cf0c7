"""Checks on the tensors of a transfer, which the library knows only by their addresses."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenyard._errors import ArgumentError, ArgumentTypeError
from tokenyard._runtime.limits import positive

Tensors = Tensor | Sequence[Tensor]


def dense(
    name: str, value: Any, device: torch.device, dtypes: Collection[torch.dtype] = ()
) -> Tensor:
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, but is a {type(value)}")
    if value.device != device:
        raise ArgumentError(f"{name} is on {value.device}, but the group is on {device}")
    if value.layout != torch.strided or value.is_nested or (value.numel() and not value.data_ptr()):
        raise ArgumentTypeError(
            f"{name} must be a dense tensor with memory of its own, but is a {type(value)} with "
            f"layout {value.layout}"
        )
    if dtypes and value.dtype not in dtypes:
        choices = " or ".join(map(str, dtypes))
        raise ArgumentTypeError(f"{name} has dtype {value.dtype}, but must be {choices}")
    return value


def source(
    name: str, value: Any, device: torch.device, dtypes: Collection[torch.dtype] = ()
) -> Tensor:
    """A tensor that is only read, and so may be copied."""
    tensor = dense(name, value, device, dtypes)
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    if plain is not tensor and tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(device))
    return plain


def target(
    name: str, value: Any, device: torch.device, dtypes: Collection[torch.dtype] = ()
) -> Tensor:
    tensor = dense(name, value, device, dtypes)
    if not tensor.is_contiguous():
        raise ArgumentError(
            f"{name} must be contiguous, but has shape {list(tensor.shape)} and strides "
            f"{list(tensor.stride())}"
        )
    return tensor


def named(name: str, value: Any) -> list[tuple[str, Any]]:
    """One tensor or several, each with what to call it in an error."""
    if isinstance(value, list | tuple):
        return [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    return [(name, value)]


def common_dtype(name: str, tensors: Sequence[Tensor]) -> torch.dtype:
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in tensors)) or [torch.float32]
    if len(dtypes) > 1:
        raise ArgumentTypeError(f"{name} must have one dtype, but have {dtypes[0]} and {dtypes[1]}")
    return dtypes[0]


def budget(sms: int | None) -> int:
    return 0 if sms is None else positive("sms", sms)
