"""`Trainer`, Accelerate and the expert parallelism of `transformers`, against one process."""

import contextlib
import importlib.util
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import tokenyard
from test_nn_transformers import build, transformers
from test_nn_wrappers import with_lora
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
    shard,
    train,
)

accelerate = pytest.importorskip("accelerate")

STEPS = 4


@contextlib.contextmanager
def launched(world):
    """The environment that `torchrun` gives a rank."""
    variables = {"RANK": world.rank, "WORLD_SIZE": world.size, "LOCAL_WORLD_SIZE": world.size}
    variables |= {
        "LOCAL_RANK": world.device.index or 0 if world.device.type == "cuda" else world.rank
    }
    variables |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        try:
            yield
        finally:
            accelerate.state.AcceleratorState._reset_state(True)
            accelerate.state.GradientState._reset_state()


def trainer(world, model, folder, **changes):
    options = {
        "per_device_train_batch_size": 6 // world.size,
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "max_grad_norm": 0.1,
        "save_steps": 2,
        "logging_steps": 1,
        "train_sampling_strategy": "sequential",
        "use_cpu": world.device.type == "cpu",
        "ddp_backend": "gloo" if world.size > 1 and world.device.type == "cpu" else None,
        "disable_tqdm": True,
    }
    texts = torch.cat([batch(world, step) for step in range(STEPS)]).cpu()
    data = [{"input_ids": ids, "labels": ids} for ids in texts]
    arguments = transformers.TrainingArguments(folder, **options | changes)
    return transformers.Trainer(model, arguments, train_dataset=data)


def curve(trainer):
    return {
        e["step"]: (e["loss"], e["grad_norm"]) for e in trainer.state.log_history if "loss" in e
    }


def fine_tune(world, folder, seating, lora, resume=None, **options):
    """Unsharded if `seating` is None. Returns the curve, and what the saved model holds."""
    model = build("olmoe", num_hidden_layers=1)
    model = model if seating is None else shard(world, model, **seating)
    with launched(world):
        run = trainer(world, with_lora(model) if lora else model, folder, **options)
        run.train(resume)
        run.save_model(folder / "final")
    world.barrier()
    return curve(run), load_file(next((folder / "final").glob("*.safetensors")))


def assert_same_run(ours, theirs):
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-3, atol=0)
    assert_same(ours[1], theirs[1])


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
def test_trainer_saves_and_resumes_on_fewer_ranks(ranks, device, tmp_path, lora):
    [alone] = ranks.run(1, device, fine_tune, tmp_path / "1", None, lora)
    three, *_ = ranks.run(3, device, fine_tune, tmp_path / "3", SEATINGS["replicas"], lora)
    assert_same_run(three, alone)
    middle = str(tmp_path / "3/checkpoint-2")
    two, _ = ranks.run(2, device, fine_tune, tmp_path / "2", {}, lora, middle)
    assert_same_run(two, alone)


@pytest.mark.cuda  # Accelerate has no FSDP on CPUs
def test_trainer_with_fsdp(ranks, tmp_path):
    [alone] = ranks.run(1, "cuda", fine_tune, tmp_path / "1", None, False)
    three, *_ = ranks.run(
        3, "cuda", fine_tune, tmp_path / "3", SEATINGS["replicas"], False, fsdp=True
    )
    assert_same_run(three, alone)
    middle = str(tmp_path / "3/checkpoint-2")
    two, _ = ranks.run(2, "cuda", fine_tune, tmp_path / "2", {}, False, middle, fsdp=True)
    assert_same_run(two, alone)


def standing_still(world, folder):
    whole, sharded = models(world)
    with launched(world):
        trainer(world, sharded, folder, learning_rate=0.0, max_steps=1).train()
    assert_same(sharded.state_dict(), whole.state_dict(), 0)
    assert_same_logits(world, sharded, whole, 1e-5)


def test_a_step_at_learning_rate_0_changes_nothing(ranks, device, tmp_path):
    ranks.run(2, device, standing_still, tmp_path)


def predicting(world, folder):
    """One rank's text ends at once, and the other's does not."""
    whole, sharded = models(world)
    prompts = batch(world, 0)[:2]
    end = whole.generate(prompts[:1], max_new_tokens=1)[0, -1].item()
    config = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=end, pad_token_id=0)
    with launched(world):
        arguments = transformers.Seq2SeqTrainingArguments(
            folder,
            per_device_eval_batch_size=1,
            predict_with_generate=True,
            generation_config=config,
            use_cpu=True,
            ddp_backend="gloo",
            disable_tqdm=True,
        )
        data = [{"input_ids": ids} for ids in prompts]
        tokens = transformers.Seq2SeqTrainer(sharded, arguments).predict(data).predictions
    assert tokens[1, :10].tolist() == whole.generate(prompts[1:], config)[0].tolist()


def test_predicting_texts_of_different_lengths(ranks, tmp_path):
    ranks.run(2, "cpu", predicting, tmp_path)


def accelerated(world, folder, seating, resumes):
    whole, sharded = models(world, **seating)
    with launched(world):
        accelerator = accelerate.Accelerator(cpu=world.device.type == "cpu")
        model, optimizer = accelerator.prepare(sharded, adam(sharded))
        optimizers = optimizer, adam(whole)
        if resumes:
            train(whole, optimizers[1], [batch(world, step) for step in range(2)])
            accelerator.load_state(folder)
        steps = range(2 * resumes, 2 * resumes + 2)
        assert_trains_alike(world, whole, sharded, model, steps, optimizers)
        accelerator.save_state(folder)


def test_accelerate_saves_and_resumes_on_fewer_ranks(ranks, device, tmp_path):
    ranks.run(3, device, accelerated, tmp_path, SEATINGS["replicas"], False)
    ranks.run(2, device, accelerated, tmp_path, {}, True)


def by_transformers(world, folder, family, sizes):
    config = transformers.DistributedConfig(ep_implementation="tokenyard", **sizes)
    load = transformers.AutoModelForCausalLM.from_pretrained
    whole = load(folder, experts_implementation="eager").to(world.device)
    with launched(world):
        sharded = load(folder, distributed_config=config)
        ids = batch(world, 0).chunk(world.size // config.tp_size)[world.rank // config.tp_size]
        spy = mock.patch.object(tokenyard.Group, "combine", autospec=True)
        with spy as combine:
            combine.side_effect = spy.temp_original
            output = sharded(ids, labels=ids)
        assert len({id(call.args[0]) for call in combine.call_args_list}) == 1 < combine.call_count
        assert_same({"logits": output.logits}, {"logits": whole(ids).logits})
        output.loss.backward()
    whole(batch(world, 0), labels=batch(world, 0)).loss.backward()
    assert_same(gradients(sharded), gradients(whole))


def trained_by_transformers(world, folder):
    config = transformers.DistributedConfig(ep_implementation="tokenyard", ep_size=2, fsdp_size=2)
    with launched(world):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
        run = trainer(world, model, folder / "run", save_strategy="no")
        run.train()
        run.save_model(folder / "final")
    world.barrier()
    return curve(run), load_file(folder / "final/model.safetensors")


needs_ep_implementations = pytest.mark.skipif(
    not importlib.util.find_spec("transformers.distributed.expert_parallel"),
    reason="needs a newer transformers",
)


@needs_ep_implementations
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3_moe", {"ep_size": 4, "fsdp_size": 4}),
        ("gpt_oss", {"ep_size": 2, "fsdp_size": 4}),
        ("qwen3_moe", {"ep_size": 4, "fsdp_size": 2, "tp_size": 2}),
    ],
)
def test_as_the_ep_implementation_of_transformers(ranks, device, tmp_path, family, sizes):
    build(family).save_pretrained(tmp_path)
    ranks.run(4, device, by_transformers, tmp_path, family, sizes)


@needs_ep_implementations
def test_trainer_with_the_ep_implementation(ranks, device, tmp_path):
    build("olmoe", num_hidden_layers=1).save_pretrained(tmp_path)
    [alone] = ranks.run(1, device, fine_tune, tmp_path / "1", None, False)
    assert_same_run(ranks.run(2, device, trained_by_transformers, tmp_path)[0], alone)
