"""Whole state dicts, in `torch.distributed.checkpoint` and `save_pretrained`."""

import collections
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import nn
from torch.distributed import _state_dict_utils
from torch.distributed.checkpoint import state_dict as checkpoint_state_dict
from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter

from tokenyard._errors import ArgumentError, PeerError
from tokenyard._hooks import when_imported
from tokenyard.nn._shards.shard import ExpertShard, shards_of
from tokenyard.nn._shards.state import first_live_rank, gathered, giving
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


@wraps(StateDictStager, "_offload_tensor")
def _stage(original: Function, self: Any, tensor: Any, memo: Any, **options: Any) -> Any:
    """For `async_save`, which would copy a shard's attributes to an empty tensor."""
    if not isinstance(tensor, ExpertShard):
        return original(self, tensor, memo, **options)
    local = self.deepcopy_with_tensor_offload(tensor._local_tensor, memo, **options)
    return memo.setdefault(id(tensor), tensor.like(local))


@wraps(HuggingFaceStorageWriter, "write_data")
def _write_safetensors(original: Function, self: Any, plan: Any, planner: Any) -> Any:
    for name, count in collections.Counter(item.index.fqn for item in plan.items).items():
        if count > 1:
            raise ArgumentError(
                f"HuggingFaceStorageWriter keeps one piece of {name} for each rank, but this "
                f"rank's experts make {count}: use save_pretrained, or the default writer"
            )
    return original(self, plan, planner)


def has_adapters(model: nn.Module) -> bool:
    """Whether its `save_pretrained` writes only those."""
    return hasattr(type(model), "get_base_model") or vars(model).get(
        "_hf_peft_config_loaded", False
    )


def pretrained_state(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """What `save_pretrained` needs. With adapters, that is none of the frozen experts."""
    frozen = {name for name, shard in shards_of(model).items() if not shard.requires_grad}
    frozen = {name for name in frozen if "modules_to_save" not in name}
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


def _save_pretrained(original: Function, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Collective if it has shards to write, of which the first live rank takes care."""
    if not shards_of(model):
        return original(model, *args, **kwargs)
    call = inspect.signature(original).bind(model, *args, **kwargs)
    options = call.arguments if "state_dict" in call.signature.parameters else kwargs
    given = options.get("state_dict")
    state = pretrained_state(model, model.state_dict() if given is None else given)
    saves = not dist.is_initialized() or dist.get_rank() == first_live_rank(model)
    # By itself, transformers writes on rank 0 alone, even if that has been excluded.
    with mock.patch.object(
        model, "should_save_on_this_rank", lambda main: main and saves, create=True
    ):
        if not any(isinstance(value, ExpertShard) for value in state.values()):
            return original(model, *args, **kwargs)
        with saving(model, saves, state) as whole, giving([(model, whole)]):
            options["state_dict"] = whole
            return original(*call.args, **kwargs | call.kwargs) if saves else None


@when_imported("transformers.modeling_utils")
def _for_transformers(module: Any) -> None:
    wraps(module.PreTrainedModel, "save_pretrained")(_save_pretrained)


@when_imported("peft.peft_model")
def _for_peft(module: Any) -> None:
    wraps(module.PeftModel, "save_pretrained")(_save_pretrained)
