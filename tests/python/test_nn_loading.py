"""Models that are sharded on the meta device and then read from a checkpoint, quantised or not."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import tokenyard
from test_nn_transformers import FAMILIES, build, transformers
from test_nn_wrappers import with_ddp, with_fsdp
from tokenyard import nn
from training import (
    GPU_BACKEND,  # noqa: F401
    SEATINGS,
    assert_same,
    assert_same_logits,
    assert_trains_alike,
    batch,
    gradients,
    own_batch,
    shard,
    train,
)

BLOCK = [8, 16]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def on_meta(world, folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return shard(world, transformers.AutoModelForCausalLM.from_config(config), **options)


def pretrained(world, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager"
    )
    return model.to(world.device)


def loads(world, folder, seating, wrap=None):
    whole, sharded = pretrained(world, folder), on_meta(world, folder, **seating)
    if wrap:
        wrap(world, sharded)
    nn.load_checkpoint(sharded, folder)
    assert_same(sharded.state_dict(), whole.state_dict(), 0)
    assert [*dict(sharded.named_parameters())] == [*dict(whole.named_parameters())]
    assert sharded.generation_config.max_new_tokens == 7
    if wrap is with_fsdp:
        assert_trains_alike(world, whole, sharded)
    assert_same_logits(world, sharded.eval(), whole, 2e-5)


def saved(folder, family, **options):
    model = build(family)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(folder, **options)
    return folder


@pytest.mark.parametrize(("family", "seating"), [*zip(FAMILIES, [*SEATINGS] * 3, strict=False)])
def test_a_model_on_the_meta_device_loads(ranks, device, tmp_path, family, seating):
    ranks.run(3, device, loads, saved(tmp_path, family, max_shard_size="40KB"), SEATINGS[seating])


def test_a_model_in_fsdp_loads_stacked_experts(ranks, device, tmp_path):
    ranks.run(3, device, loads, saved(tmp_path, "olmoe", save_original_format=False), {}, with_fsdp)


def emptied(world, model):
    model.to_empty(device=world.device)
    for buffer in model.buffers():
        buffer.zero_()


def test_a_model_loads_after_to_empty(ranks, device, tmp_path):
    ranks.run(2, device, loads, saved(tmp_path, "granitemoe"), {}, emptied)


def to_fp8(name, weight):
    """The stored tensors, and the weight that they stand for."""
    if not name.endswith("proj.weight"):
        return {name: weight}, weight
    stored, meant = torch.empty(weight.shape, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty(
        [-(-size // block) for size, block in zip(weight.shape, BLOCK, strict=True)]
    )
    for row, column in torch.ones_like(scales).nonzero().tolist():
        at = slice(8 * row, 8 * row + 8), slice(16 * column, 16 * column + 16)
        scales[row, column] = weight[at].abs().max() / 448
        stored[at] = weight[at] / scales[row, column]
        meant[at] = stored[at].float() * scales[row, column]
    return {name: stored, f"{name}_scale_inv": scales}, meant


def to_mxfp4(name, weight):
    if not re.search(r"experts\.\w+proj$", name):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    exponents = torch.randint(121, 125, codes.shape[:-1], dtype=torch.uint8)
    meant = E2M1[codes.long()] * 2.0 ** (exponents[..., None] - 127.0)
    blocks = codes[..., 0::2] + 16 * codes[..., 1::2]
    return {f"{name}_blocks": blocks, f"{name}_scales": exponents}, meant.flatten(2).mT.contiguous()


FORMATS = {
    "fp8": ("qwen3_moe", {"moe_intermediate_size": 20}, to_fp8, {"weight_block_size": BLOCK}),
    "mxfp4": ("gpt_oss", {"intermediate_size": 64}, to_mxfp4, {}),
}


def quantised_pair(folder, method, **more):
    family, changes, quantise, config = FORMATS[method]
    for name in ("plain", method):
        build(family, **changes | more).save_pretrained(folder / name)
    pairs = {k: quantise(k, v) for k, v in load_file(folder / "plain/model.safetensors").items()}
    stored = {key: value for tensors, _ in pairs.values() for key, value in tensors.items()}
    save_file(stored, folder / method / "model.safetensors")
    save_file(
        {k: meant.clone() for k, (_, meant) in pairs.items()}, folder / "plain/model.safetensors"
    )
    edit_config(folder / method, quantization_config={"quant_method": method} | config)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stays_quantised(world, folder, method):
    whole, sharded = (
        pretrained(world, folder / "plain"),
        on_meta(world, folder / method, spare_experts=3),
    )
    nn.load_checkpoint(sharded, folder / method)
    nn.rebalance(sharded, min_replicas=2)
    assert_same_logits(world, sharded.eval(), whole, 2e-5)
    experts = whole.model.layers[0].mlp.experts
    plain_bytes = experts.gate_up_proj[0].nbytes + experts.down_proj[0].nbytes
    kept = [p.to_local()[0].nbytes for p in sharded.model.layers[0].mlp.experts.parameters()]
    assert sum(kept) < plain_bytes / (3.5 if method == "fp8" else 6)

    sharded.save_pretrained(folder / "again")
    again = on_meta(world, folder / "again")
    nn.load_checkpoint(again, folder / "again")
    assert_same_logits(world, again.eval(), whole, 2e-5)

    trained = {name for name, p in sharded.named_parameters() if p.requires_grad}
    for name, parameter in whole.named_parameters():
        parameter.requires_grad_(name in trained)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (sharded, whole)]
    wrapped = with_ddp(world, sharded)
    train(wrapped, optimizers[0], [own_batch(world, 0)])
    train(whole, optimizers[1], [batch(world, 0)])
    assert_same(gradients(sharded), gradients(whole))


@pytest.mark.parametrize("method", FORMATS)
def test_a_quantised_checkpoint_stays_so(ranks, device, tmp_path, method):
    quantised_pair(tmp_path, method)
    ranks.run(3, device, stays_quantised, tmp_path, method)


def test_the_mxfp4_reference_is_that_of_transformers():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, meant = to_mxfp4("experts.down_proj", torch.empty(2, 64, 8))
    assert torch.equal(
        convert_moe_packed_tensors(*stored.values(), dtype=torch.float32).cpu(), meant
    )


def gates_apart_and_joined(world, folder):
    whole, sharded = pretrained(world, folder / "plain"), on_meta(world, folder / "fp8")
    nn.load_checkpoint(sharded, folder / "fp8")
    assert_same_logits(world, sharded.eval(), whole, 2e-5)
    sharded.save_pretrained(folder / "joined", save_original_format=False)
    for model in (on_meta(world, folder / "joined"), sharded):
        with pytest.raises(tokenyard.ArgumentError, match=r"gate_up_proj in .* has 22 gates"):
            nn.load_checkpoint(model, folder / "joined")


def test_gates_whose_blocks_are_in_doubt_load_only_if_stored_apart(ranks, tmp_path):
    quantised_pair(tmp_path, "fp8", moe_intermediate_size=22)
    ranks.run(1, "cpu", gates_apart_and_joined, tmp_path)


def refusals(world, folder):
    good, bad = saved(folder / "good", "mixtral"), saved(folder / "bad", "mixtral")
    model, tensors = on_meta(world, good), load_file(good / "model.safetensors")
    nn.load_checkpoint(model, good)
    before = copy.deepcopy(nn.full_state_dict(model))

    def refused(message, source=bad, target=model):
        with pytest.raises(tokenyard.ArgumentError, match=message):
            nn.load_checkpoint(target, source)
        assert_same(model.state_dict(), before, 0)

    refused("after shard_experts", target=build("mixtral"))
    refused("neither a folder nor on the hub", folder / "absent")
    save_file(
        {k: 2 * v for k, v in tensors.items() if "lm_head" not in k}, bad / "model.safetensors"
    )
    refused("lacks lm_head.weight")
    save_file({k: 2 * v for k, v in tensors.items() if ".7.w1" not in k}, bad / "model.safetensors")
    refused("has experts 0-6 for model.layers.0.mlp.experts.gate_up_proj")
    save_file(
        {k.replace(".3.w", ".8.w"): 2 * v for k, v in tensors.items()}, bad / "model.safetensors"
    )
    refused("has experts 0-2, 4-8")
    save_file(
        tensors | {"model.layers.0.self_attn.q_proj.bias": torch.ones(32)},
        bad / "model.safetensors",
    )
    refused("no use for model.layers.0.self_attn.q_proj.bias")
    nn.load_checkpoint(model, bad, strict=False)
    edit_config(bad, tie_word_embeddings=True)
    refused("are tied in the model, but differ", good, on_meta(world, bad))
    (bad / "model.safetensors").write_bytes((good / "model.safetensors").read_bytes()[:-9])
    refused("cannot read .*model.safetensors")
    edit_config(good, quantization_config={"quant_method": "awq"})
    refused("quantised with awq", good)
    edit_config(good, quantization_config={"quant_method": "fp8", "weight_block_size": ["8", 16]})
    refused(r"weight_block_size is \['8', 16\]", good)


def test_a_bad_checkpoint_is_refused_with_the_cause(ranks, tmp_path):
    ranks.run(1, "cpu", refusals, tmp_path)
