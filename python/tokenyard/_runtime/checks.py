"""Checks on arguments, and on the mode that PyTorch is in."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, compiler

from tokenyard._errors import ArgumentError, ArgumentTypeError

P = ParamSpec("P")
R = TypeVar("R")
Tensors = Tensor | Sequence[Tensor]


def uncompiled(method: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, which as a decorator would take seconds to import the compiler."""

    @functools.wraps(method)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        plain = compiler.disable(method) if compiler.is_compiling() else method
        return plain(*arguments, **keywords)

    return call


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _integer(name: str, value: Any, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, but is {value!r}") from None
    if not least <= number <= most:
        raise ArgumentError(f"{name} is {number}, but must be from {least} to {most}")
    return number


def positive(name: str, value: Any, most: int = 2**31 - 1) -> int:
    return _integer(name, value, 1, most)


def natural(name: str, value: Any, most: int = 2**31 - 1) -> int:
    return _integer(name, value, 0, most)


def some_ranks(name: str, value: Any, ranks: int) -> tuple[int, ...]:
    try:
        numbers = sorted(set(map(operator.index, value)))
    except TypeError:
        raise ArgumentTypeError(f"{name} must list ranks, but is {value!r}") from None
    if wild := [rank for rank in numbers if not 0 <= rank < ranks]:
        raise ArgumentError(f"{name} names rank {wild[0]}, but there are {ranks} ranks")
    return tuple(numbers)


def seconds(name: str, value: Any) -> float:
    if not isinstance(value, int | float):
        raise ArgumentTypeError(f"{name} must be a number of seconds, but is {value!r}")
    if not value > 0:
        raise ArgumentError(f"{name} is {value}, but must be positive")
    return float(value)


def word(name: str, value: Any, words: tuple[str | None, ...]) -> int:
    if value not in words:
        choices = " or ".join(map(repr, words[1:]))
        raise ArgumentError(f"{name} is {value!r}, but must be {choices}")
    return words.index(value)


def dense(
    name: str, value: Any, device: torch.device, dtypes: Collection[torch.dtype] = ()
) -> Tensor:
    """For a tensor of which the extension gets only the address."""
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
