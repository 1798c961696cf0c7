"""The layers: experts spread over a group, alone or behind a router."""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Iterator
from typing import Literal, overload

import torch
from torch import Tensor, nn

from tokenyard._calls.arguments import Capacity
from tokenyard._calls.routed import Routed
from tokenyard._errors import ArgumentError
from tokenyard._experts.grouped import grouped_linear
from tokenyard._experts.weights import ExpertWeights
from tokenyard._group import Group
from tokenyard.nn._activation import weighted_swiglu
from tokenyard.nn._forward import as_matrix, check_batches
from tokenyard.nn._module import ShardedModule


class Experts(ShardedModule):
    """SwiGLU experts spread over a group, for use with your own router.

    Args:
        group: sets the hidden size, the experts, their ranks and the device. Layers can share one.
        intermediate: the width inside an expert.
        dtype: of the weights; by default the group's.
        decode_capacity: the `capacity` of dispatches of at most `group.max_tokens` tokens. With
            "worst_case" the host never waits in them, but no other rank may then send more.
        most_tokens: no rank's batch is larger. The layer is then one call of `Group.layer`.
    """

    def __init__(
        self,
        group: Group,
        intermediate: int,
        *,
        dtype: torch.dtype | None = None,
        decode_capacity: Capacity = None,
        most_tokens: int | None = None,
    ) -> None:
        if intermediate < 1:
            raise ArgumentError(f"intermediate is {intermediate}, but must be at least 1")
        check_batches(decode_capacity, most_tokens)
        super().__init__()
        self.attach(group, decode_capacity, most_tokens)
        device = "meta" if torch.get_default_device().type == "meta" else group.device

        def matrices(*shape: int) -> nn.Parameter:
            size = (len(self.local_experts), *shape)
            return self.new_shard(torch.empty(size, dtype=dtype or group.dtype, device=device))

        self.gate_up_proj = matrices(2 * intermediate, group.hidden)
        self.down_proj = matrices(group.hidden, intermediate)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear` does, but an expert's values depend only on the seed and its global id.

        Ranks with one seed thus get different experts, and still agree on the layers built next.
        """
        if self.down_proj.is_meta:
            return
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator, shards = torch.Generator(self.down_proj.device), self.shards()
        for local, expert in enumerate(shards["down_proj"].expert_map.experts):
            generator.manual_seed(seed + expert)
            for name in ("gate_up_proj", "down_proj"):
                matrix = shards[name].to_local()[local]
                bound = matrix.size(1) ** -0.5
                matrix.uniform_(-bound, bound, generator=generator)

    def compute(self, routed: Routed) -> tuple[Tensor, bool]:
        gate_up = grouped_linear(routed.rows, routed, self.local("gate_up_proj"), None)
        inner = weighted_swiglu(gate_up, routed)
        return grouped_linear(inner, routed, self.local("down_proj"), None), True

    def expert_weights(self) -> ExpertWeights | None:
        if type(self).compute is not Experts.compute:
            return None
        return ExpertWeights(self.local("gate_up_proj"), self.local("down_proj"))


@contextlib.contextmanager
def _first_ranks_generators(group: Group) -> Iterator[None]:
    """Collective: all ranks draw what rank 0 does. One that was seeded otherwise stays so."""
    generators = [torch.default_generator]
    if group.device.type == "cuda":
        generators.append(torch.cuda.default_generators[group.device.index])
    own = pickle.dumps([generator.get_state().tolist() for generator in generators])

    def restore(states: bytes) -> None:
        for generator, state in zip(generators, pickle.loads(states), strict=True):
            generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))

    # A rank that has joined builds its layers alone, and then loads their weights.
    first, gather = own, functools.partial(group._bootstrap.all_gather, what="making a layer")
    if group._has_first_ranks and len(set(gather(hashlib.sha256(own).digest()))) > 1:
        first = gather(b"" if group.rank != group._bootstrap.members[0] else own)[0]
    restore(first)
    try:
        yield
    finally:
        if first != own:
            restore(own)


class MoE(nn.Module):
    """A replicated `router` and sharded `experts`, whose arguments these are.

    Each token takes the `group.top_k` experts with the highest logits, weighted by a softmax over
    those; with `normalize=False`, by a softmax over all experts. Making one is collective, so that
    the ranks' routers are equal whatever their seeds.
    """

    def __init__(
        self,
        group: Group,
        intermediate: int,
        *,
        normalize: bool = True,
        dtype: torch.dtype | None = None,
        decode_capacity: Capacity = None,
        most_tokens: int | None = None,
    ) -> None:
        super().__init__()
        self.top_k = group.top_k
        self.normalize = normalize
        meta, dtype = torch.get_default_device().type == "meta", dtype or group.dtype
        with contextlib.nullcontext() if meta else _first_ranks_generators(group):
            device = "meta" if meta else group.device
            self.router = nn.Linear(group.hidden, group.num_experts, False, device, dtype)
            self.experts = Experts(
                group,
                intermediate,
                dtype=dtype,
                decode_capacity=decode_capacity,
                most_tokens=most_tokens,
            )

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
            # A lone weight is always 1, so its gradient would be 0 and the router would not learn.
            total = weights.sum(dim=-1, keepdim=True)
            weights = weights / (total.detach() if self.top_k == 1 else total)
        y: Tensor = self.experts(x, ids, weights, lost=lost)
        return (y, _imbalance(as_matrix(shares), as_matrix(ids))) if balance_loss else y


def _imbalance(shares: Tensor, ids: Tensor) -> Tensor:
    tokens, experts = max(shares.size(0), 1), shares.size(1)
    load = torch.zeros_like(shares).scatter(1, ids, 1 / ids.size(1)).sum(dim=0) / tokens
    return experts * (load * shares.sum(dim=0) / tokens).sum()
