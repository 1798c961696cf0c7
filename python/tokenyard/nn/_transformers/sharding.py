"""Sharding a Hugging Face model in place."""

import copy
import functools
import gc
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tokenyard._calls.arguments import Capacity
from tokenyard._calls.routed import Routed
from tokenyard._errors import ArgumentError, ArgumentTypeError
from tokenyard._experts.weights import ExpertWeights
from tokenyard._group import Group
from tokenyard._runtime.placement import Placement
from tokenyard.nn._forward import check_batches, refuse_one_call
from tokenyard.nn._module import ShardedModule
from tokenyard.nn._shards.expert_map import ExpertMap
from tokenyard.nn._shards.optimizers import replace_parameters
from tokenyard.nn._transformers import experts as arithmetic

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class ShardedExperts(ShardedModule):
    """Goes before an experts module's own class, so the module keeps its names and its extras."""

    uses_own_forward: bool

    def compute(self, routed: Routed) -> tuple[Tensor, bool]:
        def ids() -> Tensor:
            return functional.pad(self.seat_experts, (0, 1))[routed.ids]  # spare rows get expert 0

        if not self.uses_own_forward:
            return arithmetic.compute(self, routed, self.local, ids)
        weights = [self.local(name) for name in self.shards()]
        weights += [p for p in self.parameters() if not isinstance(p, DTensor)]
        forward = super(ShardedModule, self).forward
        return arithmetic.compute_with_own_forward(forward, routed, ids(), weights)

    def expert_weights(self) -> ExpertWeights | None:
        return None if self.uses_own_forward else arithmetic.describe(self, self.local)

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return _new_experts, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _sharded_class(original: type) -> type:
    return type(f"Sharded{original.__name__}", (ShardedExperts, original), {})


def _new_experts(original: type) -> object:
    return object.__new__(_sharded_class(original))


def shard_experts(
    model: nn.Module,
    group: Any = None,
    *,
    decode_capacity: Capacity = None,
    most_tokens: int | None = None,
    **options: Any,
) -> Group:
    """Collective: leaves each rank only its own experts of a `transformers` model, in place.

    Every forward and backward pass of the model is collective from then on. Returns the group,
    for you to close. A model that is refused is left as it was.

    Args:
        model: the same on every rank. It stays on its device, which may be "meta"; see
            `load_checkpoint`.
        group: a `tokenyard.Group`, or the process group or `DeviceMesh` from which to make one.
        decode_capacity, most_tokens: as for `Experts`. The second is also the new group's
            `max_tokens`, unless you give that.
        options: for the new `Group`. Its shape, dtype and device default to the model's.
    """
    check_batches(decode_capacity, most_tokens)
    layers = _find_experts(model)
    for experts, own_forward in layers.items() if most_tokens else ():
        if own_forward or arithmetic.describe(experts, experts.__getattr__) is None:
            refuse_one_call(experts, most_tokens)
    # Whatever already refers to the parameters would go on with the old ones.
    users = [
        o for o in gc.get_objects() if issubclass(type(o), Optimizer | DistributedDataParallel)
    ]
    for user in users:
        if isinstance(user, nn.Module) and not layers.keys().isdisjoint(user.modules()):
            raise ArgumentError("the model is in DistributedDataParallel: shard it, then wrap it")
    needs = _needs(model, list(layers))
    if not isinstance(group, Group):
        options = needs | ({"max_tokens": most_tokens} if most_tokens else {}) | options
        if "top_k" not in options:
            raise ArgumentError(
                "the config does not say how many experts a token takes: pass top_k"
            )
        _check_fit(options["num_experts"], options["top_k"], needs)
        group = Group(group, **options)
    elif options:
        raise ArgumentError(f"{', '.join(options)} cannot be set for a Group that already exists")
    else:
        _check_fit(group.num_experts, group.top_k, needs)

    shards = _shard(layers, group, decode_capacity, most_tokens)
    for user in users:
        if isinstance(user, Optimizer):
            replace_parameters(user, shards)
    # A rank whose text has ended must go on serving its experts. `synced_gpus` sees to that, but
    # only over the default process group.
    if dist.is_initialized() and 1 < group.ranks == dist.get_world_size():
        inner = getattr(model, "get_base_model", lambda: model)()  # PEFT passes the call on
        if generate := getattr(inner, "generate", None):
            vars(inner)["generate"] = functools.partial(generate, synced_gpus=True)
    return group  # type: ignore[no-any-return]


def _find_experts(model: nn.Module) -> dict[Any, bool]:
    """Each experts module, and whether it needs its own `forward`."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model is a {type(model).__name__}, not a torch.nn.Module")
    modules = dict(model.named_modules())
    if any(isinstance(module, ShardedModule) for module in modules.values()):
        raise ArgumentError(f"the experts of this {type(model).__name__} are already sharded")
    layers = {name: module for name, module in modules.items() if arithmetic.is_experts(module)}
    if not layers:
        others = [type(module).__name__ for name, module in modules.items() if "expert" in name]
        raise ArgumentError(
            f"{type(model).__name__} has no experts that can be sharded"
            + (f" (it keeps them in a {others[0]})" if others else "")
            + ": they must use the experts interface of transformers 5, as those of Qwen3-MoE, "
            "Mixtral and DeepSeek-V3 do. For quantised ones, see load_checkpoint"
        )
    return {experts: _check(name, experts) for name, experts in layers.items()}


def _check(name: str, experts: Any) -> bool:
    stacked = arithmetic.stacked_names(experts)
    if missing := [key for key in arithmetic.projections(experts) if key not in stacked]:
        raise ArgumentError(f"{name} has no parameter {missing[0]}, only {', '.join(stacked)}")
    for key in stacked:
        weight = getattr(experts, key)
        fp8 = f"{key}_scale_inv" in stacked and getattr(experts, "block_size", None)
        dtypes = (torch.float8_e4m3fn,) if fp8 else _DTYPES
        if type(weight) is not nn.Parameter or not (weight.dtype in dtypes or "_scale" in key):
            raise ArgumentTypeError(
                f"{name}.{key} is a {type(weight).__name__} of {weight.dtype}, but must be a plain "
                "Parameter of bfloat16, float16, float32 or block-scaled FP8. Shard the experts "
                "before any other wrapper"
            )
        if fp8 and key == "gate_up_proj":
            arithmetic.check_joined_gates(f"{name}.{key}", experts, fp8)
    if "forward" in vars(experts):
        raise ArgumentError(f"{name}.forward has been replaced, as device_map does to offload it")
    own = arithmetic.has_own_arithmetic(experts)
    if own:
        _check_weighted_sum(name, experts)
    return own


def _with_plain_loop(experts: Any) -> Any:
    """Of the interface's implementations, only the module's own takes one expert at a time."""
    config = copy.copy(experts.config)
    config._experts_implementation_internal = "eager"
    return config


@torch.no_grad()
def _check_weighted_sum(name: str, experts: Any) -> None:
    """A `forward` of its own will run once for each of a token's experts, on that expert's rank."""
    weight = experts.down_proj
    if weight.is_meta or weight.itemsize == 1:
        raise ArgumentError(
            f"{name} has arithmetic of its own, which can be checked only with plain weights, but "
            f"its are {weight.dtype} on {weight.device}"
        )
    probe = copy.copy(experts)
    probe.config, probe.training = _with_plain_loop(experts), False
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, arithmetic.width(experts), generator=generator, device="cpu").to(weight)
    ids = torch.tensor([[0, len(weight) - 1]] * 4, device=x.device)
    shares = x.new_tensor([[0.5, 0.25]] * 4)
    parts = [probe(x, ids[:, [k]], x.new_ones(4, 1)) * shares[:, [k]] for k in (0, 1)]
    whole = probe(x, ids, shares)
    if (whole - sum(parts)).norm() > 8 * torch.finfo(weight.dtype).eps * whole.norm():
        raise ArgumentError(
            f"the output of {name}, a {type(experts).__name__}, is not a weighted sum over each "
            "token's experts, so it cannot be computed on their ranks"
        )


def _needs(model: nn.Module, layers: list[Any]) -> dict[str, Any]:
    """The options of a group that serves these layers."""
    counts = sorted({len(experts.down_proj) for experts in layers})
    if len(counts) > 1:
        raise ArgumentError(
            f"the layers have {' or '.join(map(str, counts))} experts, but a group has one "
            "number: shard each part of the model with a call of its own"
        )
    weight = layers[0].down_proj
    device = weight.device
    if weight.is_meta:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = weight.dtype if weight.dtype in _DTYPES else getattr(model, "dtype", torch.bfloat16)
    hidden = max(map(arithmetic.width, layers))
    needs = {"num_experts": counts[0], "dtype": dtype, "device": device, "hidden": hidden}
    top_ks = [k for experts in layers for k in arithmetic.top_ks(experts)]
    return needs | {"top_k": max(top_ks)} if top_ks else needs


def _check_fit(num_experts: int, top_k: int, needs: dict[str, Any]) -> None:
    if num_experts != needs["num_experts"]:
        raise ArgumentError(
            f"the group has {num_experts} experts, but the model has {needs['num_experts']}"
        )
    if top_k < needs.get("top_k", 0):
        raise ArgumentError(f"the group's top_k is {top_k}, but the model's is {needs['top_k']}")


@torch.no_grad()
def _shard(
    layers: dict[Any, bool], group: Group, decode_capacity: Capacity, most_tokens: int | None
) -> dict[Tensor, Any]:
    """Returns each whole parameter's shard. Ties and frozen weights stay as they are."""
    shards: dict[Tensor, Any] = {}
    placements: dict[Tensor, Placement | None] = {}
    for experts, own_forward in layers.items():
        wholes = {name: getattr(experts, name) for name in arithmetic.stacked_names(experts)}
        tied = next((placements[whole] for whole in wholes.values() if whole in shards), None)
        experts.__class__ = _sharded_class(experts.__class__)
        experts.attach(group, decode_capacity, most_tokens, tied)
        experts.uses_own_forward = own_forward
        if own_forward:
            experts.config = _with_plain_loop(experts)
        for name, whole in wholes.items():
            if whole not in shards:
                local = ExpertMap.of(group, experts.placement).select(whole)
                trains = whole.requires_grad and whole.dtype in _DTYPES and "_scale" not in name
                shards[whole], placements[whole] = (
                    experts.new_shard(local, trains),
                    experts.placement,
                )
                whole.grad, whole.data = None, whole.new_empty(0)  # frees it at once
            setattr(experts, name, shards[whole])
    return shards
