"""Functions of a shard give what they give for the whole tensor, or raise."""

import copy

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

import tokenyard
from test_nn import open_group, seeded_moe
from tokenyard import nn
from training import SEATINGS, assert_replicas_agree, full

READS = [
    lambda t: 2 - t * t.abs() / 3,
    lambda t: t + torch.arange(8.0, device=t.device).view(8, 1, 1),
    lambda t: torch.where(t > 0, t, torch.ones(16, device=t.device)),
    lambda t: t.to(torch.float16).float().clone(),
    lambda t: torch.bmm(t, torch.ones(8, 16, 2, device=t.device)),
    lambda t: t.norm(),
    lambda t: torch.linalg.vector_norm(t, torch.inf),
    lambda t: torch.linalg.vector_norm(t, dim=(1, 2)),
    lambda t: t.sum(0),
    lambda t: t.std(),
    lambda t: t.abs().max() - t.min(dim=0).values,
    lambda t: torch.max(t, -t),
    lambda t: torch.stack(torch.where(~(t > 0))),
    lambda t: torch.tensor(
        torch.equal(t, t * (torch.arange(8, device=t.device) < 7).view(8, 1, 1))
    ),
    lambda t: t.isfinite().all(),
    lambda t: torch.cat([t, t]),
    lambda t: torch.stack(torch._foreach_norm([t, torch.ones(2, device=t.device)], 1)),
    lambda t: torch.tensor([*t.shape, t.numel(), len(t)]),
]
WRITES = [
    lambda t: t.mul_(2).clamp_(-0.1, 0.1),
    lambda t: t.data.add_(torch.arange(8.0, device=t.device).view(8, 1, 1)),
    lambda t: torch._foreach_lerp_([t], [t.sign()], 0.5),
    lambda t: setattr(t, "data", t.data * 3),
    lambda t: t.__setitem__(t > 1, 0.5),
    lambda t: torch.nn.init.constant_(t, 2.0),
]
REFUSED = [lambda t: t.view(-1), lambda t: t.mT, lambda t: t[1:3], lambda t: t.cumsum_(0)]


def seated(world, seating):
    group = world.closing.enter_context(open_group(world, dtype=torch.float32, **seating))
    layer, state = seeded_moe(group)
    if group.spare_experts:
        nn.rebalance(layer, min_replicas=2)
    return layer, state["experts.down_proj"].detach().float().to(world.device)


@torch.no_grad()
def functions(world, seating):
    layer, whole = seated(world, seating)
    shard = layer.experts.down_proj
    for function in READS:
        torch.testing.assert_close(full(function(shard)), function(whole))
    for function in WRITES:
        function(shard), function(whole)
        torch.testing.assert_close(shard.full_tensor(), whole)
    for function in REFUSED:
        with pytest.raises(tokenyard.ArgumentError, match="to_local"):
            function(shard)
    torch.manual_seed(world.rank)
    torch.nn.init.normal_(shard)
    assert len(shard.full_tensor().unique(dim=0)) == 8
    assert_replicas_agree(layer)
    assert isinstance(shard, DTensor) and shard.device_mesh.size() == world.size
    assert (shard.placements == (Shard(0),)) == (not seating)
    assert torch.equal(shard.redistribute(placements=[Replicate()]).to_local(), shard.full_tensor())


@pytest.mark.parametrize("seating", SEATINGS)
def test_functions_of_a_shard(ranks, device, seating):
    ranks.run(3, device, functions, SEATINGS[seating])


def converted(world):
    layer, whole = seated(world, SEATINGS["replicas"])
    shard = layer.experts.down_proj
    y = layer(torch.randn(4, 32).to(world.device))
    y.sum().backward(retain_graph=True)
    twin = copy.deepcopy(layer)
    layer.half()
    assert layer.experts.down_proj is shard and shard.grad.dtype == shard.dtype == torch.float16
    assert torch.equal(shard.detach().full_tensor(), whole.half())
    assert torch.equal(twin.experts.down_proj.detach().full_tensor(), whole)


def test_converting_a_layer_keeps_its_parameters(ranks, device):
    ranks.run(3, device, converted)


def compiled_norm(world):
    layer, whole = seated(world, SEATINGS["replicas"])
    torch.compiler.reset()
    norm = torch.compile(lambda: (2 * layer.experts.down_proj).norm() + 1, backend="aot_eager")
    with torch.no_grad():
        torch.testing.assert_close(norm(), (2 * whole).norm() + 1)


def test_compiled_code_counts_replicas_once(ranks):
    ranks.run(3, "cpu", compiled_norm)


def penalised(world, seating):
    layer, whole = seated(world, seating)
    (world.rank * layer.experts.down_proj.square().sum()).backward()
    nn.average_gradients(layer)
    torch.testing.assert_close(layer.experts.down_proj.grad.full_tensor(), 2 * whole)


@pytest.mark.parametrize("seating", SEATINGS)
def test_a_loss_may_depend_on_the_weights_themselves(ranks, device, seating):
    ranks.run(3, device, penalised, SEATINGS[seating])


@torch.no_grad()
def averaged(world):
    layer, whole = seated(world, {"spare_experts": 4})
    average = torch.optim.swa_utils.AveragedModel(layer)
    average.update_parameters(layer)
    layer.experts.placement.set(layer.experts.placement.experts[::-1])
    layer.experts.load_state_dict({"gate_up_proj": torch.ones(8, 32, 32), "down_proj": 3 * whole})
    average.update_parameters(layer)
    torch.testing.assert_close(average.module.experts.down_proj.full_tensor(), 2 * whole)


def test_an_average_of_a_model_follows_its_experts(ranks, device):
    ranks.run(3, device, averaged)
