"""A Hopper GPU runs a layer's experts on the library's kernels."""

import copy
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.checkpoint import checkpoint

from test_layer import Model, in_blocks, is_hopper, to
from test_layer_backward import FORMS, backward, check, gradient_of, leaves, near
from test_nn import nan_in_fresh_memory
from test_nn_loading import edit_config, on_meta, pretrained
from test_nn_transformers import build
from tokenyard import nn
from tokenyard._experts import kernels, tracked
from tokenyard.nn._transformers.experts import is_experts, width
from training import shard


def counting_kernels():
    return mock.patch.object(kernels, "pack", wraps=kernels.pack)


def loaded(model, group, **options):
    layer = nn.Experts(group, 128, **options)
    layer.load_state_dict({"gate_up_proj": model.stored["up"], "down_proj": model.stored["down"]})
    return layer


def own_layer(world, compiles):
    model = Model()
    batch = model.batch([40, 300][world.rank], world.rank)
    with model.group(world, 64) as group, counting_kernels() as ran:
        layer = loaded(model, group)
        run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiles else layer
        # Ranks need not choose alike.
        for trains in (False, world.rank == 0):
            ran.reset_mock()
            layer.train(trains)
            with torch.no_grad():
                model.check(run(*to(world, batch)), *batch)
            assert ran.called == (is_hopper(world) and not (compiles and trains))
        assert layer.eval()(*to(world, batch)).requires_grad


@pytest.mark.cuda
@pytest.mark.parametrize("compiles", [False, True])
def test_experts_use_them_unless_compiled_for_training(ranks, compiles):
    ranks.run(2, "cuda", own_layer, compiles)


def training(world, dtype, reentrant):
    model, tokens = Model(), [40, 300]
    x, ids, weights, experts = leaves(world, model, tokens)
    with model.group(world, 64) as group, counting_kernels() as ran:
        layer = loaded(model, group, dtype=dtype)
        with torch.autocast("cuda", torch.bfloat16, dtype == torch.float32):
            y = checkpoint(layer, x, ids, weights, use_reentrant=reentrant)
            with torch.no_grad():
                rollout = layer.eval()(x, ids, weights)
        backward(world, y, x)
        assert ran.call_count == 4 * is_hopper(world)
    assert torch.equal(y, rollout)
    for ours, theirs in zip(experts, (layer.gate_up_proj, layer.down_proj), strict=False):
        assert theirs.grad.dtype == dtype
        ours.grad = theirs.grad.to_local().to(ours.dtype)
    check(world, model, tokens, x, weights, experts)


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "reentrant"), [(torch.bfloat16, True), (torch.float32, False)])
def test_training_has_the_bits_of_inference(ranks, dtype, reentrant):
    ranks.run(2, "cuda", training, dtype, reentrant)


def on_kernels(group, x, ids, weights, experts, capacity=None):
    routed = group.dispatch(x, ids, weights, capacity=capacity)
    early = routed.weights if experts.down_bias is None else None
    outputs = tracked.compute(group._handle, routed, experts, early)
    return group.combine(outputs, routed, weights=early is None)


def forms(world, tokens, capacity, create_graph):
    if not is_hopper(world):
        return
    for form in (form for form in FORMS if "dtype" not in form):
        model = Model(**form)
        x, ids, weights, experts = leaves(world, model, tokens)
        inputs = [tensor for tensor in (x, weights, *experts[:6]) if tensor is not None]
        anomalies = torch.autograd.set_detect_anomaly(True)
        with model.group(world, 64) as group, nan_in_fresh_memory(), anomalies:
            y = on_kernels(group, x, ids, weights, experts, capacity)
            pull = gradient_of([x], world.rank).to(y)
            found = torch.autograd.grad(y, inputs, pull, create_graph=create_graph)
        for tensor, gradient in zip(inputs, found, strict=True):
            tensor.grad = gradient.detach()
        check(world, model, tokens, x, weights, experts)


@pytest.mark.cuda
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(("tokens", "capacity"), [([40, 300], None), ([30, 0], "worst_case")])
def test_gradients_of_each_form(ranks, tokens, capacity, create_graph):
    ranks.run(2, "cuda", forms, tokens, capacity, create_graph)


def penalty(world):
    model = Model()
    x, ids, weights, experts = leaves(world, model, [50])

    def gradients(y, x, *others):
        (slope,) = torch.autograd.grad(y.float().square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.float().square().sum(), others)

    with model.group(world, 64) as group:
        layer = loaded(model, group)
        ours = gradients(layer(x, ids, weights), x, layer.gate_up_proj, layer.down_proj)
    x, *matrices = (t.detach().cpu().float().requires_grad_() for t in (x, *experts[:2]))
    model.meant = dict(zip(("up", "down"), matrices, strict=True))
    expected = gradients(model.expected(x, ids.cpu(), weights.detach().cpu()), x, *matrices)
    for one, other in zip(ours, expected, strict=True):
        near(one.to_local(), other, torch.bfloat16)


def test_a_penalty_on_the_tokens_gradient_reaches_the_matrices(ranks, device):
    ranks.run(1, device, penalty)


def frozen(world):
    model = Model()
    x, ids, weights, _ = leaves(world, model, [50])
    with model.group(world, 64) as group:
        layer, shapes = loaded(model, group).requires_grad_(False), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: shapes.append(t.shape) or t, lambda t: t
        ):
            layer(x, ids, weights).sum().backward()
    assert shapes.count((int((ids >= 0).sum()), model.hidden)) == 1  # the preactivations
    assert x.grad.any() and weights.grad.any()


def test_frozen_experts_keep_no_rows(ranks, device):
    ranks.run(1, device, frozen)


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
