"""Sharded Hugging Face models against the same models whole. `-rP` shows the differences."""

import copy
import pickle

import pytest
import torch

import tokenyard
from test_nn import difference, local, nan_in_fresh_memory
from tokenyard import nn

transformers = pytest.importorskip("transformers")

VOCABULARY, EXPERTS = 96, 8
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,  # so that the experts, not the residual stream, decide the result
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
LOW_RANK_ATTENTION = {"q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8}
LOW_RANK_ATTENTION |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS, "tie_word_embeddings": True},
    "olmoe": {"num_experts": EXPERTS},
    # Biases, transposed weights and an activation of its own.
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 8},
    # A dense layer, a shared expert and routing by groups.
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        **LOW_RANK_ATTENTION,
    },
    # No gate, and experts narrower than the model.
    "nemotron_h": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
        "moe_latent_size": 24,
        "layers_block_type": ["attention", "moe"],
        "head_dim": 8,
    },
}
NEWER_FAMILIES = {
    # A norm after each expert, with weights of its own.
    "ergo": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": 16,
        "shared_intermediate_size": 16,
        "first_dense_intermediate_size": 16,
    }
}
MAIN = ["qwen3_moe", "mixtral", "granitemoe"]


def build(family, dtype=torch.float32, **changes):
    """It runs its experts in the model's own plain loop."""
    config = transformers.AutoConfig.for_model(
        family, **COMMON | (FAMILIES | NEWER_FAMILIES)[family] | changes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model.to(dtype).eval()


def text(world, rank, length):
    """Counting in steps, which a model can learn."""
    start, step = torch.randint(1, VOCABULARY, (2, 1)), 1 + rank
    return (1 + (start + step * torch.arange(length)) % (VOCABULARY - 1)).to(world.device)


def texts(world):
    """The last rank's is too long for the window."""
    return [text(world, r, 20 if r == world.size - 1 else 3 + r) for r in range(world.size)]


def pair(world, family, dtype=torch.float32, changes=None, **options):
    whole = build(family, dtype, **changes or {}).to(world.device)
    sharded = copy.deepcopy(whole)
    # On a shared GPU, ranks that wait must leave a late rank's GEMMs room for their clusters.
    return whole, sharded, nn.shard_experts(sharded, **{"max_tokens": 16} | options)


def backward_of_mean_loss(model, batches):
    loss = sum(model(ids, labels=ids).loss for ids in batches) / len(batches)
    loss.backward()
    return loss.item()


def compare(world, family, dtype=torch.float32, **options):
    whole, sharded, group = pair(world, family, dtype, **options)
    batches = texts(world)
    ids = batches[world.rank]
    with group, nan_in_fresh_memory():
        output = sharded(ids, labels=ids)
        output.loss.backward()
        nn.average_gradients(sharded)
    backward_of_mean_loss(whole, batches)

    shards, gradients = nn.sharded_parameters(sharded), []
    for name, parameter in whole.named_parameters():
        ours = sharded.get_parameter(name)
        own = list(group.local_experts) if name in shards else ...
        assert local(ours).untyped_storage().nbytes() == parameter[own].nbytes
        assert (name in shards) == (".experts." in name)
        if parameter.grad is not None:
            gradients.append(difference(local(ours.grad), parameter.grad[own]))
    return difference(output.logits, whole(ids).logits), torch.tensor(gradients).max().item()


def check(results, tolerance):
    logits, gradients = torch.tensor(results).amax(dim=0).tolist()
    print(f"largest relative difference: logits {logits:.1e}, gradients {gradients:.1e}")
    assert logits < tolerance
    assert gradients < tolerance


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("family", MAIN)
def test_logits_and_gradients(ranks, device, family, size):
    check(ranks.run(size, device, compare, family), 2e-5)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in MAIN])
def test_other_families_with_a_placement_and_spare_rows(ranks, device, family):
    options = {"placement": [2, 0, 1, 2, 2, 0, 2, 1], "max_tokens": 40}
    check(ranks.run(3, device, compare, family, decode_capacity="worst_case", **options), 2e-5)


@pytest.mark.parametrize("family", [*MAIN, "gpt_oss"])
def test_bfloat16(ranks, device, family):
    """One layer, since rounding can change the choices of a second layer's router."""
    changes = {"num_hidden_layers": 1}
    check(ranks.run(4, device, compare, family, torch.bfloat16, changes=changes), 8e-2)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_in_one_call(ranks, device, family, dtype):
    """A window that takes so many tokens is what makes Hopper fuse."""
    options = {"changes": {"num_hidden_layers": 1}, "most_tokens": 300, "max_tokens": 300}
    tolerance = 2e-5 if dtype == torch.float32 else 8e-2
    check(ranks.run(3, device, compare, family, dtype, **options), tolerance)


def unknown_activation(world):
    model = build("mixtral", hidden_act="mish")
    with pytest.raises(tokenyard.ArgumentError, match="most_tokens is 20, but"):
        nn.shard_experts(model, most_tokens=20)
    assert not nn.sharded_parameters(model)
    with nn.shard_experts(build("mixtral"), most_tokens=20) as group:
        assert group.max_tokens == 20


def test_most_tokens_is_not_ignored(ranks):
    ranks.run(1, "cpu", unknown_activation)


def generate(world, family):
    whole, sharded, group = pair(world, family)
    prompt = texts(world)[world.rank]
    options = {"max_new_tokens": 4 + 3 * world.rank, "do_sample": False}
    with group:
        tokens = sharded.generate(prompt, **options)
    assert tokens.tolist() == whole.generate(prompt, **options).tolist()
    assert tokens.size(1) == prompt.size(1) + options["max_new_tokens"]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("family", MAIN)
def test_greedy_tokens_when_ranks_finish_at_different_times(ranks, device, family, size):
    ranks.run(size, device, generate, family)


def adam(model):
    """With the default epsilon, even two unsharded runs can part.

    A router's gradient for an expert that nobody chose is zero but for rounding, about 1e-10. An
    epsilon of 1e-8 makes real steps of that, and a few steps later a token changes its experts.
    """
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)


def train(world, family):
    """Returns this rank's losses and, from rank 0, the whole model's."""
    whole, sharded, group = pair(world, family)
    steps = [texts(world) for _ in range(50)]
    ours, theirs = [], []
    sharded.train().gradient_checkpointing_enable()
    optimizer = adam(sharded)
    with group:
        for batches in steps:
            ours.append(backward_of_mean_loss(sharded, [batches[world.rank]]))
            norm = nn.average_gradients(sharded)
            torch.nn.utils.clip_grads_with_norm_(sharded.parameters(), 1.0, norm)
            optimizer.step()
            optimizer.zero_grad()
    optimizer = adam(whole.train())
    for batches in steps if world.rank == 0 else []:
        theirs.append(backward_of_mean_loss(whole, batches))
        torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return ours, theirs


@pytest.mark.parametrize(
    ("family", "size"), [pytest.param("qwen3_moe", 4, marks=pytest.mark.slow), ("mixtral", 2)]
)
def test_fifty_steps_follow_the_unsharded_loss(ranks, device, family, size):
    results = ranks.run(size, device, train, family)
    ours = torch.tensor([losses for losses, _ in results]).mean(dim=0)
    theirs = torch.tensor(results[0][1])
    worst = (ours - theirs).abs().max()
    print(f"loss {theirs[0]:.3f} to {theirs[-1]:.3f}, largest difference {worst:.1e}")
    assert worst < 1e-3
    assert theirs[-5:].mean() < theirs[:5].mean() - 0.3


def save_and_load(world, folder):
    """Also shards over a group that exists, on the CPU, and moves the model afterwards."""
    whole, sharded, ids = build("granitemoe"), build("granitemoe"), text(world, 0, 5)
    earlier = sharded(ids.cpu()).logits
    with world.group(hidden=32, num_experts=EXPERTS, top_k=4) as group:
        assert nn.shard_experts(sharded, group) is group
        output = sharded.to(world.device)(ids, labels=ids)
        output.loss.backward()
    assert difference(output.logits, earlier) < 2e-5
    state = nn.full_state_dict(sharded)
    if world.rank == 0:
        sharded.save_pretrained(folder, state_dict=state)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(loaded.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_sharded_model_saves_as_a_whole_one(ranks, device, tmp_path):
    ranks.run(3, device, save_and_load, tmp_path)


def copied(world):
    whole, sharded, group = pair(world, "gpt_oss")
    ids, options = text(world, world.rank, 4), {"max_new_tokens": 2 + world.rank}
    with group:
        twin = copy.deepcopy(sharded)
        for parameter in sharded.parameters():
            parameter.data.zero_()
        assert twin.generate(ids, **options).tolist() == whole.generate(ids, **options).tolist()
        with pytest.raises(tokenyard.ArgumentTypeError, match="state_dict"):
            pickle.dumps(twin)


def test_a_copy_of_a_model_shares_only_its_group(ranks):
    ranks.run(2, "cpu", copied)


def compile_whole(world):
    whole, sharded, group = pair(world, "gpt_oss", decode_capacity="worst_case", timeout=120)
    ids = text(world, world.rank, 4)
    torch.compiler.reset()
    with group, torch.no_grad():
        logits = torch.compile(sharded, fullgraph=True, backend="aot_eager")(ids).logits
    assert difference(logits, whole(ids).logits) < 2e-5


@pytest.mark.slow
def test_a_sharded_model_compiles_whole(ranks):
    ranks.run(2, "cpu", compile_whole)


class Scaled(torch.nn.Module):
    """A factor for each expert, which only its own `forward` knows of."""

    def extend(self):
        self.factors = torch.nn.Parameter(1 + torch.rand(EXPERTS))

    def forward(self, x, ids, weights):
        return super().forward(x, ids, weights * self.factors[ids])


class Squashed(Scaled):
    def forward(self, x, ids, weights):
        return super().forward(x, ids, weights).tanh()


class LearnedActivation(torch.nn.Module):
    def extend(self):
        self.act_fn = torch.nn.PReLU()


def with_extras(family, extra):
    model = build(family)
    for experts in (layer.mlp.experts for layer in model.model.layers):
        members = {"extend": extra.extend}
        bases = (extra, type(experts)) if issubclass(extra, Scaled) else (type(experts),)
        experts.__class__ = type(extra.__name__, bases, members)
        experts.extend()
    return model


def more_than_matrices(world, extra, **options):
    if isinstance(extra, str):
        whole = build(extra).to(world.device)
    else:
        whole = with_extras("olmoe", extra).to(world.device)
    sharded, batches = copy.deepcopy(whole), texts(world)
    with nn.shard_experts(sharded, **options) as group, nan_in_fresh_memory():
        if group.spare_experts:
            nn.rebalance(sharded, min_replicas=2)
        backward_of_mean_loss(sharded, [batches[world.rank]])
        nn.average_gradients(sharded)
        ours = {name: p.grad for name, p in sharded.named_parameters()}
        ours |= {name: ours[name].full_tensor() for name in nn.sharded_parameters(sharded)}
    backward_of_mean_loss(whole, batches)
    for name, parameter in whole.named_parameters():
        assert parameter.grad is None or difference(ours[name], parameter.grad) < 1e-4, name


@pytest.mark.parametrize(
    "options",
    [
        {"placement": [2, 0, 0, 2, 2, 0, 2, 2]},
        {"spare_experts": 3, "decode_capacity": "worst_case"},
    ],
    ids=["an empty rank", "replicas and spare rows"],
)
@pytest.mark.parametrize("extra", [Scaled, LearnedActivation, "ergo"])
def test_experts_with_more_than_matrices(ranks, device, extra, options):
    if isinstance(extra, str) and extra not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    ranks.run(3, device, more_than_matrices, extra, **options)


def refusals(world):
    def refused(model, message, *group, **options):
        before = {name: value.shape for name, value in model.state_dict().items()}
        with pytest.raises(tokenyard.ArgumentError, match=message):
            nn.shard_experts(model, *group, **options)
        assert before == {name: value.shape for name, value in model.state_dict().items()}

    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(**COMMON))
    refused(dense, "LlamaForCausalLM has no experts")
    refused(build("mixtral", torch.float64), "layers.0.mlp.experts.gate_up_proj .* torch.float64")
    unscaled = build("mixtral")
    unscaled.model.layers[1].mlp.experts.to(torch.float8_e4m3fn)
    refused(unscaled, "layers.1.mlp.experts.gate_up_proj .* torch.float8_e4m3fn")
    refused(with_extras("mixtral", Squashed), "layers.0.mlp.experts, a .* not a weighted sum")

    model = build("mixtral")
    refused(model, "top_k is 1, but the model's is 2", top_k=1)
    with world.group(hidden=32, num_experts=6, top_k=2) as group:
        refused(model, "has 6 experts, but the model has 8", group)
        refused(model, "max_tokens cannot be set", group, max_tokens=4)
    with nn.shard_experts(model):
        refused(model, "already sharded")


def test_a_refused_model_gets_a_reason_and_is_left_alone(ranks):
    ranks.run(2, "cpu", refusals)
