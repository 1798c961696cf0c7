"""Moving experts between ranks, by their loads."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from tokenyard._errors import ArgumentError
from tokenyard._runtime.placement import Balance, Placement, balance
from tokenyard.nn._module import ShardedModule
from tokenyard.nn._shards.expert_map import Table, carry, table_of
from tokenyard.nn._shards.optimizers import align
from tokenyard.nn._shards.shard import ExpertShard, relabel

_Arrivals = list[tuple[ExpertShard, list[tuple[int, torch.Tensor]]]]
"""Each tensor, with the seats that change and their new values."""


class _Unit(NamedTuple):
    """A layer, and any others whose weights are tied to its."""

    name: str
    placement: Placement
    layers: list[ShardedModule]

    def parameters(self) -> list[ExpertShard]:
        return list(dict.fromkeys(p for layer in self.layers for p in layer.shards().values()))

    def tensors(self, optimizers: Sequence[Optimizer]) -> Iterator[ExpertShard]:
        for parameter in self.parameters():
            states = [optimizer.state.get(parameter, {}) for optimizer in optimizers]
            kept = [state[key] for state in states for key in sorted(state)]
            yield from (t for t in (parameter, parameter.grad, *kept) if isinstance(t, ExpertShard))

    def loads(self, replicas: dist.ProcessGroup | None) -> torch.Tensor:
        """Collective: each expert's tokens, in all groups that are known to train it together."""
        group, held = self.layers[0].group, self.parameters()[0].expert_map
        loads, live = torch.zeros(group.num_experts + 1, dtype=torch.int64), held.live_ranks
        for layer in self.layers:
            loads.index_add_(0, layer.seat_experts.cpu() + 1, layer.seat_loads.cpu())
            loads += layer.choices.cpu()
        total = carry(group, loads[1:].expand(len(live), -1), live).sum(0).to(group.device)
        known = held.averaging.replicas if held.averaging else ()
        for process_group in known if replicas is None else [replicas]:
            dist.all_reduce(total, group=process_group)
        return total

    @torch.no_grad()
    def reseat(self, experts: Sequence[int], table: Table, arrivals: _Arrivals) -> None:
        """Local, so that it can follow a recovery."""
        self.placement.set(experts)
        for tensor, slices in arrivals:
            relabel(tensor, table=table)
            for seat, values in slices:
                tensor._local_tensor[seat] = values
        for layer in self.layers:
            layer.follow_placement()


def _units_of(model: nn.Module) -> list[_Unit]:
    units: dict[Placement, _Unit] = {}
    for name, module in model.named_modules():
        if isinstance(module, ShardedModule) and module.placement is not None:
            unit = _Unit(name, module.placement, [])
            units.setdefault(module.placement, unit).layers.append(module)
    return list(units.values())


@torch.no_grad()
def rebalance(
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer] = (),
    *,
    min_replicas: int = 1,
    max_moves: int | None = None,
    tolerance: float = 1.03,
    replicas: dist.ProcessGroup | None = None,
) -> dict[str, Balance]:
    """Collective: reseats each layer's experts by the tokens that they got since the last time.

    Call it between steps. Tensors stay where they are, so graphs and compiled code follow. Returns
    each layer's plan, by name. If a rank dies meanwhile, then after `recover` a layer has its old
    placement on every survivor, or its new one.

    Args:
        optimizer: one or several, whose state moves now. Any other's moves in its next step.
        min_replicas, max_moves, tolerance: for each layer, as in `tokenyard.balance`.
        replicas: as in `average_gradients`. All expert groups then come to the same placements.
    """
    optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)
    units = _units_of(model)
    if not units:
        raise ArgumentError(
            f"this {type(model).__name__} has no layer whose group has spare_experts"
        )
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    for each in optimizers:
        align(each)
    plans, steps = {}, []
    for unit in units:
        group, held = unit.layers[0].group, unit.parameters()[0].expert_map
        plan = plans[unit.name] = balance(
            unit.loads(replicas), group.ranks, spare_experts=group.spare_experts,
            current=held.all_seats, min_replicas=min_replicas, max_moves=max_moves,
            tolerance=tolerance, excluded=group.excluded,
        )  # fmt: skip
        table = table_of(group, plan.experts)
        steps.append((unit, group, table, held.moves_to(table)))
    # Nothing moves until every layer's plan has proved possible.
    for unit, group, table, moves in steps:
        tensors = unit.tensors(optimizers)
        arrivals = [(t, t.expert_map.fetch(t._local_tensor, moves)) for t in tensors]
        experts = plans[unit.name].experts
        group._steps.commit(functools.partial(unit.reseat, experts, table, arrivals))
    return plans
