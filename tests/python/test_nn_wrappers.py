"""PyTorch's wrappers, optimizers and PEFT on a sharded model, against one unsharded process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import tokenyard
from test_nn import difference
from test_nn_transformers import build
from tokenyard import nn
from training import (
    GPU_BACKEND,  # noqa: F401
    SEATINGS,
    adam,
    assert_same,
    assert_same_logits,
    assert_trains_alike,
    batch,
    gradients,
    models,
    own_batch,
    shard,
    train,
)

peft = pytest.importorskip("peft")


def mesh_of(world, **sizes):
    sizes = sizes or {"all": world.size}
    return init_device_mesh(world.device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))


def with_ddp(world, model):
    return DistributedDataParallel(model)


def with_fsdp(world, model, **options):
    mesh = mesh_of(world)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def with_fsdp_told_to_ignore_experts(world, model):
    return with_fsdp(world, model, ignored_params=set(nn.sharded_parameters(model).values()))


WRAPPERS = [with_ddp, with_fsdp, with_fsdp_told_to_ignore_experts]


def wrapped(world, wrap, seating, **how):
    whole, sharded = models(world, **seating)
    model = wrap(world, sharded)
    optimizers = adam(sharded, **how), adam(whole)
    assert_same_logits(world, model, whole, 1e-5)
    foreach = how.get("foreach")
    assert_trains_alike(world, whole, sharded, model, optimizers=optimizers, foreach=foreach)


@pytest.mark.parametrize("seating", SEATINGS)
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapped_model_trains_as_unsharded(ranks, device, wrap, seating):
    ranks.run(3, device, wrapped, wrap, SEATINGS[seating], fused=True)


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("wrap", [with_ddp, with_fsdp])
def test_optimizers_and_clipping_on_lists_or_one_by_one(ranks, device, wrap, foreach):
    ranks.run(3, device, wrapped, wrap, SEATINGS["replicas"], foreach=foreach)


def averaged_twice(world, wrap):
    whole, sharded = models(world, **SEATINGS["replicas"])
    model, ids = wrap(world, sharded), own_batch(world, 0)
    model(ids, labels=ids).loss.backward()
    whole(batch(world, 0), labels=batch(world, 0)).loss.backward()
    norm = nn.average_gradients(model)
    assert_same(gradients(sharded), gradients(whole))
    assert difference(norm, torch.nn.utils.get_total_norm(gradients(whole).values())) < 1e-5


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_average_gradients_leaves_what_a_wrapper_has_averaged(ranks, device, wrap):
    ranks.run(3, device, averaged_twice, wrap)


def two_groups(world, how, options):
    mesh = mesh_of(world, replicas=2, experts=2)
    whole, sharded = models(world, group=mesh["experts"], **options)
    if how == "split":
        fully_shard(sharded.model.layers[0].mlp.experts, mesh=mesh["replicas"])
    if how == "split, with a factor":
        experts = fully_shard(sharded.model.layers[0].mlp.experts, mesh=mesh["replicas"])
        experts.set_force_sum_reduction_for_comms(True)
        experts.set_gradient_divide_factor(world.size)
    if how == "hybrid":
        model = fully_shard(sharded, mesh=mesh)
    else:
        model = with_ddp(world, sharded) if how == "ddp" else with_fsdp(world, sharded)
    optimizers = adam(sharded), adam(whole)
    assert_trains_alike(world, whole, sharded, model, range(2), optimizers)
    if options:
        (plan,) = nn.rebalance(sharded, tolerance=1.0).values()
        assert plan.moves
        assert_trains_alike(world, whole, sharded, model, range(2, 4), optimizers)


@pytest.mark.parametrize("options", [{}, {"spare_experts": 1}], ids=["plain", "spares"])
@pytest.mark.parametrize("how", ["ddp", "fsdp", "hybrid", "split", "split, with a factor"])
def test_two_groups_with_copies_of_the_experts(ranks, device, how, options):
    ranks.run(4, device, two_groups, how, options)


def mixed_precision(world):
    whole, sharded = models(world)
    with_fsdp(world, sharded, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    norms = train(sharded, adam(sharded), [own_batch(world, 0)])
    assert norms == pytest.approx(train(whole, adam(whole), [batch(world, 0)]), rel=0.1)
    assert {gradient.dtype for gradient in gradients(sharded).values()} == {torch.float32}


def test_fsdp_in_mixed_precision(ranks, device):
    ranks.run(2, device, mixed_precision)


def only_experts_train(world):
    whole, sharded = models(world)
    for model in (whole, sharded):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".experts." in name)
    assert_trains_alike(world, whole, sharded, with_ddp(world, sharded))


def test_ddp_with_nothing_of_its_own_to_reduce(ranks, device):
    ranks.run(2, device, only_experts_train)


def older_optimizer(world):
    whole = build("olmoe", num_hidden_layers=1).to(world.device)
    sharded = copy.deepcopy(whole)
    optimizers = adam(sharded), adam(whole)
    for model, optimizer in zip((sharded, whole), optimizers, strict=True):
        train(model, optimizer, [batch(world, 9)])
    shard(world, sharded, **SEATINGS["replicas"])
    assert_trains_alike(world, whole, sharded, with_ddp(world, sharded), optimizers=optimizers)


def test_an_optimizer_from_before_sharding_or_rebalancing_follows(ranks, device):
    ranks.run(3, device, older_optimizer)


def other_optimizer(world, kind):
    """One rank has a single expert."""
    whole, sharded = models(world, "gpt_oss", placement=[0, 1, 1, 1, 1, 1, 1, 1])
    optimizers = [kind(model.parameters(), lr=1e-3) for model in (sharded, whole)]
    wrapped, before = with_ddp(world, sharded), copy.deepcopy(whole.state_dict())
    train(wrapped, optimizers[0], [own_batch(world, step) for step in range(2)])
    train(whole, optimizers[1], [batch(world, step) for step in range(2)])
    for name, shard_ in nn.sharded_parameters(sharded).items():
        ours, theirs = shard_.detach().full_tensor(), whole.get_parameter(name)
        assert (ours - theirs).norm() < 0.02 * (theirs - before[name]).norm()


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Rprop])
def test_other_optimizers(ranks, kind):
    ranks.run(2, "cpu", other_optimizer, kind)


def overflow_on_one_rank(world):
    _, sharded = models(world)
    optimizer, scaler = adam(sharded), torch.amp.GradScaler(world.device.type, init_scale=4.0)
    before, ids = copy.deepcopy(sharded.state_dict()), own_batch(world, 0)
    scaler.scale(with_ddp(world, sharded)(ids, labels=ids).loss).backward()
    if world.rank == 1:
        sharded.model.layers[0].mlp.experts.down_proj.grad.to_local()[0, 0, 0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0
    assert torch.equal(sharded.lm_head.weight, before["lm_head.weight"])


def test_all_ranks_skip_a_step_in_which_one_expert_overflows(ranks, device):
    ranks.run(2, device, overflow_on_one_rank)


def with_lora(model):
    torch.manual_seed(1)
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def lora(world, order, loop, seating):
    plain = build("olmoe", num_hidden_layers=1).to(world.device).train()
    whole, sharded = with_lora(copy.deepcopy(plain)), copy.deepcopy(plain)
    if order == "before":
        sharded = shard(world, with_lora(sharded), **seating)
    else:
        sharded = with_lora(shard(world, sharded, **seating))
    if loop == "ddp":
        assert_trains_alike(world, whole, sharded, with_ddp(world, sharded))
    else:
        assert_trains_alike(
            world, whole, sharded, before_clipping=lambda: nn.average_gradients(sharded)
        )
    assert_same(sharded.merge_and_unload().state_dict(), whole.merge_and_unload().state_dict())


@pytest.mark.parametrize(("loop", "seating"), [("ddp", "replicas"), ("own", "placed")])
@pytest.mark.parametrize("order", ["before", "after"])
def test_each_lora_adapter_is_its_experts_own(ranks, device, order, loop, seating):
    ranks.run(3, device, lora, order, loop, SEATINGS[seating])


def refusals(world):
    mesh = mesh_of(world, replicas=2, experts=2)
    whole, sharded = models(world, group=mesh["experts"])
    experts, ids = sharded.model.layers[0].mlp.experts, own_batch(world, 0)
    sharded(ids, labels=ids).loss.backward()
    zero = ZeroRedundancyOptimizer(sharded.parameters(), torch.optim.SGD, lr=1.0)
    late = DistributedDataParallel(copy.deepcopy(whole))
    attempts = {
        "use fully_shard": lambda: FullyShardedDataParallel(sharded, sync_module_states=True),
        "a process for each GPU": lambda: torch.nn.DataParallel(sharded),
        "an optimizer of their own": zero.step,
        "leave out some": lambda: DistributedDataParallel(sharded, device_mesh=mesh["replicas"]),
        "drift apart": lambda: fully_shard(sharded.model.layers[0].mlp, mesh=mesh["replicas"]),
        "only by expert": lambda: fully_shard(
            experts, mesh=mesh["replicas"], shard_placement_fn=lambda _: Shard(1)
        ),
        "shard it, then wrap it": lambda: nn.shard_experts(late.module),
        "broadcast": lambda: dist.broadcast(experts.down_proj.data, 0),
        "all_?reduce": lambda: dist.all_reduce(experts.down_proj.grad),
        "view cannot be applied": lambda: experts.down_proj.data.view(-1),
    }
    for message, attempt in attempts.items():
        with pytest.raises((tokenyard.ArgumentError, RuntimeError), match=message):
            attempt()
        assert_same(sharded.state_dict(), whole.state_dict(), 0)


def test_other_wrappers_raise_before_they_change_a_weight(ranks):
    ranks.run(4, "cpu", refusals)
