"""The adapters' own checks. Tokenyard checks the tensors that it is handed."""

import contextlib
from typing import NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

import tokenyard
from tokenyard._drop_in import is_capturing

T = TypeVar("T")


class UsageError(tokenyard.ArgumentError, AssertionError):
    """DeepEP's callers catch RuntimeError for some mistakes and AssertionError for others."""


class Caller(Protocol):
    """A group, or what makes calls for one."""

    device: torch.device

    def abandon(self) -> None: ...


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def expect(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise UsageError(f"{name} must be of type {kind.__name__}, but is {type(value).__name__}")
    return value


def matrix(name: str, value: object) -> Tensor:
    if isinstance(value, Tensor) and value.dim() == 2:
        return value
    shape = list(expect(name, value, Tensor).shape)
    raise UsageError(f"{name} has shape {shape}, but must have two dimensions")


def listed(name: str, value: object) -> list[Tensor]:
    """One tensor or several."""
    items = value if isinstance(value, list | tuple) else [value]
    return [expect(name, item, Tensor) for item in items]


def refuse(group: Caller, message: str) -> NoReturn:
    """For a mistake that one rank can make alone: the call fails on all, which stay in step."""
    with contextlib.suppress(tokenyard.Error):
        group.abandon()
    raise UsageError(message) from None


class fail_together:
    """Passes a `UsageError` from the block to `refuse`. A generator would cost microseconds."""

    __slots__ = ("_group",)

    def __init__(self, group: Caller) -> None:
        self._group = group

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, UsageError):
            refuse(self._group, str(error))


def check_statistics(group: Caller, statistics: object, experts: int) -> None:
    _check_counters(group, "cumulative_local_expert_recv_stats", statistics, torch.int32, experts)


def check_waits(group: Caller, call: str, waits: object, ranks: int) -> None:
    _check_counters(group, f"{call}_wait_recv_cost_stats", waits, torch.int64, ranks)


def _check_counters(
    group: Caller, name: str, statistics: object, dtype: torch.dtype, length: int
) -> None:
    """Call this first: by the time that the counters are written, the peers have the call."""
    if statistics is None:
        return
    found: object = type(statistics)
    if isinstance(statistics, Tensor):
        found = (statistics.dtype, list(statistics.shape), statistics.device)
    if found != (dtype, [length], group.device):
        refuse(group, f"{name} must be {dtype} [{length}] on {group.device}, but is {found}")


def check_tokens(group: Caller, tokens: int, name: str, limit: int) -> None:
    if tokens > limit:
        refuse(group, f"x has {tokens} tokens, but {name} is {limit}")


def positive(name: str, value: int | None) -> int:
    if value is None or value < 1:
        raise UsageError(f"{name} is {value}, but must be positive")
    return value


def check_not_capturing(device: torch.device, work: str, advice: str) -> None:
    if is_capturing(device):
        raise UsageError(f"this call has to {work}, which a CUDA graph cannot capture; {advice}")


def unsupported(feature: str) -> NotImplementedError:
    return NotImplementedError(f"Tokenyard's deep_ep does not support {feature}")
