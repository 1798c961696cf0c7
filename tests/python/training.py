"""A sharded model beside the same model whole, which one process trains on all ranks' batches."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from test_nn import difference
from test_nn_transformers import VOCABULARY, build
from tokenyard import nn

GPU_BACKEND = "cpu:gloo,cuda:nccl"

# Group options, for 3 ranks and 8 experts.
SEATINGS = {
    "uneven": {},
    "placed": {"placement": [2, 0, 0, 2, 2, 0, 2, 2]},
    "replicas": {"spare_experts": 3},
}


def shard(world, model, group=None, **options):
    """Groups close when their job ends. With enough spare seats, every expert gets a replica."""
    options = {"max_tokens": 16, "device": world.device, "timeout": 60} | options
    group = nn.shard_experts(model, group, **options)
    world.closing.enter_context(group)
    if (
        group.spare_experts * group.ranks >= group.num_experts
        and not next(model.parameters()).is_meta
    ):
        nn.rebalance(model, min_replicas=2)
    return model


def models(world, family="olmoe", group=None, **options):
    whole = build(family, num_hidden_layers=1).to(world.device).train()
    return whole, shard(world, copy.deepcopy(whole), group, **options)


def batch(world, step):
    """Twelve texts, which any number of ranks here divides."""
    generator = torch.Generator().manual_seed(step)
    return torch.randint(1, VOCABULARY, (12, 6), generator=generator).to(world.device)


def own_batch(world, step):
    return batch(world, step).chunk(world.size)[world.rank]


def adam(model, **options):
    """See `test_nn_transformers.adam` for the epsilon."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, **options)


def train(model, optimizer, batches, before_clipping=lambda: None, foreach=None):
    """The ordinary loop. Returns the norms of the gradients, all of which get clipped."""
    norms = []
    for ids in batches:
        optimizer.zero_grad()
        for half in ids.chunk(2):
            (model(input_ids=half, labels=half).loss * len(half) / len(ids)).backward()
        before_clipping()
        norms.append(
            float(full(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)))
        )
        optimizer.step()
    assert min(norms) > 0.1
    return norms


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same(ours, theirs, tolerance=1e-4):
    """Two dicts of tensors."""
    assert ours.keys() == theirs.keys()
    errors = {name: difference(full(ours[name].detach()), theirs[name]) for name in theirs}
    assert all(error <= tolerance for error in errors.values()), errors


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_replicas_agree(model):
    for parameter in nn.sharded_parameters(model).values():
        expected = parameter.detach().full_tensor()
        for expert, values in zip(parameter.expert_map.experts, parameter.to_local(), strict=True):
            assert expert < 0 or torch.equal(values, expected[expert])


def assert_trains_alike(
    world, whole, sharded, wrapped=None, steps=range(3), optimizers=None, **how
):
    """In norms, last gradients, weights and logits."""
    wrapped = wrapped or sharded
    ours, theirs = optimizers or (adam(sharded), adam(whole))
    norms = train(wrapped, ours, [own_batch(world, step) for step in steps], **how)
    expected = train(whole, theirs, [batch(world, step) for step in steps])
    torch.testing.assert_close(norms, expected, rtol=1e-4, atol=0)
    assert_same(gradients(sharded), gradients(whole), 1e-3)
    assert_same(sharded.state_dict(), whole.state_dict())
    assert_replicas_agree(sharded)
    assert_same_logits(world, wrapped, whole)


@torch.no_grad()
def assert_same_logits(world, ours, theirs, tolerance=1e-4):
    ids = own_batch(world, 99)
    assert difference(ours(input_ids=ids).logits, theirs(input_ids=ids).logits) <= tolerance


def from_first_rank(value):
    box = [value]
    dist.broadcast_object_list(box, 0)
    return box[0]
