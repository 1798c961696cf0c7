"""Loading a sharded Hugging Face model, of which a rank reads only its own part."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from tokenyard._errors import ArgumentError
from tokenyard.nn._module import ShardedModule
from tokenyard.nn._quantised import Fp8Linear
from tokenyard.nn._shards.shard import ExpertShard, shards_of
from tokenyard.nn._transformers.files import Source, find_folder, find_sources, read_json


@torch.no_grad()
def load_checkpoint(model: nn.Module, source: str | os.PathLike[str]) -> None:
    """Collective: fills a sharded `transformers` model, and reads only this rank's experts.

    Tensors on the meta device are first made on the group's. Weights in block-scaled FP8 or MXFP4
    stay so, and are frozen.

    Args:
        source: a folder that `save_pretrained` wrote, or a model's id on the Hugging Face hub.
    """
    shards = shards_of(model)
    if not shards or not hasattr(model, "base_model_prefix") or hasattr(model, "peft_config"):
        raise ArgumentError(
            f"model is a {type(model).__name__}, but must be a transformers model after "
            "shard_experts, and before any adapter"
        )
    held = next(iter(shards.values())).expert_map
    folder = find_folder(source)
    sources = find_sources(model, folder)
    _check_complete(model, sources, folder)
    _adopt_quantisation(model, sources, folder)
    if any(parameter.is_meta for parameter in model.parameters()):
        _allocate(model, held.connected().device)
        _read_generation_config(model, folder)
    for module in model.modules():
        if isinstance(module, ShardedModule) and module.placement is not None:
            module.follow_placement()
    targets = model.state_dict(keep_vars=True)
    for name, stored in sources.items():
        if isinstance(targets.get(name), ExpertShard):
            _fill_experts(name, targets[name], stored)
        elif name in targets:
            names = stored.names if len(stored.names) > 1 else [name]
            for each, value in zip(names, stored.read(), strict=True):
                _fill(each, targets[each], value)
    held.barrier()  # or the first call would have to outwait the slowest disk


def _aliases(model: nn.Module) -> list[list[str]]:
    """The names of each tensor of the state. Tied ones have several."""
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return list(names.values())


def _check_complete(model: Any, sources: dict[str, Source], folder: Path) -> None:
    stored = {*sources, *(name for source in sources.values() for name in source.names)}
    if missing := [names[0] for names in _aliases(model) if stored.isdisjoint(names)]:
        raise ArgumentError(
            f"{folder} lacks {missing[0]}"
            + (f" and {len(missing) - 1} more of the model's tensors" if missing[1:] else "")
        )
    for name, shard in shards_of(model).items():
        counts = sources[name].count_experts() if name in sources else {len(shard)}
        if counts != {len(shard)}:
            raise ArgumentError(
                f"{folder} has {' and '.join(map(str, sorted(counts)))} experts for {name}, but "
                f"the model has {len(shard)}"
            )


def _adopt_quantisation(model: Any, sources: dict[str, Source], folder: Path) -> None:
    """Gives modules the parameters in which the checkpoint stores their weights."""
    path = folder / "config.json"
    config = (read_json(path) if path.is_file() else {}).get("quantization_config") or {}
    method, block = config.get("quant_method"), config.get("weight_block_size")
    if method not in (None, "mxfp4") and not (method == "fp8" and block):
        raise ArgumentError(
            f"{folder} is quantised with {method}, but only block-scaled fp8 and mxfp4 can be read"
        )
    state = model.state_dict(keep_vars=True)
    for name, source in sources.items():
        weight = source.name
        if name == weight or name in state or weight not in state:
            continue
        owner, _, attribute = weight.rpartition(".")
        module, suffix = model.get_submodule(owner), name.removeprefix(weight)
        if suffix == "_scale_inv":
            if not block or not (isinstance(module, ShardedModule) or type(module) is nn.Linear):
                raise ArgumentError(
                    f"{folder} has block scales for {weight}, of a {type(module).__name__}, with "
                    f"weight_block_size {block}"
                )
            vars(module)["block_size"] = tuple(block)
            module.__class__ = Fp8Linear if type(module) is nn.Linear else type(module)
            _add_frozen(module, attribute, sources[weight], state[weight])
        elif not isinstance(module, ShardedModule):
            raise ArgumentError(f"{folder} has {weight} in MXFP4, which only experts can be in")
        else:
            module._parameters.pop(attribute, None)
        _add_frozen(module, attribute + suffix, source, state[weight])
    if method:
        model.config.quantization_config = config


def _add_frozen(module: Any, name: str, source: Source, weight: Tensor) -> None:
    """With the checkpoint's shape and dtype, on the meta device."""
    if isinstance(weight, ExpertShard) and weight.expert_map.fsdp is None:
        one = source.read_expert(0, weight.shape)
        local = one.new_empty(len(module.local_experts), *one.shape[1:], device="meta")
        setattr(module, name, module.new_shard(local, requires_grad=False))
    elif isinstance(weight, DTensor):
        raise ArgumentError(f"{source.name} is quantised, so it must be loaded before fully_shard")
    else:
        setattr(module, name, nn.Parameter(source.read()[0].to("meta"), requires_grad=False))


def _allocate(model: Any, device: torch.device) -> None:
    """As `to_empty`, but only what is on the meta device, and with ties and computed buffers."""
    aliases, state = _aliases(model), model.state_dict(keep_vars=True)
    # `from_pretrained` keeps a few tensors in float32, such as DeepSeek-V3's routing bias.
    patterns = [re.compile(each.replace("*", ".*")) for each in model._get_dtype_plan(model.dtype)]
    wide = {id(t) for name, t in state.items() if any(p.search(name) for p in patterns)}
    computed = [n for n, buffer in model.named_buffers() if buffer.is_meta and n not in state]

    def allocate(tensor: Tensor) -> Tensor:
        widens = id(tensor) in wide and tensor.dtype == model_dtype
        dtype = torch.float32 if widens else tensor.dtype
        return torch.empty_like(tensor, device=device, dtype=dtype) if tensor.is_meta else tensor

    model_dtype = model.dtype
    model._apply(allocate)
    state = model.state_dict(keep_vars=True)
    for first, *others in aliases:
        for owner, _, attribute in (name.rpartition(".") for name in others):
            setattr(model.get_submodule(owner), attribute, state[first])
    for name in computed:
        _compute_buffer(model, name)


def _compute_buffer(model: Any, name: str) -> None:
    """No checkpoint has it, so the innermost model around it sets it, as in `from_pretrained`."""
    path = name.split(".")
    modules = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    buffer = model.get_buffer(name)
    if buffer.is_floating_point():
        buffer.fill_(torch.nan)
    [module for module in modules if hasattr(module, "_init_weights")][-1]._init_weights(
        modules[-1]
    )
    if model.get_buffer(name).isnan().any():
        raise ArgumentError(f"{name} is on the meta device, and the model cannot compute it")


def _read_generation_config(model: Any, folder: Path) -> None:
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = type(model.generation_config).from_pretrained(folder)


def _fill_experts(name: str, target: Any, source: Source) -> None:
    for seat, expert in enumerate(target.expert_map.experts):
        slot = target.to_local()[seat : seat + 1]
        if expert < 0:
            slot.zero_()
        else:
            _fill(f"an expert of {name}", slot, source.read_expert(expert, target.shape))


def _fill(name: str, target: Tensor, value: Tensor) -> None:
    if value.shape != target.shape or (value.itemsize == 1) != (target.itemsize == 1):
        raise ArgumentError(
            f"{name} is {list(target.shape)} of {target.dtype} in the model, but "
            f"{list(value.shape)} of {value.dtype} in the checkpoint"
        )
    if isinstance(target, DTensor):
        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(value)
