"""What training needs once some parameters differ between ranks and the rest must not."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tokenyard._errors import ArgumentError
from tokenyard.nn._layers import PLACEMENT_KEY, ShardedModule
from tokenyard.nn._replicas import Unit, sum_replicas, units_of

_BUCKET_BYTES = 32 << 20


def _shards(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, ShardedModule]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ShardedModule):
            for name, parameter in module.named_parameters(prefix, recurse=False):
                yield name, parameter, module


def sharded_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By name, the parameters that hold only this rank's experts. All others are replicated."""
    return {name: parameter for name, parameter, _ in _shards(model)}


@torch.no_grad()
def average_gradients(
    model: nn.Module,
    process_group: dist.ProcessGroup | None = None,
    *,
    replicas: dist.ProcessGroup | None = None,
) -> Tensor:
    """Collective: makes every gradient that of the mean of the ranks' losses.

    Call it once before each optimiser step. It returns the norm of the whole model's gradient,
    the same on every rank, for `torch.nn.utils.clip_grads_with_norm_`.

    Args:
        process_group: all ranks that train the model; by default the world. After
            `Group.recover`, it must hold just the survivors.
        replicas: if those form several expert groups, the ranks that hold this rank's experts.
    """
    ranks = dist.get_world_size(process_group)
    copies = 1 if replicas is None else dist.get_world_size(replicas)
    sharded, device = {}, next(model.parameters()).device
    shares = ranks if replicas is None else _count_shares(copies, process_group, device)
    for name, parameter, layer in _shards(model):
        group = layer.group
        survivors = group.ranks - len(group.excluded)
        most = survivors if replicas is None else group.ranks  # another group may have lost none
        if not survivors <= shares <= most:
            advice = (
                f"ranks {list(group.excluded)} are excluded, so pass a process group without them"
                if group.excluded
                else "pass as replicas the ranks that hold this rank's experts"
            )
            raise ArgumentError(
                f"{name} is sharded over {survivors} ranks, but process_group has {ranks} and "
                f"replicas {copies}: {advice}"
            )
        sharded[id(parameter)] = parameter
    replicated = [parameter for parameter in model.parameters() if id(parameter) not in sharded]

    # Backward has already summed a seat's gradient over the tokens of its whole group.
    units = units_of(model)
    if replicas is not None and units:
        _check_same_seats(units, replicas, device)
    for unit in units:
        sum_replicas(unit)
    common = _sum_gradients(replicated, process_group, device)
    if replicas is None:
        own = [parameter.grad for parameter in sharded.values() if parameter.grad is not None]
    else:
        own = _sum_gradients(list(sharded.values()), replicas, device)
    for gradient in common + own:
        gradient /= ranks

    own = _without_repeats(own, units)
    squares = _sum_of_squares(own, device) / copies + _sum_of_squares(common, device) / ranks
    dist.all_reduce(squares, group=process_group)
    return squares.sqrt()


def _check_same_seats(units: list[Unit], replicas: dist.ProcessGroup, device: torch.device) -> None:
    seats = torch.tensor([e for unit in units for e in unit.placement.local_experts], device=device)
    extremes = torch.stack([seats, -seats])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, replicas)
    if not torch.equal(extremes[0], -extremes[1]):
        raise ArgumentError(
            "the ranks of replicas have different experts in their seats: pass replicas to "
            "rebalance too"
        )


def _without_repeats(gradients: list[Tensor], units: list[Unit]) -> list[Tensor]:
    """An expert counts in the norm only at its first seat."""
    pieces = {id(gradient): [gradient] for gradient in gradients}
    for unit in units:
        firsts = [seats[0] for seats in unit.holders() if seats]
        for gradient in (p.grad for p in unit.parameters() if p.grad is not None):
            pieces[id(gradient)] = [gradient[s.local] for s in firsts if s.rank == unit.group.rank]
    return [piece for its in pieces.values() for piece in its]


def _count_shares(
    copies: int, process_group: dist.ProcessGroup | None, device: torch.device
) -> int:
    """The different sets of experts. After an exclusion, some have fewer copies than others."""
    share = torch.tensor(1 / copies, dtype=torch.float32, device=device)
    dist.all_reduce(share, group=process_group)
    return round(share.item())


def _sum_gradients(
    parameters: list[nn.Parameter], process_group: dist.ProcessGroup | None, device: torch.device
) -> list[Tensor]:
    """A parameter that only some ranks used counts as zero on the others."""
    users = torch.tensor([float(p.grad is not None) for p in parameters], device=device)
    dist.all_reduce(users, group=process_group)
    gradients = []
    for parameter, used in zip(parameters, users.tolist(), strict=True):
        if used:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
    for bucket in _buckets(gradients):
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat, group=process_group)
        for gradient, total in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(total.view(gradient.shape))
    return gradients


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    """Most parameters are so small that a collective for each would be all latency."""
    for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):
        bucket, size = [], 0
        for gradient in (gradient for gradient in gradients if gradient.dtype == dtype):
            bucket.append(gradient)
            size += gradient.nbytes
            if size >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket


def _sum_of_squares(tensors: list[Tensor], device: torch.device) -> Tensor:
    norms = [torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in tensors]
    return torch.stack([torch.zeros((), device=device), *norms]).square().sum()


def full_state_dict(
    model: nn.Module, process_group: dist.ProcessGroup | None = None
) -> dict[str, Any]:
    """Collective: on the first rank, the unsharded model's state on the CPU; elsewhere, nothing."""
    first = dist.get_rank(process_group) == 0
    state = model.state_dict()
    for name, parameter, layer in _shards(model):
        state.pop(name[: name.rfind(".") + 1] + PLACEMENT_KEY, None)
        pieces: list[Any] | None = [None] * dist.get_world_size(process_group) if first else None
        piece = (list(layer.local_experts), parameter.detach().cpu())
        dist.gather_object(piece, pieces, group=process_group, group_dst=0)
        if pieces is not None:
            state[name] = _assemble(name, pieces, layer.group.num_experts)
    return _on_cpu(state) if first else {}


def _assemble(name: str, pieces: list[tuple[list[int], Tensor]], experts: int) -> Tensor:
    missing = set(range(experts)).difference(*(ids for ids, _ in pieces))
    if missing:
        raise ArgumentError(f"no rank of process_group holds expert {min(missing)} of {name}")
    whole = pieces[0][1].new_empty(experts, *pieces[0][1].shape[1:])
    for ids, slices in pieces:
        for expert, values in zip(ids, slices, strict=True):
            if expert >= 0:
                whole[expert] = values
    return whole


def _on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """Tied weights stay tied, which is how `save_pretrained` knows to write them once."""
    copies: dict[object, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Tensor):
            key = (value.data_ptr(), value.shape, value.stride(), value.dtype)
            if key not in copies:
                copies[key] = value.cpu()
            state[name] = copies[key]
    return state
