"""Experts with several seats: moving them between ranks, and keeping their gradients equal.

Slices travel as the tokens of a dispatch, which reaches whichever ranks the layer itself does.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from tokenyard._errors import ArgumentError
from tokenyard._group import Group
from tokenyard._runtime.placement import Balance, Placement, balance
from tokenyard.nn._layers import ShardedModule


class Seat(NamedTuple):
    rank: int
    local: int


class Move(NamedTuple):
    source: Seat
    target: Seat


class Unit(NamedTuple):
    """A layer, and any others whose weights are tied to its."""

    name: str
    group: Group
    placement: Placement
    layers: list[ShardedModule]

    def parameters(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(p for layer in self.layers for p in layer.parameters(False)))

    def seats(self, experts: Sequence[int]) -> Iterator[tuple[Seat, int]]:
        """Those on live ranks, with their experts."""
        seating, excluded = self.group._placements.seating, self.group.excluded
        for rank in range(self.group.ranks):
            for local, expert in enumerate(() if rank in excluded else experts[seating.of(rank)]):
                yield Seat(rank, local), expert

    def holders(self) -> list[list[Seat]]:
        """Each expert's seats on live ranks."""
        holders: list[list[Seat]] = [[] for _ in range(self.group.num_experts)]
        for seat, expert in self.seats(self.placement.experts):
            if expert >= 0:
                holders[expert].append(seat)
        return holders


def units_of(model: nn.Module) -> list[Unit]:
    units: dict[Placement, Unit] = {}
    for name, module in model.named_modules():
        if isinstance(module, ShardedModule) and module.placement is not None:
            unit = Unit(name, module.group, module.placement, [])
            units.setdefault(module.placement, unit).layers.append(module)
    return list(units.values())


def _carry(group: Group, slices: Tensor, targets: list[int]) -> Tensor:
    """Collective: takes each slice to its rank. Returns arrivals, by source, then in order."""
    numbers = math.prod(slices.shape[1:])
    size = numbers * slices.itemsize
    width = min(size, group.hidden * group.dtype.itemsize)
    rows = -(-size // width)
    flat = slices.to(group.device).contiguous().view(len(slices) * numbers).view(torch.uint8)
    padded = functional.pad(flat.view(len(slices), size), (0, rows * width - size))
    ranks = torch.arange(group.ranks, device=group.device)
    mask = ranks.new_tensor(targets).repeat_interleave(rows)[:, None] == ranks
    arrived = group.dispatch(padded.view(len(mask), width), mask=mask, layout="rank").rows
    count = len(arrived) // rows
    result = slices.new_empty(count * numbers)
    result.view(torch.uint8).view(count, size).copy_(arrived.view(count, rows * width)[:, :size])
    return result.view(count, *slices.shape[1:])


def _fetch(group: Group, tensor: Tensor, moves: list[Move]) -> list[tuple[int, Tensor]]:
    """Collective: the slices that `moves` bring to this rank's seats, in their sources' order."""
    moves = sorted(moves)
    outgoing = [move for move in moves if move.source.rank == group.rank]
    slices = tensor[[move.source.local for move in outgoing]]
    arrived = _carry(group, slices, [move.target.rank for move in outgoing])
    seats = [move.target.local for move in moves if move.target.rank == group.rank]
    return list(zip(seats, arrived, strict=True))


def sum_replicas(unit: Unit) -> None:
    """Collective: gives all seats of an expert the sum of their gradients, to the same bits."""
    shared = [seats for seats in unit.holders() if len(seats) > 1]
    moves = [Move(source, target) for seats in shared for source in seats for target in seats]
    for parameter in unit.parameters() if moves else ():
        if parameter.grad is None:
            continue
        sums: dict[int, Tensor] = {}
        for seat, term in _fetch(unit.group, parameter.grad, moves):
            sums[seat] = sums[seat] + term if seat in sums else term.float()
        for seat, total in sums.items():
            parameter.grad[seat] = total


def _take_loads(unit: Unit, replicas: dist.ProcessGroup | None) -> Tensor:
    group, loads = unit.group, torch.zeros(unit.group.num_experts + 1, dtype=torch.int64)
    for layer in unit.layers:
        loads.index_add_(0, loads.new_tensor(layer.local_experts) + 1, layer.seat_loads.cpu())
    live = [rank for rank in range(group.ranks) if rank not in group.excluded]
    total = _carry(group, loads[1:].expand(len(live), -1), live).sum(0).to(group.device)
    if replicas is not None:
        dist.all_reduce(total, group=replicas)
    return total


def _moves_to(unit: Unit, experts: Sequence[int]) -> list[Move]:
    """An expert with several holders sends from each in turn."""
    holders, moves = unit.holders(), []
    for turn, (seat, expert) in enumerate(unit.seats(experts)):
        if expert >= 0 and not holders[expert]:
            raise ArgumentError(
                f"expert {expert} of {unit.name or 'the layer'} has no copy on a live rank: set a "
                "placement that avoids the excluded ranks, and load a checkpoint"
            )
        if expert >= 0 and seat not in holders[expert]:
            moves.append(Move(holders[expert][turn % len(holders[expert])], seat))
    return moves


def _seat_tensors(unit: Unit, optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[Tensor]:
    for parameter in unit.parameters():
        states = [optimizer.state.get(parameter, {}) for optimizer in optimizers]
        kept = [state[key] for state in states for key in sorted(state)]
        for tensor in (parameter, parameter.grad, *kept):
            if isinstance(tensor, Tensor) and tensor.shape[:1] == parameter.shape[:1]:
                yield tensor


@torch.no_grad()
def rebalance(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Iterable[torch.optim.Optimizer] = (),
    *,
    min_replicas: int = 1,
    max_moves: int | None = None,
    tolerance: float = 1.03,
    replicas: dist.ProcessGroup | None = None,
) -> dict[str, Balance]:
    """Collective: reseats each layer's experts by the tokens that they got since the last time.

    Call it between steps. Tensors stay where they are, so graphs and compiled code follow. Returns
    each layer's plan, by name.

    Args:
        optimizer: one or several, whose state is to move with the weights.
        min_replicas, max_moves, tolerance: for each layer, as in `tokenyard.balance`.
        replicas: as in `average_gradients`. All expert groups then come to the same placements.
    """
    optimizers = [optimizer] if isinstance(optimizer, torch.optim.Optimizer) else list(optimizer)
    units = units_of(model)
    if not units:
        raise ArgumentError(
            f"this {type(model).__name__} has no layer whose group has spare_experts"
        )
    plans = {
        unit.name: balance(
            _take_loads(unit, replicas), unit.group.ranks, spare_experts=unit.group.spare_experts,
            current=unit.placement, min_replicas=min_replicas, max_moves=max_moves,
            tolerance=tolerance, excluded=unit.group.excluded,
        )
        for unit in units
    }  # fmt: skip
    # Nothing moves until every layer's plan has proved possible.
    for unit, moves in [(unit, _moves_to(unit, plans[unit.name].experts)) for unit in units]:
        tensors = _seat_tensors(unit, optimizers) if moves else ()
        arrivals = [(tensor, _fetch(unit.group, tensor, moves)) for tensor in tensors]
        unit.group.synchronize()
        unit.placement.set(plans[unit.name].experts)
        for tensor, slices in arrivals:
            for seat, values in slices:
                tensor[seat] = values
        for layer in unit.layers:
            layer.seat_loads.zero_()
    return plans
