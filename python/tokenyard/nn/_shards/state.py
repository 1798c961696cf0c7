"""Whole tensors for the tools that save from one rank."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from tokenyard.nn._shards.shard import ExpertShard, shards_of


def first_live_rank(model: nn.Module) -> int:
    """Of the default process group, as far as the model's expert groups know."""
    lost = {
        dist.get_global_rank(group.process_group, rank)
        for group in {shard.expert_map.connected() for shard in shards_of(model).values()}
        if group.process_group is not None
        for rank in group.excluded
    }
    return min(set(range(len(lost) + 1)) - lost)


@torch.no_grad()
def gathered(state: Any, keep: bool, among: dist.ProcessGroup | None = None) -> Any:
    """Collective: `state` with whole tensors on the CPU. Ranks that do not `keep` it get None for
    each, and so hold one at a time. Tied weights stay tied, which is how savers know them."""
    copies: dict[object, Tensor | None] = {}

    def whole(value: Tensor) -> Tensor | None:
        local = value._local_tensor if isinstance(value, DTensor) else value
        # Not the address: all ranks must see the same ties, and empty tensors have none.
        storage = local.untyped_storage()._cdata
        key = (storage, local.storage_offset(), local.shape, local.stride(), local.dtype)
        if key not in copies:
            if isinstance(value, ExpertShard):
                value = value.expert_map.gather(local, among)
            elif isinstance(value, DTensor):
                value = value.full_tensor()
            copies[key] = value.cpu() if keep else None
        return copies[key]

    return tree_map_only(Tensor, whole, state)


@contextlib.contextmanager
def giving(states: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Meanwhile, each module or optimizer answers `state_dict()` with the state paired with it."""
    with contextlib.ExitStack() as stack:
        for owner, state in states:
            stack.enter_context(mock.patch.object(owner, "state_dict", lambda s=state: dict(s)))
        yield
