"""What every layer of sharded experts does: run, and convert and load its shards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tokenyard._calls.arguments import OWN_TAG, Capacity, Cast
from tokenyard._calls.routed import Routed
from tokenyard._errors import ArgumentError
from tokenyard._experts.weights import FP8, ExpertWeights
from tokenyard._group import Group
from tokenyard._runtime.checks import positive, uncompiled
from tokenyard._runtime.placement import Placement
from tokenyard.nn._forward import (
    Compute,
    LayerTag,
    as_matrix,
    choose_arithmetic,
    dtype_for,
    has_kernels,
    is_inference,
    refuse_one_call,
    run_layer,
)
from tokenyard.nn._shards.expert_map import ExpertMap, table_of
from tokenyard.nn._shards.gradients import install_hook
from tokenyard.nn._shards.shard import ExpertShard, relabel, shard, slices_for, traced_to_local


class ShardedModule(nn.Module):
    """In a group with spare experts, the layer has a `placement`, and counts each seat's tokens."""

    def attach(
        self,
        group: Group,
        decode_capacity: Capacity,
        most_tokens: int | None,
        placement: Placement | None = None,
    ) -> None:
        self.group = group
        self._tag = LayerTag(next(group._layer_tags))
        self._has_kernels = has_kernels(group)
        self.decode_capacity, self.most_tokens = decode_capacity, most_tokens
        self.placement = (placement or group.placement()) if group.spare_experts else None
        # Not buffers, which wrappers would overwrite with rank 0's.
        self.seat_experts = torch.tensor(self.local_experts, dtype=torch.int64, device=group.device)
        self.seat_loads = torch.zeros_like(self.seat_experts)
        # `Group.layer` gives no counts, so its homes count their choices: of -1, then each expert.
        self.choices = self.seat_loads.new_zeros(group.num_experts + 1)

    @property
    def tag(self) -> int:
        """Of its dispatches. Set it unless all ranks made the same layers in the same order."""
        return len(self._tag.sized)

    @tag.setter
    def tag(self, tag: int) -> None:
        self._tag = LayerTag(positive("tag", tag, OWN_TAG))

    def follow_placement(self) -> None:
        """Its shards hold the placement's experts now, or are about to."""
        assert self.placement is not None
        self.seat_experts.copy_(torch.tensor(self.local_experts, device="cpu"))
        self.seat_loads.zero_()
        self.choices.zero_()
        for parameter in self.shards().values():
            relabel(parameter, table=table_of(self.group, self.placement.experts))

    @property
    def local_experts(self) -> tuple[int, ...]:
        """The expert in each of this rank's seats, or -1."""
        return (self.placement or self.group).local_experts

    def new_shard(self, local: Tensor, requires_grad: bool = True) -> nn.Parameter:
        return nn.Parameter(shard(local, ExpertMap.of(self.group, self.placement)), requires_grad)

    def shards(self) -> dict[str, ExpertShard]:
        named: dict[str, Any] = self._parameters
        return {name: p for name, p in named.items() if isinstance(p, ExpertShard)}

    def local(self, name: str) -> Tensor:
        """A parameter's slice for each seat. An adapter may have replaced it with a sum."""
        weight = getattr(self, name)
        if not isinstance(weight, ExpertShard):
            return slices_for(ExpertMap.of(self.group, self.placement), weight, name)
        if torch.compiler.is_compiling():
            return traced_to_local(weight)  # type: ignore[no-any-return]
        self._check_seats(name, weight.expert_map)
        return weight.to_local()

    def _check_seats(self, name: str, held: ExpertMap) -> None:
        if self.placement is not None and held.all_seats != self.placement.experts:
            raise ArgumentError(
                f"the layer's placement is {list(self.placement.experts)}, but {name} is laid out "
                f"for {list(held.all_seats)}: load a state_dict after placement.set, or rebalance"
            )

    def compute(self, routed: Routed) -> tuple[Tensor, bool]:
        raise NotImplementedError

    def expert_weights(self) -> ExpertWeights | None:
        """Its seats' weights, as `Group.layer` takes them, or None if that cannot compute them."""
        return None

    def forward(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, *, lost: Tensor | None = None
    ) -> Tensor:
        """Collective. `x` is [..., hidden], the others [..., top_k]. The result is like `x`.

        `lost` is as in `Group.combine`, with the leading dimensions of `x` flattened.
        """
        if self.most_tokens is not None:
            y: Tensor | None = self._in_one_call(x, topk_idx, topk_weights, lost)
            if y is not None:
                return y
        compute: Compute = self.compute
        cast: Cast = None
        if self._has_kernels:
            compute, cast = choose_arithmetic(self.group, self, x, self.expert_weights, compute)

        def count_and_compute(routed: Routed) -> tuple[Tensor, bool]:
            if self.placement is not None:
                self.seat_loads.add_(routed.counts)
            return compute(routed)

        inputs = x, topk_idx, topk_weights
        options = self.decode_capacity, self.placement, lost, cast
        return run_layer(self.group, count_and_compute, inputs, self._tag, *options)

    @uncompiled
    def _in_one_call(
        self, x: Tensor, ids: Tensor, weights: Tensor, lost: Tensor | None
    ) -> Tensor | None:
        """None for training through experts in FP8, which `Group.layer` cannot do."""
        experts, dtype = self.expert_weights(), dtype_for(x)
        if experts is None:
            refuse_one_call(self, self.most_tokens)
        if experts.up.dtype != FP8:
            experts = experts._replace(up=experts.up.to(dtype), down=experts.down.to(dtype))
        elif not is_inference(self):
            return None
        y = self.group.layer(
            as_matrix(x).to(dtype), as_matrix(ids), as_matrix(weights), experts,
            most_tokens=self.most_tokens, placement=self.placement, tag=self.tag, lost=lost,
        )  # fmt: skip
        if self.placement is not None:
            bins = (ids.flatten().long() + 1).clamp(0, self.group.num_experts)
            self.choices.index_add_(0, bins, torch.ones_like(bins))
        return y.to(x.dtype).view(x.shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ShardedModule":
        """`Module.to` would swap a shard with its copy, which drops its hooks, and fails while an
        earlier output lives. This converts it in place, as for a plain parameter."""
        shards = self.shards()
        self._parameters.update(dict.fromkeys(shards))
        try:
            super()._apply(fn, recurse)
            for name, parameter in shards.items():
                shards[name] = _converted(parameter, fn)
        finally:
            self._parameters.update(shards)  # type: ignore[arg-type]
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for parameter in self.shards().values():
            install_hook(parameter)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes whole weights, shards that have this rank's experts, and those of format 1."""
        shards = self.shards()
        given = {name: state[prefix + name] for name in shards if prefix + name in state}
        seats = self._saved_seats(state, prefix, list(given.values()))
        if self.placement is not None and len(given) == len(shards):
            if seats is not None and seats != self.placement.experts:
                self.placement.set(seats)
            self.follow_placement()
        for name, value in given.items():
            held = shards[name].expert_map
            # Format 1 has plain tensors of the rank's own seats, and with spares a `placement`.
            own = type(value) is not ExpertShard and value.shape[:1] == (len(held.experts),)
            own = own and (len(value) != held.num_experts or seats is not None)
            value = value if own else slices_for(held, value, prefix + name)
            relabel(shards[name], from_format_1=own)
            state[prefix + name] = shard(value, shards[name].expert_map)
        super()._load_from_state_dict(state, prefix, *rest)
        for parameter in self.shards().values():
            install_hook(parameter)

    def _saved_seats(
        self, state: dict[str, Any], prefix: str, values: list[Tensor]
    ) -> tuple[int, ...] | None:
        """The placement under which this rank saved `state`, if this group can have it."""
        if self.placement is None:
            return None
        if prefix + "placement" in state:
            return tuple(state.pop(prefix + "placement").tolist())
        if not values or not isinstance(values[0], ExpertShard):
            return None
        saved, now = values[0].expert_map, table_of(self.group, self.placement.experts)
        fits = saved.rank == self.group.rank and [*map(len, saved.table)] == [*map(len, now)]
        return saved.all_seats if fits else None

    def extra_repr(self) -> str:
        held = sum(expert >= 0 for expert in self.local_experts)
        return f"{held} of {self.group.num_experts} experts, on rank {self.group.rank}"


@torch.no_grad()
def _converted(parameter: ExpertShard, fn: Callable[[Tensor], Tensor]) -> Any:
    local, gradient = fn(parameter.to_local()), parameter.grad
    if local is parameter.to_local():
        return parameter
    if local.is_meta == parameter.is_meta:
        parameter.grad, parameter.data = None, parameter.like(local)
    else:
        parameter = nn.Parameter(parameter.like(local), parameter.requires_grad)  # type: ignore[assignment]
    if isinstance(gradient, ExpertShard):
        parameter.grad = parameter.like(fn(gradient.to_local()))
    install_hook(parameter)
    return parameter
