"""Devices, and the limits that size a window."""

import operator
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tokenyard import _native
from tokenyard._errors import ArgumentError, ArgumentTypeError, UnavailableError
from tokenyard._runtime.checks import natural, positive, some_ranks, word

# The TY_* of tokenyard.h.
SUMMABLE = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
BYTES = 4
USE_COLLECTIVES, USE_LOOKUPS = 1, 2
MEMORIES = (None, "device", "host")
ROUTES = (None, "direct", "relayed")

MOST_BYTES = 2**48

Route = Literal["direct", "relayed"] | None


def _read_placement(placement: Any, num_experts: int) -> tuple[int, ...]:
    try:
        listed = placement.tolist() if isinstance(placement, Tensor) else placement
        ranks = tuple(map(operator.index, listed))
    except TypeError:
        raise ArgumentTypeError(f"placement must list integers, but is {placement!r}") from None
    if len(ranks) != num_experts:
        raise ArgumentError(f"placement has {len(ranks)} entries for {num_experts} experts")
    if wild := [rank for rank in ranks if not 0 <= rank < 2**31]:
        raise ArgumentError(f"placement names rank {wild[0]}")
    return ranks


class Limits(NamedTuple):
    """The options that size a window. The library checks their upper bounds."""

    hidden: int
    dtype: int
    num_experts: int
    top_k: int
    max_tokens: int
    lanes: int
    route: int
    island_ranks: int
    spare_experts: int
    placement: tuple[int, ...] | None
    uses: int
    message_bytes: int
    messages: int
    partners: bytes | None

    @staticmethod
    def checked(
        ranks: int,
        hidden: int | None,
        dtype: torch.dtype,
        num_experts: int | None,
        top_k: int | None,
        max_tokens: int,
        lanes: int,
        route: Route,
        island_ranks: int | None,
        spare_experts: int,
        placement: Sequence[int] | Tensor | None,
        message_bytes: int,
        messages: int | None,
        partners: Iterable[int] | None,
        collectives: bool,
        lookups: bool,
    ) -> "Limits":
        room = natural("message_bytes", message_bytes, MOST_BYTES)
        if not room and (messages is not None or partners is not None):
            raise ArgumentError("messages and partners need message_bytes, which is 0")
        listed = None if partners is None else array("i", some_ranks("partners", partners, ranks))
        if hidden is None and num_experts is None and top_k is None:
            # Only for transfers. Survivors still need a small dispatch, to exchange addresses.
            hidden, num_experts, top_k = 32, ranks, 1
        if hidden is None or num_experts is None or top_k is None:
            raise ArgumentTypeError(
                f"hidden, num_experts and top_k are {hidden}, {num_experts} and {top_k}, but a "
                "group takes all three, or none if it is only for transfers"
            )
        if not isinstance(dtype, torch.dtype) or not (dtype in SUMMABLE or dtype.itemsize == 1):
            raise ArgumentTypeError(
                f"dtype is {dtype!r}, but must be bfloat16, float16, float32 or a one-byte dtype"
            )
        return Limits(
            positive("hidden", hidden),
            SUMMABLE.get(dtype, BYTES),
            positive("num_experts", num_experts),
            positive("top_k", top_k),
            positive("max_tokens", max_tokens),
            positive("lanes", lanes),
            word("route", route, ROUTES),
            0 if island_ranks is None else positive("island_ranks", island_ranks),
            natural("spare_experts", spare_experts),
            None if placement is None else _read_placement(placement, num_experts),
            USE_COLLECTIVES * bool(collectives) | USE_LOOKUPS * bool(lookups),
            room,
            0 if messages is None else positive("messages", messages),
            None if listed is None else listed.tobytes(),
        )


def _read_device(device: torch.device | str | int) -> torch.device:
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ArgumentError(f"device is {device!r}, but must be the CPU or a CUDA device")
    return chosen


def resolve(device: torch.device | str | int) -> torch.device:
    """The CPU, or a GPU with its index."""
    chosen = _read_device(device)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UnavailableError(f'device is "{chosen}", but PyTorch sees no GPU; pass device="cpu"')
    index = torch.cuda.current_device() if chosen.index is None else chosen.index
    if index >= (count := torch.cuda.device_count()):
        raise UnavailableError(f"there is no GPU {index}: this process sees {count}")
    return torch.device("cuda", index)


class DeviceInfo(NamedTuple):
    name: str
    sms: int
    """0 for a CPU."""
    memory_bytes: int
    path: str
    """The code that moves rows, such as "bulk" or "avx2"."""
    link_gbs: float
    """NVLink's bandwidth each way, or 0 if it is unknown."""


def device_info(device: torch.device | str | int = "cuda") -> DeviceInfo:
    """Describes a device, or raises `UnavailableError` with what to do about it."""
    chosen = resolve(device)
    return DeviceInfo(*_native.device_info(chosen.type == "cuda", chosen.index or 0))


class Budget(NamedTuple):
    sms: int
    reason: str


def sm_budget(
    ranks: int,
    *,
    sms: int,
    num_experts: int,
    top_k: int,
    hosts: int = 1,
    link_gbs: float = 0.0,
    network_gbs: float = 0.0,
) -> Budget:
    """How many of `sms` keep the slowest link busy; all, if every bandwidth is 0 for unknown."""
    named = {"sms": sms, "ranks": ranks, "hosts": hosts, "num_experts": num_experts, "top_k": top_k}
    sms, ranks, hosts, num_experts, top_k = (positive(*item) for item in named.items())
    if not all(isinstance(gbs, int | float) for gbs in (link_gbs, network_gbs)):
        raise ArgumentTypeError(
            f"bandwidths must be numbers, but are {link_gbs!r}, {network_gbs!r}"
        )
    return Budget(*_native.sm_budget(sms, ranks, hosts, num_experts, top_k, link_gbs, network_gbs))


def window_size(
    ranks: int,
    *,
    hidden: int | None = None,
    num_experts: int | None = None,
    top_k: int | None = None,
    max_tokens: int = 128,
    device: torch.device | str | int = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    placement: Sequence[int] | Tensor | None = None,
    spare_experts: int = 0,
    lanes: int = 2,
    route: Route = None,
    island_ranks: int | None = None,
    message_bytes: int = 0,
    messages: int | None = None,
    partners: Iterable[int] | None = None,
    collectives: bool = False,
    lookups: bool = False,
) -> int:
    """The bytes that such a `Group` would take on each rank. Needs no device and no peers.

    For several hosts, give the ranks of one as `island_ranks`. `partners` are those of rank 0.
    """
    ranks = positive("ranks", ranks)
    limits = Limits.checked(
        ranks, hidden, dtype, num_experts, top_k, max_tokens, lanes, route, island_ranks,
        spare_experts, placement, message_bytes, messages, partners, collectives, lookups,
    )  # fmt: skip
    cuda = _read_device(device).type == "cuda"
    return _native.window_size(ranks, cuda, limits)
