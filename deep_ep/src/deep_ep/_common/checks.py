"""What the adapters refuse by themselves. Tokenyard checks the tensors that it is handed."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

import tokenyard

T = TypeVar("T")

WARM_UP = "make one call with the same shapes on all ranks before the capture"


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
    tensor = expect(name, value, Tensor)
    if tensor.dim() != 2:
        raise UsageError(f"{name} has shape {list(tensor.shape)}, but must have two dimensions")
    return tensor


def listed(name: str, value: object) -> list[Tensor]:
    """One tensor or several."""
    items = value if isinstance(value, list | tuple) else [value]
    return [expect(name, item, Tensor) for item in items]


def refuse(group: Caller, message: str) -> NoReturn:
    """For a mistake that one rank can make alone: the call fails on all, which stay in step."""
    with contextlib.suppress(tokenyard.Error):
        group.abandon()
    raise UsageError(message) from None


@contextlib.contextmanager
def in_step(group: Caller) -> Iterator[None]:
    """Makes any mistake that the block finds one for `refuse`."""
    try:
        yield
    except UsageError as error:
        refuse(group, str(error))


def check_statistics(group: Caller, statistics: object, experts: int) -> None:
    _check_counters(group, "cumulative_local_expert_recv_stats", statistics, torch.int32, experts)


def check_waits(group: Caller, call: str, waits: object, ranks: int) -> None:
    _check_counters(group, f"{call}_wait_recv_cost_stats", waits, torch.int64, ranks)


def _check_counters(
    group: Caller, name: str, statistics: object, dtype: torch.dtype, length: int
) -> None:
    """Comes before the call, since they are only touched at its end."""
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


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def check_not_capturing(device: torch.device, work: str, advice: str = WARM_UP) -> None:
    if is_capturing(device):
        raise UsageError(f"this call has to {work}, which a CUDA graph cannot capture; {advice}")


def lacking(feature: str) -> NotImplementedError:
    return NotImplementedError(f"Tokenyard's deep_ep does not support {feature}")
