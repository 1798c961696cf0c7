"""Expert-parallel dispatch and combine for mixture-of-experts layers."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tokenyard import _hooks  # noqa: F401
from tokenyard._calls.pending import Counts, PendingCombine, PendingDispatch
from tokenyard._calls.routed import Outputs, Plan, Routed
from tokenyard._diagnostics.diagnosis import Diagnosis
from tokenyard._diagnostics.metrics import Metrics, Stats
from tokenyard._diagnostics.profile import Finding
from tokenyard._errors import (
    AbortedError,
    ArgumentError,
    ArgumentTypeError,
    BusyError,
    CapacityError,
    Error,
    MismatchError,
    PeerError,
    UnavailableError,
)
from tokenyard._experts.weights import ExpertWeights
from tokenyard._group import Group
from tokenyard._native import version as __version__
from tokenyard._runtime.buffer import Buffer
from tokenyard._runtime.limits import Budget, DeviceInfo, device_info, sm_budget, window_size
from tokenyard._runtime.placement import Balance, Placement, balance
from tokenyard._runtime.rendezvous import Rendezvous
from tokenyard._transfers.storage import Storage

if TYPE_CHECKING:
    from tokenyard import nn
else:

    def __getattr__(name: str) -> ModuleType:
        """`nn` imports much of `torch.distributed`, so it waits until it is used."""
        if name != "nn":
            raise AttributeError(f"module 'tokenyard' has no attribute {name!r}")
        return importlib.import_module("tokenyard.nn")


__all__ = [
    "AbortedError",
    "ArgumentError",
    "ArgumentTypeError",
    "Balance",
    "Budget",
    "Buffer",
    "BusyError",
    "CapacityError",
    "Counts",
    "DeviceInfo",
    "Diagnosis",
    "Error",
    "ExpertWeights",
    "Finding",
    "Group",
    "Metrics",
    "MismatchError",
    "Outputs",
    "PeerError",
    "PendingCombine",
    "PendingDispatch",
    "Placement",
    "Plan",
    "Rendezvous",
    "Routed",
    "Stats",
    "Storage",
    "UnavailableError",
    "__version__",
    "balance",
    "device_info",
    "nn",
    "sm_budget",
    "window_size",
]
