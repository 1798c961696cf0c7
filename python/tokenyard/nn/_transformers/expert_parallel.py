"""`DistributedConfig(ep_implementation="tokenyard")`.

`transformers` shards the weights itself, and calls this with a module's parameters made local.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from tokenyard._calls.routed import Routed
from tokenyard._errors import ArgumentError
from tokenyard._experts.weights import ExpertWeights
from tokenyard._group import Group
from tokenyard.nn._forward import Compute, LayerTag, choose_arithmetic, has_kernels, run_layer
from tokenyard.nn._transformers import experts as arithmetic

_groups: "weakref.WeakValueDictionary[Any, Group]" = weakref.WeakValueDictionary()
"""The layers of a model, known by their config, share a group."""


class ExpertParallel:
    needs_shared_batch = False

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        self.experts, self.own_forward, self.tp_mesh = experts, experts.forward, tp_mesh
        if not arithmetic.is_experts(experts) or not arithmetic.top_ks(experts):
            raise ArgumentError(
                f"{type(experts).__name__} does not use the experts interface of transformers, or "
                "its config does not say how many experts a token takes"
            )
        # A quantised module brings kernels of its own.
        self.is_plain = experts.down_proj.itemsize > 1 and not arithmetic.has_own_arithmetic(
            experts
        )
        shape: dict[str, Any] = {
            "hidden": arithmetic.width(experts),
            "num_experts": len(experts.down_proj),
            "top_k": max(arithmetic.top_ks(experts)),
            "dtype": experts.down_proj.dtype if experts.down_proj.itemsize > 1 else torch.bfloat16,
        }
        key = (id(experts.config), ep_mesh.get_group(), *shape.values())
        self.group = _groups.get(key) or Group(ep_mesh, device=ep_mesh.device_type, **shape)
        _groups[key] = self.group
        self.tag = LayerTag(next(self.group._layer_tags))
        self.has_kernels = self.is_plain and has_kernels(self.group)

    def __call__(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        mesh = self.tp_mesh
        compute: Compute = self.compute
        if self.has_kernels:
            compute, _ = choose_arithmetic(self.group, self.experts, x, self.describe, compute)
        if mesh.size() == 1:
            return run_layer(self.group, compute, (x, topk_idx, topk_weights), self.tag)

        # Tensor-parallel ranks have the same tokens, so each sends its share.
        def share(tensor: Tensor) -> Tensor:
            same = DTensor.from_local(tensor, mesh, [Replicate()])
            return same.redistribute(mesh, [Shard(0)]).to_local()

        inputs = share(x), share(topk_idx), share(topk_weights)
        y = run_layer(self.group, compute, inputs, self.tag)
        shares = DTensor.from_local(y, mesh, [Shard(0)], shape=x.shape, stride=(x.size(1), 1))
        return shares.full_tensor()

    def describe(self) -> ExpertWeights | None:
        return arithmetic.describe(self.experts, self.experts.__getattr__)

    def compute(self, routed: Routed) -> tuple[Tensor, bool]:
        def ids() -> Tensor:
            return routed.ids.clamp(min=0).long()

        if self.is_plain:
            return arithmetic.compute(self.experts, routed, self.experts.__getattr__, ids)
        weights = [p for p in self.experts.parameters(recurse=False) if p.requires_grad]
        return arithmetic.compute_with_own_forward(self.own_forward, routed, ids(), weights)
