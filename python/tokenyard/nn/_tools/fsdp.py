"""What `fully_shard` does with experts depends on its mesh.

| The mesh holds                               | Experts                                          |
|----------------------------------------------|--------------------------------------------------|
| all ranks of the expert group, or of several | stay as they are; their hooks average gradients  |
| only ranks that hold the same experts        | are split among those, seat by seat              |
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _get_module_state
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._fully_shard import _fsdp_init, _fsdp_param, _fully_shard
from torch.distributed.tensor import DTensor, Shard

from tokenyard._errors import ArgumentError
from tokenyard._hooks import when_imported
from tokenyard.nn._shards.expert_map import Averaging, ExpertMap
from tokenyard.nn._shards.gradients import Peers, average_over, check_same_seats, install_hook
from tokenyard.nn._shards.shard import ExpertShard, relabel, shard, shards_of
from tokenyard.nn._tools import Function, wraps


@wraps(FullyShardedDataParallel, "__init__")
def _refuse_fsdp1(original: Function, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(module, nn.Module) and shards_of(module):
        raise ArgumentError(
            "FullyShardedDataParallel would flatten different ranks' experts into one parameter: "
            "use fully_shard"
        )
    original(self, module, *args, **kwargs)


def _move(original: Function, params: list[Tensor], buffers: Any, device: torch.device) -> None:
    """It expects a DTensor to be there already."""
    for parameter in params:
        if isinstance(parameter, ExpertShard) and not parameter.is_meta:
            parameter.data = parameter.data.to(device)
    original(params, buffers, device)


def _init_param_group(
    original: Function, state: Any, params: list[Tensor], modules: Any, *rest: Any, **options: Any
) -> None:
    original(state, _to_be_split(params, modules, rest[0], rest[3]), modules, *rest, **options)


def _new_param_group(original: Function, params: list[Tensor], modules: Any, *rest: Any) -> Any:
    params = _to_be_split(params, modules, rest[0], rest[3])
    return original(params, modules, *rest) if params else None


def _install(module: Any) -> None:
    if hasattr(module, "_init_param_group"):
        wraps(module, "_init_param_group")(_init_param_group)
    else:  # PyTorch 2.10
        wraps(module, "FSDPParamGroup")(_new_param_group)
        wraps(module, "_move_states_to_device")(_move)


wraps(_fsdp_init, "_move_states_to_device")(_move)
_install(_fully_shard)
when_imported("torch.distributed._composable.replicate_with_fsdp")(_install)


def _to_be_split(
    params: list[Tensor], modules: Any, mesh_info: Any, placement_of: Any
) -> list[Tensor]:
    """Collective: `params` without the experts that stay as they are."""
    named = {name: p for module in modules for name, p in shards_of(module).items()}
    # Ignored ones count too, but not those that an inner call has dealt with.
    managed = {p for p in params if isinstance(p, ExpertShard)}
    shards = {p: n for n, p in named.items() if p in managed or p.expert_map.averaging is None}
    whole, peers_in = [], functools.cache(lambda g, mesh: Peers.find(g, mesh.get_all_groups()))
    for parameter, name in shards.items():
        group = parameter.expert_map.connected()
        choice = placement_of(parameter) if placement_of and parameter in managed else None
        info = getattr(choice, "mesh_info", mesh_info)
        peers = peers_in(group, info.mesh)
        if len(peers.replicas) < peers.size or parameter not in managed:
            whole.append(parameter)
            continue
        if getattr(choice, "placement", choice) not in (None, Shard(0)):
            raise ArgumentError(
                f"{name} can be split only by expert, Shard(0), and not as {choice}"
            )
        if info is mesh_info and group.ranks > 1:
            _check_only_experts_train(name, params)
        _split_among_replicas(parameter, info)
    if whole:
        average_over(whole, mesh_info.mesh.get_all_groups())
    state: Any = _get_module_state(modules[0])
    state.expert_names = [  # FSDP replaces the parameters that it splits
        (module, name)
        for module in (module for root in modules for module in root.modules())
        for name, parameter in module.named_parameters(recurse=False)
        if parameter in shards
    ]
    left_out = set(whole)
    return [p for p in params if p not in left_out]


def _check_only_experts_train(name: str, params: list[Tensor]) -> None:
    if others := [p for p in params if p.requires_grad and not isinstance(p, ExpertShard)]:
        raise ArgumentError(
            f"the mesh holds only the replicas of {name}, but a parameter of shape "
            f"{list(others[0].shape)} beside it is on all ranks, which would drift apart: use this "
            "mesh for the experts alone, and one of all ranks for the rest"
        )


def _split_among_replicas(parameter: ExpertShard, mesh_info: Any) -> None:
    """FSDP divides by the replicas, which leaves the group's ranks to the hook."""
    replicas = tuple(mesh_info.mesh.get_all_groups())
    for process_group in replicas:
        check_same_seats([parameter], process_group)
    averaging = Averaging(len(parameter.expert_map.live_ranks), replicas, reduces=False)
    relabel(parameter, averaging=averaging)


@wraps(FSDPModule, "set_gradient_divide_factor")
def _set_divisor(original: Function, self: Any, factor: float) -> None:
    original(self, factor)
    for module, name in getattr(self._get_fsdp_state(), "expert_names", ()):
        parameter = getattr(module, name)
        if averaging := parameter.expert_map.averaging:
            divisor = factor if averaging.reduces else 1
            relabel(parameter, averaging=averaging._replace(divisor=divisor))


@wraps(_fsdp_param.FSDPParam, "_init_sharded_param")
def _init_sharded_param(
    original: Function, self: Any, param: Tensor, device: Any, placement_of: Any, *rest: Any
) -> None:
    """FSDP sees this rank's seats as a plain parameter."""
    if not isinstance(param, ExpertShard):
        return original(self, param, device, placement_of, *rest)  # type: ignore[no-any-return]
    self.__class__, self.first_map = _ExpertParam, param.expert_map
    seats = nn.Parameter(param._local_tensor, param.requires_grad)
    original(self, seats, device, placement_of and (lambda _: placement_of(param)), *rest)


class _ExpertParam(_fsdp_param.FSDPParam):
    """Labels both forms of the parameter: the part that a rank keeps, and all its seats."""

    first_map: ExpertMap

    def to_sharded_dtensor(self, tensor: Tensor) -> DTensor:
        if hasattr(self, "sharded_param"):
            return self.sharded_param.like(tensor)  # type: ignore[attr-defined, no-any-return]
        among = getattr(self.mesh_info, "shard_process_group", None)
        return shard(tensor, dataclasses.replace(self.first_map, fsdp=among))

    @torch.no_grad()
    def init_unsharded_param(self) -> None:
        super().init_unsharded_param()
        held = dataclasses.replace(self.sharded_param.expert_map, fsdp=None)  # type: ignore[attr-defined]
        seats: Any = self._unsharded_param
        if not isinstance(seats, ExpertShard):
            seats = self._unsharded_param = nn.Parameter(
                shard(seats.data, held), seats.requires_grad
            )
        seats.expert_map = held
        install_hook(seats)

    def _get_grad_inner_tensor(self, grad: Tensor) -> Tensor:
        return grad._local_tensor if isinstance(grad, DTensor) else grad
