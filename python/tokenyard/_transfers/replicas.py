"""The arguments of a storage's two calls on replicas."""

import math
from array import array
from typing import Any

import torch
from torch import Tensor

from tokenyard._errors import ArgumentError
from tokenyard._runtime.checks import budget, common_dtype, named, positive, source, target
from tokenyard._runtime.lifetime import SharedMemory
from tokenyard._runtime.limits import SUMMABLE


def _bytes_each(name: str, tensor: Tensor, count: int, what: str) -> int:
    if tensor.shape[:1] != (count,):
        raise ArgumentError(f"{name} has shape {list(tensor.shape)}, but there are {count} {what}")
    return math.prod(tensor.shape[1:]) * tensor.itemsize


def describe(
    storage: SharedMemory, replicas: Any, originals: Any, mapping: Any, sms: int | None, adds: bool
) -> tuple[Any, ...]:
    device, ranks = storage._device, storage._ranks
    mapping = source("mapping", mapping, device, [torch.int32])
    if mapping.dim() != 2 or len(mapping) != ranks:
        raise ArgumentError(
            f"mapping has shape {list(mapping.shape)}, but must be [ranks, spares], here "
            f"[{ranks}, any]"
        )
    theirs, ours = named("replicas", replicas), named("originals", originals)
    if len(theirs) != len(ours) or not ours:
        raise ArgumentError(
            f"there are {len(theirs)} replicas and {len(ours)} originals, but they must pair up"
        )
    dtypes = SUMMABLE if adds else ()
    copies = [storage._inside(name, target(name, t, device, dtypes)) for name, t in theirs]
    owns = [(target if adds else source)(name, t, device, dtypes) for name, t in ours]
    dtype = SUMMABLE[common_dtype("replicas and originals", copies + owns)] if adds else 0
    experts = positive("the number of experts in originals", math.prod(owns[0].shape[:1]))
    spares = mapping.shape[1]

    tensors = array("Q")  # of ty_expert_tensor
    for (copy_name, _), copy, (own_name, _), own in zip(theirs, copies, ours, owns, strict=True):
        each = _bytes_each(own_name, own, experts, "experts")
        if (room := _bytes_each(copy_name, copy, spares, "spares in mapping")) != each:
            raise ArgumentError(
                f"{copy_name} has {room} bytes for an expert, but {own_name} has {each}"
            )
        tensors.extend((own.data_ptr(), copy.data_ptr(), each))
    used = (mapping, *owns)
    return tensors.tobytes(), experts, spares, mapping.data_ptr(), dtype, budget(sms), used
