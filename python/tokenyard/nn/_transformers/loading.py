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
from tokenyard._experts.quantised import Fp8Linear
from tokenyard.nn._module import ShardedModule
from tokenyard.nn._shards.expert_map import describe
from tokenyard.nn._shards.shard import ExpertShard, shards_of
from tokenyard.nn._transformers.experts import check_joined_gates
from tokenyard.nn._transformers.files import Source, find_folder, find_sources, read_json


def load_checkpoint(
    model: nn.Module, source: str | os.PathLike[str], *, strict: bool = True
) -> None:
    """Collective: fills a sharded `transformers` model, and reads only this rank's experts.

    A model on the meta device moves to the group's. Buffers that no checkpoint holds are computed.
    Weights in block-scaled FP8 or MXFP4 stay so, and are frozen.

    Args:
        source: a folder that `save_pretrained` wrote, or a model's id on the Hugging Face hub.
        strict: whether to refuse a checkpoint with tensors that the model has no use for.
    """
    if (
        not shards_of(model)
        or not hasattr(model, "base_model_prefix")
        or hasattr(model, "peft_config")
    ):
        raise ArgumentError(
            f"model is a {type(model).__name__}, but must be a transformers model after "
            "shard_experts, and before any adapter"
        )
    load_weights(model, find_folder(source), strict=strict, is_new=True)


@torch.no_grad()
def load_weights(model: Any, folder: Path, *, strict: bool = True, is_new: bool = False) -> None:
    """A model that `is_new` may lack more than its weights, as after `to_empty`."""
    held = next(iter(shards_of(model).values())).expert_map
    sources = find_sources(model, folder)
    if is_new:
        _tie(model, sources)
    _check_complete(model, sources, folder)
    _check_used(model, sources, folder, strict)
    _adopt_quantisation(model, sources, folder)
    if any(parameter.is_meta for parameter in model.parameters()):
        _allocate(model, held.connected().device)
    if is_new:
        state = model.state_dict(keep_vars=True)
        for name in [name for name, _ in model.named_buffers() if name not in state]:
            _compute_buffer(model, name)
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


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def _tie(model: Any, sources: dict[str, Source]) -> None:
    """`to_empty` undoes ties."""
    state = model.state_dict(keep_vars=True)
    for name, other in model.all_tied_weights_keys.items():
        if name not in sources or other not in sources:
            _assign(model, name, state[other])


def _check_complete(model: Any, sources: dict[str, Source], folder: Path) -> None:
    stored = {*sources, *(name for source in sources.values() for name in source.names)}
    if missing := [names[0] for names in _aliases(model) if stored.isdisjoint(names)]:
        raise ArgumentError(f"{folder} lacks {_first_of(missing)}")
    for name, shard in shards_of(model).items():
        for found in sources[name].experts() if name in sources else ():
            if found != list(range(len(shard))):
                raise ArgumentError(
                    f"{folder} has experts {describe(found)} for {name}, but the model has "
                    f"{len(shard)}"
                )


def _check_used(model: Any, sources: dict[str, Source], folder: Path, strict: bool) -> None:
    aliases = _aliases(model)
    for first, *others in (
        [name for name in names if name in sources] or [""] for names in aliases
    ):
        for other in others:
            if not torch.equal(sources[first].read()[0], sources[other].read()[0]):
                raise ArgumentError(
                    f"{first} and {other} are tied in the model, but differ in {folder}; see "
                    "tie_word_embeddings in the config"
                )
    known = {name for names in aliases for name in names}
    ignored = [r"inv_freq$", r"position_ids$", *(model._keys_to_ignore_on_load_unexpected or ())]
    unused = [name for name, source in sources.items() if known.isdisjoint([name, source.name])]
    unused = [name for name in unused if not any(re.search(each, name) for each in ignored)]
    if strict and unused:
        raise ArgumentError(
            f"the model has no use for {_first_of(unused)} in {folder}: check its config, or pass "
            "strict=False"
        )


def _first_of(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if names[1:] else "")


def _adopt_quantisation(model: Any, sources: dict[str, Source], folder: Path) -> None:
    """Gives modules the parameters in which the checkpoint stores their weights."""
    path = folder / "config.json"
    config = (read_json(path) if path.is_file() else {}).get("quantization_config") or {}
    method, block = config.get("quant_method"), config.get("weight_block_size")
    if method not in (None, "mxfp4") and not (method == "fp8" and block):
        raise ArgumentError(
            f"{folder} is quantised with {method}, but only block-scaled fp8 and mxfp4 can be read"
        )
    if block and not (isinstance(block, list) and [type(size) for size in block] == [int, int]):
        raise ArgumentError(f"weight_block_size is {block!r} in {path}, but must be two integers")
    state = model.state_dict(keep_vars=True)
    for name, source in sources.items():
        owner = name.removesuffix(".gate_up_proj_scale_inv")
        if block and owner != name and source.name in state and len(source.parts) == 1:
            check_joined_gates(f"{source.name} in {folder}", model.get_submodule(owner), block)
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
    """As `to_empty`, but it keeps ties, and the values of what is not on the meta device."""
    aliases, state, narrow = _aliases(model), model.state_dict(keep_vars=True), model.dtype
    # `from_pretrained` keeps a few tensors in float32, such as DeepSeek-V3's routing bias.
    patterns = [re.compile(each.replace("*", ".*")) for each in model._get_dtype_plan(narrow)]
    wide = {id(t) for name, t in state.items() if any(p.search(name) for p in patterns)}

    def allocate(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if id(tensor) in wide and tensor.dtype == narrow else tensor.dtype
        if not tensor.is_meta:
            return tensor.to(device, dtype)
        empty = torch.empty_like(tensor, device=device, dtype=dtype)
        return empty.fill_(torch.nan) if id(tensor) in computed else empty

    computed = {id(buffer) for buffer in model.buffers() if buffer.is_floating_point()}
    model._apply(allocate)
    state = model.state_dict(keep_vars=True)
    for first, *others in aliases:
        for name in others:
            _assign(model, name, state[first])


def _compute_buffer(model: Any, name: str) -> None:
    """No checkpoint has it, so the innermost model around it sets it, as in `from_pretrained`."""
    path = name.split(".")
    modules = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    owner = [module for module in modules if hasattr(module, "_init_weights")][-1]
    owner._init_weights(modules[-1])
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
