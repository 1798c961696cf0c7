"""Saving a sharded model in each of the usual ways, and resuming it on other ranks."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard

import tokenyard
from test_nn_transformers import build, transformers
from test_nn_wrappers import mesh_of, peft, with_ddp, with_fsdp, with_lora
from tokenyard import nn
from training import (
    GPU_BACKEND,  # noqa: F401
    SEATINGS,
    adam,
    assert_same,
    assert_same_logits,
    assert_trains_alike,
    batch,
    models,
    own_batch,
    train,
)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@torch.no_grad()
def forget(model):
    for parameter in model.parameters():
        parameter.zero_()


def prepared(world, how, options):
    if how == "split":
        mesh = mesh_of(world, replicas=2, experts=world.size // 2)
        whole, sharded = models(world, group=mesh["experts"], **options)
        fully_shard(sharded.model.layers[0].mlp.experts, mesh=mesh["replicas"])
    else:
        whole, sharded = models(world, **options)
    model = with_ddp(world, sharded) if how == "ddp" else with_fsdp(world, sharded)
    return whole, sharded, model, (adam(sharded), adam(whole))


def model_and_optimizer(model, optimizer):
    return dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))


def save_distributed(world, folder, how, options):
    whole, sharded, model, optimizers = prepared(world, how, options)
    assert_trains_alike(world, whole, sharded, model, range(2), optimizers)
    dcp.save(model_and_optimizer(model, optimizers[0]), checkpoint_id=folder)
    if world.rank == 0:
        dcp_to_torch_save(folder, folder / "whole.pt")
        assert_same(torch.load(folder / "whole.pt")["model"], whole.state_dict())


def resume_distributed(world, folder, how, options):
    whole, sharded, model, optimizers = prepared(world, how, options)
    train(whole, optimizers[1], [batch(world, step) for step in range(2)])
    forget(sharded)
    state = model_and_optimizer(model, optimizers[0])
    dcp.load(state, checkpoint_id=folder)
    states.set_state_dict(
        model, optimizers[0], model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_trains_alike(world, whole, sharded, model, range(2, 4), optimizers)


@pytest.mark.parametrize(
    ("saving", "resuming"),
    [
        ((4, "ddp", {}), (2, "ddp", {})),
        ((3, "fsdp", SEATINGS["replicas"]), (3, "ddp", SEATINGS["placed"])),
        ((4, "split", {}), (3, "fsdp", SEATINGS["replicas"])),
        ((3, "ddp", SEATINGS["placed"]), (4, "split", {"spare_experts": 5})),
    ],
)
def test_a_distributed_checkpoint_resumes_on_other_ranks(ranks, device, tmp_path, saving, resuming):
    ranks.run(saving[0], device, save_distributed, tmp_path, *saving[1:])
    ranks.run(resuming[0], device, resume_distributed, tmp_path, *resuming[1:])


def other_writers(world, folder, seating):
    whole, sharded = models(world, **seating)

    def check(reader):
        state = {name: torch.empty_like(value) for name, value in whole.state_dict().items()}
        dcp.load(state, storage_reader=reader)
        assert_same(state, whole.state_dict(), 0)

    saving = dcp.async_save(sharded.state_dict(), checkpoint_id=folder / "async")
    forget(sharded)
    saving.result()
    check(dcp.FileSystemReader(folder / "async"))
    sharded.load_state_dict(whole.state_dict())
    writer = dcp.HuggingFaceStorageWriter(str(folder / "hub"), save_distributed=True)
    if seating:
        with pytest.raises(dcp.CheckpointException, match="keeps one piece"):
            dcp.save(sharded.state_dict(), storage_writer=writer)
    else:
        dcp.save(sharded.state_dict(), storage_writer=writer)
        check(dcp.HuggingFaceStorageReader(str(folder / "hub")))


@pytest.mark.parametrize("seating", SEATINGS)
def test_saving_in_the_background_or_as_safetensors(ranks, device, tmp_path, seating):
    ranks.run(3, device, other_writers, tmp_path, SEATINGS[seating])


def whole_states(world, broadcast):
    whole, sharded, model, optimizers = prepared(world, "fsdp", SEATINGS["replicas"])
    train(whole, optimizers[1], [batch(world, 0)])
    weights, moments = states.get_state_dict(whole, optimizers[1])
    if broadcast and world.rank:
        weights, moments = {}, {}
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    states.set_model_state_dict(model, copy.deepcopy(weights), options=options)
    states.set_optimizer_state_dict(model, optimizers[0], copy.deepcopy(moments), options=options)
    assert_trains_alike(world, whole, sharded, model, range(1, 3), optimizers)
    options = states.StateDictOptions(full_state_dict=True)
    assert_same(states.get_model_state_dict(model, options=options), whole.state_dict())


@pytest.mark.parametrize("broadcast", [False, True])
def test_pytorchs_full_state_dicts(ranks, device, broadcast):
    ranks.run(3, device, whole_states, broadcast)


def own_states(world, seating):
    whole, sharded, model, optimizers = prepared(world, "ddp", seating)
    assert_trains_alike(world, whole, sharded, model, range(2), optimizers)
    if "spare_experts" in seating:
        nn.rebalance(sharded, optimizers[0], tolerance=1.0)
    weights, moments = through_a_file([sharded.state_dict(), optimizers[0].state_dict()])
    _, sharded, model, (optimizer, _) = prepared(world, "ddp", seating)
    sharded.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    assert_trains_alike(world, whole, sharded, model, range(2, 4), (optimizer, optimizers[1]))


@pytest.mark.parametrize("seating", SEATINGS)
def test_each_rank_resumes_from_its_own_file(ranks, device, seating):
    ranks.run(3, device, own_states, SEATINGS[seating])


def another_ranks_state(world, path):
    whole, sharded = models(world)
    if world.rank == 0:
        torch.save(sharded.state_dict(), path)
    world.barrier()
    if world.rank == 1:
        with pytest.raises(
            tokenyard.ArgumentError, match=r"holds experts 0-3, .* needs experts 4-7"
        ):
            sharded.load_state_dict(torch.load(path))
        with pytest.raises(RuntimeError, match="holds only experts 0-3 of 8"):
            whole.load_state_dict(torch.load(path))
    assert_same_logits(world, sharded, whole)


def test_another_ranks_state_is_refused_with_the_expert_ids(ranks, device, tmp_path):
    ranks.run(2, device, another_ranks_state, tmp_path / "state.pt")


def format_1(world, seats):
    """Plain tensors of a rank's own seats, and with spare seats the layer's `placement`."""
    whole, sharded = models(world, **({"spare_experts": len(seats) // 2 - 4} if seats else {}))
    theirs = adam(whole)
    train(whole, theirs, [batch(world, 0)])
    own = torch.tensor(seats or range(8)).chunk(world.size)[world.rank].clamp(min=0)
    weights, moments = through_a_file([whole.state_dict(), theirs.state_dict()])
    for index, (name, _) in enumerate(whole.named_parameters()):
        if ".experts." in name:
            weights[name] = weights[name][own]
            for key in ("exp_avg", "exp_avg_sq"):
                moments["state"][index][key] = moments["state"][index][key][own]
    if seats:
        weights["model.layers.0.mlp.experts.placement"] = torch.tensor(seats)
    ours = adam(sharded)
    sharded.load_state_dict(weights)
    ours.load_state_dict(moments)
    averaging = {"before_clipping": lambda: nn.average_gradients(sharded)}
    assert_trains_alike(world, whole, sharded, None, range(1, 3), (ours, theirs), **averaging)


@pytest.mark.parametrize(
    "seats",
    [None, [7, 1, -1, 3, 0, 4, 5, 6, 2, 7], [*range(7, -1, -1), 3, 1, *[-1] * 6]],
    ids=["plain", "spares", "as many seats as experts"],
)
def test_checkpoints_of_format_1_load(ranks, device, seats):
    ranks.run(2, device, format_1, seats)


def reseated_by_hand(world):
    whole, sharded = models(world, **SEATINGS["replicas"])
    placement = sharded.model.layers[0].mlp.experts.placement
    placement.set(placement.experts[::-1])
    sharded.load_state_dict(whole.state_dict())
    assert_same_logits(world, sharded, whole)
    placement.set(placement.experts[::-1])
    with pytest.raises(tokenyard.ArgumentError, match="load a state_dict after"):
        sharded(own_batch(world, 0))


def test_a_placement_that_is_set_by_hand_needs_its_weights(ranks):
    ranks.run(3, "cpu", reseated_by_hand)


def pretrained(world, folder, family, wrap):
    whole, sharded = models(world, family, **SEATINGS["replicas"])
    wrap(world, sharded)
    sharded.save_pretrained(folder / "gathered")
    sharded.save_pretrained(folder / "given", state_dict=nn.full_state_dict(sharded))
    world.barrier()
    for name in ("gathered", "given"):
        assert_saved(folder / name, whole)


def assert_saved(folder, whole):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_same(loaded.state_dict(), whole.state_dict(), 0)


@pytest.mark.parametrize(("family", "wrap"), [("granitemoe", with_ddp), ("qwen3_moe", with_fsdp)])
def test_save_pretrained_writes_the_whole_model(ranks, device, tmp_path, family, wrap):
    ranks.run(3, device, pretrained, tmp_path, family, wrap)


def with_adapters(world, folder):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["experts"])
        return peft.get_peft_model(model, config)

    whole, sharded = map(adapted, models(world, **SEATINGS["replicas"]))
    assert_trains_alike(world, whole, sharded, with_ddp(world, sharded), range(1))
    sharded.save_pretrained(folder / "adapter")
    fresh = adapted(models(world, **SEATINGS["replicas"])[1])
    fresh.load_adapter(folder / "adapter", "default")
    assert_same_logits(world, fresh, whole)

    base = with_lora(models(world)[1]).get_base_model()
    base.save_pretrained(folder / "base")
    saved = load_file(folder / "base/model.safetensors")
    assert sum(map(torch.numel, saved.values())) == sum(map(torch.numel, base.parameters()))


def test_peft_saves_and_loads_the_experts_that_it_trains(ranks, device, tmp_path):
    ranks.run(3, device, with_adapters, tmp_path)


def without_rank_0(world, folder):
    whole, sharded = models(world, **SEATINGS["replicas"])
    group = sharded.model.layers[0].mlp.experts.group
    with pytest.raises(tokenyard.PeerError) if world.rank == 0 else contextlib.nullcontext():
        group.recover([0])
    if world.rank:
        assert bool(nn.full_state_dict(sharded)) == (world.rank == 1)
        sharded.save_pretrained(folder)
        assert_saved(folder, whole)


def test_the_first_survivor_saves(ranks, tmp_path):
    ranks.run(3, "cpu", without_rank_0, tmp_path)


def saved_by_one_rank(world, folder):
    model = build("olmoe")
    with nn.shard_experts(model, timeout=1):
        if world.rank == 0:
            with pytest.raises(tokenyard.PeerError, match="every rank must take part in saving"):
                model.save_pretrained(folder)
        world.barrier()
    assert not list(folder.iterdir())


def test_a_rank_that_saves_alone_is_told_why_it_cannot(ranks, tmp_path):
    ranks.run(2, "cpu", saved_by_one_rank, tmp_path)
