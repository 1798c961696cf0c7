"""Sharding for Hugging Face models.

Since version 5, `transformers` keeps a layer's experts in one module with stacked weights, whose
attributes describe their layout. Nothing else is assumed, and `transformers` is not imported.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tokenyard._calls.arguments import Capacity
from tokenyard._calls.routed import Routed
from tokenyard._errors import ArgumentError, ArgumentTypeError
from tokenyard._group import Group
from tokenyard._runtime.placement import Placement
from tokenyard.nn._grouped import grouped_linear
from tokenyard.nn._layers import ShardedModule

_LAYOUT_FLAGS = ("has_gate", "has_bias", "is_transposed")
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class ShardedExperts(ShardedModule):
    """Takes the place of a `transformers` experts module, and keeps its parameters' names."""

    def __init__(
        self, original: Any, group: Group, decode_capacity: Capacity, placement: Placement | None
    ) -> None:
        super().__init__(group, decode_capacity, placement)
        self.first = _first_projection(original)
        self.is_transposed = original.is_transposed
        self.activate = original._apply_gate if original.has_gate else original.act_fn
        self.train(original.training)

    def compute(self, routed: Routed) -> Tensor:
        inner = self.activate(self.project(routed.rows, routed, self.first))
        return self.project(inner, routed, "down_proj")

    def project(self, rows: Tensor, routed: Routed, name: str) -> Tensor:
        weight, bias = getattr(self, name), getattr(self, f"{name}_bias", None)
        return grouped_linear(rows, routed, weight.mT if self.is_transposed else weight, bias)


def shard_experts(
    model: nn.Module, group: Any = None, *, decode_capacity: Capacity = None, **options: Any
) -> Group:
    """Collective: leaves each rank only its own experts of a `transformers` model, in place.

    Every forward and backward pass of the model is collective from then on. Returns the group,
    for you to close. A model that is refused is left as it was.

    Args:
        model: the same on every rank. It stays on its device, so one that is too large for a GPU
            can be sharded on the CPU, with `device="cuda"`, and then moved.
        group: a `tokenyard.Group`, or the process group from which to make one.
        decode_capacity: as for `Experts`.
        options: for the new `Group`. Its shape, dtype and device default to the model's.
    """
    layers = _find_experts(model)
    needs = _needs(layers)
    if not isinstance(group, Group):
        options = needs | options
        if "top_k" not in options:
            raise ArgumentError(f"the config names none of {', '.join(_TOP_K_NAMES)}: pass top_k")
        _check_fit(options["num_experts"], options["top_k"], needs)
        group = Group(group, **options)
    elif options:
        raise ArgumentError(f"{', '.join(options)} cannot be set for a Group that already exists")
    else:
        _check_fit(group.num_experts, group.top_k, needs)

    _replace(model, layers, group, decode_capacity)
    # A rank whose text has ended must go on serving its experts. `synced_gpus` sees to that, but
    # only over the default process group.
    generate = getattr(model, "generate", None)
    if generate and dist.is_initialized() and 1 < group.ranks == dist.get_world_size():
        vars(model)["generate"] = functools.partial(generate, synced_gpus=True)
    return group  # type: ignore[no-any-return]


def _first_projection(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _find_experts(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model is a {type(model).__name__}, not a torch.nn.Module")
    modules = dict(model.named_modules(remove_duplicate=False))
    if any(isinstance(module, ShardedModule) for module in modules.values()):
        raise ArgumentError(f"the experts of this {type(model).__name__} are already sharded")
    layers = {
        name: module
        for name, module in modules.items()
        if name and all(hasattr(module, flag) for flag in _LAYOUT_FLAGS)
    }
    if not layers:
        others = [type(module).__name__ for name, module in modules.items() if "expert" in name]
        raise ArgumentError(
            f"{type(model).__name__} has no experts that can be sharded"
            + (f" (it keeps them in a {others[0]})" if others else "")
            + ": they must be unquantised and use the experts interface of transformers 5, as "
            "those of Qwen3-MoE, Mixtral and DeepSeek-V3 do"
        )
    for name, module in layers.items():
        _check_weights(name, module)
    return layers


def _check_weights(name: str, experts: Any) -> None:
    expected = [_first_projection(experts), "down_proj"]
    if experts.has_bias:
        expected += [f"{projection}_bias" for projection in expected]
    found = experts.state_dict(keep_vars=True)
    if set(found) != set(expected):
        raise ArgumentError(
            f"{name} holds {', '.join(found)}, but only plain {', '.join(expected)} can be "
            "sharded: load the model without quantisation or adapters on its experts"
        )
    for key, weight in found.items():
        if type(weight) is not nn.Parameter or weight.dtype not in _DTYPES:
            raise ArgumentTypeError(
                f"{name}.{key} is a {type(weight).__name__} of {weight.dtype}, but must be a "
                "plain Parameter of bfloat16, float16 or float32"
            )


def _needs(layers: dict[str, Any]) -> dict[str, Any]:
    """The options of a group that serves these layers."""
    counts = sorted({len(experts.down_proj) for experts in layers.values()})
    if len(counts) > 1:
        raise ArgumentError(
            f"the layers have {' or '.join(map(str, counts))} experts, but a group has one "
            "number: shard each part of the model with a call of its own"
        )
    weight = next(iter(layers.values())).down_proj
    needs = {"num_experts": counts[0], "dtype": weight.dtype, "device": weight.device}
    needs["hidden"] = max(e.down_proj.size(2 if e.is_transposed else 1) for e in layers.values())
    top_ks: list[int] = []
    for experts in layers.values():
        for name in _TOP_K_NAMES:
            value = getattr(experts.config, name, None) or []
            top_ks += [value] if isinstance(value, int) else value  # some list one for each layer
    return needs | {"top_k": max(top_ks)} if top_ks else needs


def _check_fit(num_experts: int, top_k: int, needs: dict[str, Any]) -> None:
    if num_experts != needs["num_experts"]:
        raise ArgumentError(
            f"the group has {num_experts} experts, but the model has {needs['num_experts']}"
        )
    if top_k < needs.get("top_k", 0):
        raise ArgumentError(f"the group's top_k is {top_k}, but the model's is {needs['top_k']}")


def _replace(
    model: nn.Module, layers: dict[str, Any], group: Group, decode_capacity: Capacity
) -> None:
    """Each original parameter is cut down in place, so ties and frozen weights stay as they are."""
    done: dict[int, Placement | None] = {}
    for name, original in layers.items():
        tied = next((done[id(p)] for p in original.parameters() if id(p) in done), None)
        sharded = ShardedExperts(original, group, decode_capacity, tied)
        for key, parameter in original.named_parameters():
            if id(parameter) not in done:
                done[id(parameter)] = sharded.placement
                own, parameter.grad = sharded.own_slices(parameter), None
                # While an earlier output lives, autograd forgets the old shape only with its dtype.
                parameter.data = torch.empty(0, dtype=torch.float64)
                parameter.data = own
            sharded.register_parameter(key, parameter)
        model.set_submodule(name, sharded)
    # The originals live on for their activations, and must not pin weights that move elsewhere.
    for original in layers.values():
        original._parameters.clear()
