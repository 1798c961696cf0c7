"""In inference, a Hopper GPU runs a layer's experts on the library's kernels."""

import copy
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from test_layer import Model, in_blocks, is_hopper, to
from test_nn_loading import edit_config, on_meta, pretrained
from test_nn_transformers import build
from tokenyard import nn
from tokenyard._experts import kernels
from tokenyard.nn._transformers.experts import is_experts, width
from training import shard


def counting_kernels():
    return mock.patch.object(kernels, "pack", wraps=kernels.pack)


def own_layer(world, compiles):
    model = Model()
    batch = model.batch([40, 300][world.rank], world.rank)
    with model.group(world, 64) as group, counting_kernels() as ran:
        layer = nn.Experts(group, 128)
        whole = {"gate_up_proj": model.stored["up"], "down_proj": model.stored["down"]}
        layer.load_state_dict(whole)
        run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiles else layer
        # Ranks need not choose alike.
        for trains in (False, world.rank == 0):
            ran.reset_mock()
            layer.train(trains)
            with torch.no_grad():
                model.check(run(*to(world, batch)), *batch)
            assert ran.called == (is_hopper(world) and not trains)
        assert layer.eval()(*to(world, batch)).requires_grad


@pytest.mark.cuda
@pytest.mark.parametrize("compiles", [False, True])
def test_experts_use_them_in_eval_mode_without_gradients(ranks, compiles):
    ranks.run(2, "cuda", own_layer, compiles)


def experts_in(model):
    return next(module for module in model.modules() if is_experts(module))


@torch.no_grad()
def agrees(world, sharded, whole, tolerance):
    """The module, and `Group.layer` on its description of itself, with the original."""
    torch.manual_seed(world.rank)
    x = torch.randn(50, width(whole), device=world.device).bfloat16()
    weights, ids = torch.rand(50, len(whole.down_proj), device=world.device).topk(2)
    expected = whole.float()(x.float(), ids, weights)
    with counting_kernels() as ran:
        results = [sharded(x, ids, weights)]
    assert ran.called == is_hopper(world)
    results.append(sharded.group.layer(x, ids, weights, sharded.expert_weights(), most_tokens=50))
    for y in results:
        assert (y - expected).norm() < tolerance * expected.norm()


def families(world):
    for family, changes in (
        ("qwen3_moe", {}),
        ("gpt_oss", {}),
        ("nemotron_h", {}),
        *(("mixtral", {"hidden_act": name}) for name in ("gelu", "gelu_new", "gelu_pytorch_tanh")),
    ):
        whole = build(family, torch.bfloat16, **changes).to(world.device)
        sharded = shard(world, copy.deepcopy(whole))
        agrees(world, experts_in(sharded), experts_in(whole), 0.008)
    assert experts_in(shard(world, build("mixtral", hidden_act="mish"))).expert_weights() is None


def test_models_describe_their_experts(ranks, device):
    ranks.run(2, device, families)


def in_fp8(world, folder):
    sharded = on_meta(world, folder / "fp8", dtype=torch.bfloat16)
    nn.load_checkpoint(sharded, folder / "fp8")
    whole = experts_in(pretrained(world, folder / "plain"))
    agrees(world, experts_in(sharded.eval()), whole, 0.06)


def test_an_fp8_checkpoint_is_multiplied_as_it_is(ranks, device, tmp_path):
    model = build("qwen3_moe", hidden_size=256, moe_intermediate_size=128, initializer_range=0.05)
    for name in ("plain", "fp8"):
        model.save_pretrained(tmp_path / name)
    meant = load_file(tmp_path / "plain/model.safetensors")
    stored = dict(meant)
    for name in [name for name in meant if ".experts." in name]:
        parts = (part[0].clone() for part in in_blocks(meant[name][None]))
        stored[name], stored[f"{name}_scale_inv"], meant[name] = parts
    save_file(stored, tmp_path / "fp8/model.safetensors")
    save_file(meant, tmp_path / "plain/model.safetensors")
    quantisation = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_config(tmp_path / "fp8", quantization_config=quantisation)
    ranks.run(2, device, in_fp8, tmp_path)
