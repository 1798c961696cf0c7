"""Whole state dicts, in `torch.distributed.checkpoint` and `save_pretrained`."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed import _state_dict_utils
from torch.distributed.checkpoint import state_dict as checkpoint_state_dict

from tokenyard._errors import PeerError
from tokenyard._hooks import when_imported
from tokenyard.nn._shards.shard import ExpertShard, shards_of
from tokenyard.nn._shards.state import gathered, giving
from tokenyard.nn._tools import Function, wraps

# PyTorch would cut a whole tensor by a DTensor's placements, and make a plain DTensor of the piece.


@wraps(_state_dict_utils, "_distribute_tensors")
def _distribute_broadcast(original: Function, state: Any, keys: list[str], *rest: Any) -> None:
    for key in keys:
        pair = state.get(key)
        if isinstance(pair, tuple) and isinstance(pair[0], ExpertShard):
            state[key] = pair[0].like(pair[0].expert_map.select(pair[1]))
    original(state, keys, *rest)


@wraps(checkpoint_state_dict, "_distribute_state_dict")
def _distribute(original: Function, whole: Any, state: Any, *rest: Any, **options: Any) -> None:
    shards = {key: state[key] for key in whole if isinstance(state.get(key), ExpertShard)}
    original({key: whole[key] for key in whole if key not in shards}, state, *rest, **options)
    for key, like in shards.items():
        state[key] = like.like(like.expert_map.select(whole[key].detach()))


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def pretrained_state(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """What `save_pretrained` needs. With adapters, that is none of the frozen experts."""
    frozen = {name for name, shard in shards_of(model).items() if not shard.requires_grad}
    return {k: v for k, v in state.items() if k not in frozen} if has_adapters(model) else state


@contextlib.contextmanager
def saving(model: nn.Module, saves: bool, state: dict[str, Any]) -> Iterator[Any]:
    """Collective. Gives a rank that `saves` the whole state, and makes the others wait for it."""
    held = next(iter(shards_of(model).values())).expert_map
    group = held.connected()
    try:
        # A rank that came alone would hang in PyTorch's collectives, or meet others' wrong ones.
        if not group.closed:
            group.barrier()
            group.synchronize()
    except PeerError as error:
        error.args = (f"every rank must take part in saving sharded experts: {error}",)
        raise
    try:
        yield gathered(state, saves)
    finally:
        held.barrier()


@when_imported("transformers.modeling_utils")
def _for_save_pretrained(module: Any) -> None:
    @wraps(module.PreTrainedModel, "save_pretrained")
    def save_pretrained(original: Function, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(model, *args, **kwargs)
        state = call.arguments.get("state_dict") or (model.state_dict() if shards_of(model) else {})
        if not any(isinstance(value, ExpertShard) for value in state.values()):
            return original(model, *args, **kwargs)
        saves = not dist.is_initialized() or dist.get_rank() == 0
        state = pretrained_state(model, state)
        with saving(model, saves, state) as whole, giving([(model, whole)]):
            call.arguments["state_dict"] = whole
            return original(*call.args, **call.kwargs) if saves else None
