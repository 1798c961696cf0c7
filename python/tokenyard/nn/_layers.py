"""The layers: experts spread over a group, alone or behind a router."""

from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenyard._calls.arguments import Capacity, Tokens
from tokenyard._calls.routed import Routed
from tokenyard._errors import ArgumentError
from tokenyard._group import Group
from tokenyard._runtime.placement import Placement
from tokenyard.nn._grouped import grouped_linear

PLACEMENT_KEY = "placement"


class ShardedModule(nn.Module):
    """Dispatch, `compute`, combine. Each parameter has a slice for each of `local_experts`.

    In a group with spare experts, the layer has a `placement`, and counts each seat's tokens.
    """

    seat_loads: Tensor

    def __init__(
        self, group: Group, decode_capacity: Capacity, placement: Placement | None = None
    ) -> None:
        super().__init__()
        self.group = group
        self.decode_capacity = decode_capacity
        self.placement = (placement or group.placement()) if group.spare_experts else None
        if self.placement is not None:
            loads = torch.zeros(len(self.local_experts), dtype=torch.int64, device=group.device)
            self.register_buffer("seat_loads", loads, persistent=False)

    @property
    def local_experts(self) -> tuple[int, ...]:
        """The expert in each slice, or -1."""
        return (self.placement or self.group).local_experts

    def compute(self, routed: Routed) -> Tensor:
        raise NotImplementedError

    def forward(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, *, lost: Tensor | None = None
    ) -> Tensor:
        """Collective. `x` is [..., hidden], the others [..., top_k]. The result is like `x`.

        `lost` is as in `Group.combine`, with the leading dimensions of `x` flattened.
        """
        group, tokens = self.group, _as_matrix(x)
        if torch.is_autocast_enabled(x.device.type):
            tokens = tokens.to(torch.get_autocast_dtype(x.device.type))
        capacity = self.decode_capacity
        if capacity is not None and tokens.size(0) > group.max_tokens:
            capacity = None
        choices = _as_matrix(topk_idx), _as_matrix(topk_weights)
        source = Tokens(tokens, *choices, placement=self.placement)
        routed = group._dispatch_in_layer(source, capacity)
        if self.placement is not None:
            self.seat_loads.add_(routed.counts)
        # Autocast would take an activation such as `pow` back to float32.
        with torch.autocast(x.device.type, enabled=False):
            outputs = self.compute(routed)
        return group.combine(outputs, routed, lost=lost).to(x.dtype).view(x.shape)

    def own_slices(self, whole: Tensor) -> Tensor:
        """A copy, so that the whole can be freed."""
        own = torch.tensor(self.local_experts, dtype=torch.int64, device=whole.device)
        return whole.detach().index_select(0, own.clamp(min=0))

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self.placement is not None:
            state[prefix + PLACEMENT_KEY] = torch.tensor(self.placement.experts, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes the weights of all experts as readily as this rank's own."""
        seated = self.placement is not None and prefix + PLACEMENT_KEY in state
        if self.placement is not None and seated:
            self.placement.set(state.pop(prefix + PLACEMENT_KEY))
            self.seat_loads.zero_()
        for name, _ in self.named_parameters(prefix[:-1], recurse=False):
            if not seated and name in state and state[name].shape[:1] == (self.group.num_experts,):
                state[name] = self.own_slices(state[name])
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        held = sum(expert >= 0 for expert in self.local_experts)
        return f"{held} of {self.group.num_experts} experts, on rank {self.group.rank}"


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.size(-1))


class Experts(ShardedModule):
    """SwiGLU experts spread over a group, for use with your own router.

    Args:
        group: sets the hidden size, the experts, their ranks and the device. Layers can share one.
        intermediate: the width inside an expert.
        dtype: of the weights; by default the group's.
        decode_capacity: the `capacity` of dispatches of at most `group.max_tokens` tokens. With
            "worst_case" the host never waits in them, but no other rank may then send more.
    """

    def __init__(
        self,
        group: Group,
        intermediate: int,
        *,
        dtype: torch.dtype | None = None,
        decode_capacity: Capacity = None,
    ) -> None:
        if intermediate < 1:
            raise ArgumentError(f"intermediate is {intermediate}, but must be at least 1")
        super().__init__(group, decode_capacity)

        def matrices(*shape: int) -> nn.Parameter:
            size = (len(self.local_experts), *shape)
            return nn.Parameter(torch.empty(size, dtype=dtype or group.dtype, device=group.device))

        self.gate_up_proj = matrices(2 * intermediate, group.hidden)
        self.down_proj = matrices(group.hidden, intermediate)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear` does, but an expert's values depend only on the seed and its global id.

        Ranks with one seed thus get different experts, and still agree on the layers built next.
        """
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator(self.down_proj.device)
        for local, expert in enumerate(self.local_experts):
            generator.manual_seed(seed + expert)
            for matrix in (self.gate_up_proj[local], self.down_proj[local]):
                bound = matrix.size(1) ** -0.5
                matrix.uniform_(-bound, bound, generator=generator)

    def compute(self, routed: Routed) -> Tensor:
        gate, up = grouped_linear(routed.rows, routed, self.gate_up_proj, None).chunk(2, dim=-1)
        return grouped_linear(functional.silu(gate) * up, routed, self.down_proj, None)


class MoE(nn.Module):
    """A replicated `router` and sharded `experts`, whose arguments these are.

    Each token takes the `group.top_k` experts with the highest logits, weighted by a softmax over
    those; with `normalize=False`, by a softmax over all experts, which top-1 needs to learn.
    """

    def __init__(
        self,
        group: Group,
        intermediate: int,
        *,
        normalize: bool = True,
        dtype: torch.dtype | None = None,
        decode_capacity: Capacity = None,
    ) -> None:
        super().__init__()
        self.top_k = group.top_k
        self.normalize = normalize
        self.router = nn.Linear(
            group.hidden, group.num_experts, False, group.device, dtype or group.dtype
        )
        self.experts = Experts(group, intermediate, dtype=dtype, decode_capacity=decode_capacity)

    @overload
    def forward(
        self, x: Tensor, *, balance_loss: Literal[False] = ..., lost: Tensor | None = ...
    ) -> Tensor: ...

    @overload
    def forward(
        self, x: Tensor, *, balance_loss: Literal[True], lost: Tensor | None = ...
    ) -> tuple[Tensor, Tensor]: ...

    def forward(
        self, x: Tensor, *, balance_loss: bool = False, lost: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Collective. `x` and the result are [..., hidden].

        With `balance_loss`, also returns the Switch Transformer's auxiliary loss over this rank's
        tokens, which is 1 when they use all experts evenly. `lost` is as for `Experts`.
        """
        shares = self.router(x).softmax(dim=-1, dtype=torch.float32)
        weights, ids = shares.topk(self.top_k, dim=-1)
        if self.normalize:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        y: Tensor = self.experts(x, ids, weights, lost=lost)
        return (y, _imbalance(_as_matrix(shares), _as_matrix(ids))) if balance_loss else y


def _imbalance(shares: Tensor, ids: Tensor) -> Tensor:
    tokens, experts = max(shares.size(0), 1), shares.size(1)
    load = torch.zeros_like(shares).scatter(1, ids, 1 / ids.size(1)).sum(dim=0) / tokens
    return experts * (load * shares.sum(dim=0) / tokens).sum()
