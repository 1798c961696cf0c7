"""The gradients of `Group.layer`, against autograd on all experts in one process."""

import contextlib
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tokenyard
from reference import experts_of, same
from test_layer import EXPERTS, GPT_OSS, Model, is_hopper, to
from test_nn import nan_in_fresh_memory


def gradient_of(batch, rank):
    return torch.randn(batch[0].shape, generator=torch.Generator().manual_seed(rank))


def expected_gradients(model, tokens):
    """Of each rank's x and weights, and of all experts' parameters."""
    whole = {k: v.float().clone().requires_grad_() for k, v in model.stored.items()}
    plain = Model(model.hidden, gated=model.gated, **model.options)
    activate = plain.activate
    # Rounded as the kept ones are, since that decides on which side of a clamp they lie.
    plain.activate = lambda h: activate(h + (h.to(model.dtype).float() - h).detach())
    plain.stored = plain.meant = whole
    of_tokens = []
    for rank, count in enumerate(tokens):
        x, ids, weights = batch = model.batch(count, rank)
        x, weights = x.float().requires_grad_(), weights.requires_grad_()
        plain.expected(x, ids, weights).backward(gradient_of(batch, rank).to(model.dtype).float())
        of_tokens.append((x.grad, weights.grad))
    return of_tokens, {name: tensor.grad for name, tensor in whole.items()}


def near(found, expected, dtype):
    """Each token and each expert is judged alone."""
    assert found.shape == expected.shape
    errors = (found.cpu().float() - expected).flatten(1).norm(dim=1)
    sizes = expected.flatten(1).norm(dim=1)
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    assert (errors <= tolerance * (sizes + sizes.mean())).all(), (errors / sizes).max()


def leaves(world, model, tokens, seats=None):
    x, ids, weights = to(world, model.batch(tokens[world.rank], world.rank))
    experts = model.local(world, seats)
    for tensor in (x, weights, *experts[:6]):
        if tensor is not None:
            tensor.requires_grad_()
    return x, ids, weights, experts


def backward(world, y, *inputs):
    y.backward(gradient_of(inputs, world.rank).to(y.device, y.dtype))


def check(world, model, tokens, x, weights, experts):
    of_tokens, of_experts = expected_gradients(model, tokens)
    near(x.grad, of_tokens[world.rank][0], model.dtype)
    near(weights.grad, of_tokens[world.rank][1], model.dtype)
    mine = experts_of(world.rank, world.size, EXPERTS)
    for name, expected in of_experts.items():
        near(getattr(experts, name).grad, expected[mine], model.dtype)


FORMS = [
    {},
    {"hidden": 37, "inner": 21, "activation": "gelu_tanh", "dtype": torch.float32},
    {"hidden": 64, "activation": "relu_squared", "gated": False, "bias": True},
    {"hidden": 64, "inner": 40, "transposed": True, "bias": True, "dtype": torch.float32} | GPT_OSS,
    {"hidden": 264, "inner": 392, "activation": "gelu", "transposed": True},
    {"hidden": 72, "inner": 264, "activation": "gelu_tanh", "interleaved": True, "bias": True},
    {"hidden": 64, "inner": 136, "transposed": True} | GPT_OSS,
]


def forms(world, tokens, options, path):
    for form in FORMS:
        model = Model(**form)
        with model.group(world, 300) as group, nan_in_fresh_memory():
            x, _, weights, experts = inputs = leaves(world, model, tokens)
            if is_hopper(world) and model.dtype == torch.bfloat16:
                assert group.layer_path(experts, most_tokens=options.get("most_tokens")) == path
            y = group.layer(*inputs, **options)
            with torch.no_grad():
                same(y, group.layer(*inputs, **options))
            backward(world, y, x)
            check(world, model, tokens, x, weights, experts)


@pytest.mark.parametrize(
    ("tokens", "options", "path"),
    [
        ([9, 0], {"capacity": 64}, "fused"),
        ([600, 310], {"most_tokens": 600}, "fused"),
        ([700, 310], {"most_tokens": 700, "capacity": 1500}, "kernels"),
        ([5, 3, 1, 0, 2, 4], {"most_tokens": 5}, "kernels"),  # one rank has no expert
        pytest.param([5, 3, 1, 0, 290, 4], {}, "fused", marks=pytest.mark.slow),
    ],
)
def test_every_gradient(ranks, device, tokens, options, path):
    ranks.run(len(tokens), device, forms, tokens, options, path)


def gradients_of_tokens(world, max_tokens):
    model, tokens = Model(hidden=512, inner=384), [2000] + [300] * (world.size - 1)
    with model.group(world, max_tokens) as group:
        x, _, weights, _ = inputs = leaves(world, model, tokens)
        backward(world, group.layer(*inputs, most_tokens=2000), x)
        return (x.grad.cpu(), weights.grad.cpu()) if is_hopper(world) else ()


@pytest.mark.cuda
def test_a_tokens_gradients_have_the_same_bits_in_every_way(ranks):
    ways = (1, 2000), (3, 2000), (2, 700), (2, 200)
    first, *others = (ranks.run(size, "cuda", gradients_of_tokens, most)[0] for size, most in ways)
    for other in others:
        for found, expected in zip(other, first, strict=True):
            same(found, expected)


def captured(world, max_tokens):
    model, tokens = Model(), [max_tokens, 7]
    with model.group(world, max_tokens) as group:
        x, _, weights, experts = inputs = leaves(world, model, tokens)
        wanted, graph = (x, weights, *experts[:2]), torch.cuda.CUDAGraph()
        grad = gradient_of(inputs, world.rank).to(x.device, x.dtype)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            torch.autograd.grad(group.layer(*inputs), wanted, grad)
        with torch.cuda.graph(graph):
            gradients = torch.autograd.grad(group.layer(*inputs), wanted, grad)
        world.barrier()
        for _ in range(3):
            graph.replay()
        for leaf, gradient in zip(wanted, gradients, strict=True):
            leaf.grad = gradient
        check(world, model, tokens, x, weights, experts)


@pytest.mark.cuda
@pytest.mark.parametrize("max_tokens", [20, 300])
def test_a_step_in_a_graph(ranks, max_tokens):
    ranks.run(2, "cuda", captured, max_tokens)


def some_gradients(world):
    """Rank 0 trains only its router, and rank 1 only its down projections."""
    model, tokens = Model(), [6, 11]
    of_tokens, of_experts = expected_gradients(model, tokens)
    with model.group(world, 16) as group:
        x, ids, weights = to(world, model.batch(tokens[world.rank], world.rank))
        experts = model.local(world)
        trained = (experts.down if world.rank else weights).requires_grad_()
        backward(world, group.layer(x, ids, weights, experts), x)
        mine = experts_of(1, world.size, EXPERTS)
        near(trained.grad, of_experts["down"][mine] if world.rank else of_tokens[0][1], model.dtype)


def test_ranks_may_differ_in_what_they_train(ranks, device):
    ranks.run(2, device, some_gradients)


def checkpointed(world):
    model, tokens, inner = Model(), [6, 11], []

    def block(x):
        inner.append(weakref.ref(hidden := x * 1))
        return group.layer(hidden, ids, weights, experts)

    with model.group(world, 16) as group:
        x, ids, weights, experts = leaves(world, model, tokens)
        y = checkpoint(block, x, use_reentrant=False)
        assert inner[0]() is None
        backward(world, y, x)
        check(world, model, tokens, x, weights, experts)


def test_a_checkpoint_frees_its_input(ranks, device):
    ranks.run(2, device, checkpointed)


def routed_otherwise_again(world):
    """As a router with noise may. The gradients are those of the second routing."""
    model, tokens = Model(), [6, 11]
    with model.group(world, 16) as group:
        x, ids, weights, experts = leaves(world, model, tokens)
        routings = iter([ids.roll(1, 0), ids])
        y = checkpoint(
            lambda x: group.layer(x, next(routings), weights, experts, capacity=64),
            x,
            use_reentrant=False,
        )
        backward(world, y, x)
        check(world, model, tokens, x, weights, experts)


def test_a_checkpoint_keeps_rows_with_their_plan(ranks, device):
    ranks.run(2, device, routed_otherwise_again)


def replicas(world):
    """Each seat gets the gradient of its own rows."""
    model, tokens = Model(dtype=torch.float32), [20, 13]
    seats = [(3 * seat + 1) % EXPERTS for seat in range(EXPERTS + world.size)]
    with model.group(world, 20, spare_experts=1) as group:
        placement = group.placement(seats)
        x, *_, experts = inputs = leaves(world, model, tokens, placement.local_experts)
        backward(world, group.layer(*inputs, placement=placement), x)
        total = torch.zeros(EXPERTS, *experts.up.shape[1:])
        total.index_add_(0, torch.tensor(placement.local_experts), experts.up.grad.cpu())
        torch.distributed.all_reduce(total)
        near(total, expected_gradients(model, tokens)[1]["up"], model.dtype)

        for change in (lambda: placement.set(seats[::-1]), group.recover):
            torch.autograd.grad(group.layer(*inputs, placement=placement).sum(), x)
            y = group.layer(*inputs, placement=placement)
            change()
            with pytest.raises(tokenyard.ArgumentError, match="changed since"):
                backward(world, y, x)


def test_placements_and_their_changes(ranks, device):
    ranks.run(2, device, replicas)


def mistakes(world, options):
    """Each raises on both ranks, and leaves them in step."""
    model, tokens = Model(bias=True), [600, 313]
    with model.group(world, 300) as group:

        def layer(inputs, tag=0):
            return group.layer(*inputs, most_tokens=600, tag=tag, **options)

        @contextlib.contextmanager
        def raises(kind, match):
            """A GPU reports a mistake later, and once for each round that it has failed."""
            with pytest.raises(kind, match=match):
                yield
                group.synchronize()
            for _ in range(4):
                with contextlib.suppress(tokenyard.Error):
                    group.synchronize()

        inputs = leaves(world, model, tokens)
        with raises(tokenyard.MismatchError, "tag"):
            layer(inputs, tag=world.rank)

        both = layer(inputs), layer(inputs)
        with raises(tokenyard.MismatchError, "plan"), nan_in_fresh_memory():
            both[world.rank].sum().backward()
        for leaf in (inputs[0], inputs[2], *inputs[3][:6]):
            assert leaf is None or leaf.grad is None or not leaf.grad.any()

        with raises(tokenyard.ArgumentError, "no second derivative"):
            torch.autograd.grad(layer(inputs).sum(), inputs[0], create_graph=True)

        y = layer(inputs)
        if world.rank == 0:
            inputs[3].down.detach().mul_(2)
        with raises(Exception, "rank 0" if world.rank else "inplace operation"):
            y.sum().backward()

        x, _, weights, experts = inputs = leaves(world, model, tokens)
        backward(world, layer(inputs), x)
        check(world, model, tokens, x, weights, experts)


@pytest.mark.parametrize("options", [{}, {"capacity": 2400}])
def test_mistakes(ranks, device, options):
    ranks.run(2, device, mistakes, options)
