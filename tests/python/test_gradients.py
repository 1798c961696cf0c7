"""Gradients against autograd on the unsharded layer, eagerly and compiled."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tokenyard
from reference import SMALL, Batch, Case, dequantise, layer, run_experts, same
from tokenyard._calls import autograd, ops, tracing
from tokenyard._calls.arguments import BLOCKED, COLUMN_MAJOR, Results, Tokens

TOKENS = [7, 0, 16]


def loss_of(y):
    return (y.float() * (torch.arange(y.numel(), device=y.device).view(y.shape) % 3 - 1)).sum()


def check_gradients(case, step, frozen=(), reference=layer):
    """`step(x, ids, weights, gains)` must act as `reference`, and so must its gradients."""
    batches = [batch.to("cpu") for batch in case.batches]
    home = batches[[batch is case.home for batch in case.batches].index(True)]
    all_gains = case.all_gains.clone().requires_grad_()
    home.x.requires_grad_()
    home.weights.requires_grad_()
    sum(loss_of(reference(batch, all_gains)) for batch in batches).backward()
    expected = {
        "x": home.x.grad,
        "weights": home.weights.grad,
        "gains": all_gains.grad[case.experts],
    }

    x, ids, weights = case.batch.to(case.gains.device)
    leaves = {"x": x, "weights": weights, "gains": case.gains.clone()}
    for name, leaf in leaves.items():
        leaf.requires_grad_(name not in frozen)
    y = step(x, ids, weights, leaves["gains"])
    same(y, reference(home, all_gains))
    loss_of(y).backward()
    for name in leaves.keys() - frozen:
        same(leaves[name].grad, expected[name])


def moe(group, x, ids, weights, gains, sum="exact", **options):
    routed = group.dispatch(x, ids, weights, **options)
    return group.combine(run_experts(routed, gains), routed, sum=sum)


def layouts(world):
    with world.group(**SMALL) as group:
        case = Case(world, group, TOKENS, dtype=torch.float32)
        for options in [
            {},
            {"sum": "per_rank"},
            {"layout": "rank"},
            {"alignment": 8},
            {"capacity": "worst_case"},
            {"capacity": "worst_case", "layout": "rank"},
            {"expert_stride": 40, "sum": "per_rank"},
        ]:
            check_gradients(case, functools.partial(moe, group, **options))
        for dtype in (torch.bfloat16, torch.float16):
            check_gradients(
                Case(world, group, [50, 0, 9], dtype=dtype), functools.partial(moe, group)
            )
        check_gradients(Case(world, group, [0, 0, 0]), functools.partial(moe, group))


@pytest.fixture(params=[False, True], ids=["plain", "poisoned"])
def poison(request):
    return request.param


def poisoned(world, function, poison):
    """In deterministic mode, whatever `torch.empty` returns is full of NaN."""
    torch.use_deterministic_algorithms(poison)
    try:
        function(world)
    finally:
        torch.use_deterministic_algorithms(False)


def test_layouts(ranks, device, poison):
    ranks.run(3, device, poisoned, layouts, poison)


def other_ways(world):
    def weights_at_home(x, ids, weights, gains):
        routed = group.dispatch(x, ids, capacity="worst_case")
        return group.combine(run_experts(routed, gains), routed, weights=weights)

    def weights_by_hand(x, ids, weights, gains):
        routed = group.dispatch(x, ids, weights)
        results = run_experts(routed, gains) * routed.weights[:, None]
        return group.combine(results, routed, weights=False)

    def replayed(x, ids, weights, gains):
        plan = group.dispatch(x.detach(), ids).plan
        routed = group.dispatch(x, topk_weights=weights, replay=plan)
        return group.combine(run_experts(routed, gains), routed)

    def in_halves(x, ids, weights, gains):
        routed = group.dispatch_send(x, ids, weights, lend=True).receive()
        return group.combine_send(run_experts(routed, gains), routed, lend=True).receive()

    def in_place(x, ids, weights, gains):
        routed = group.dispatch(x, ids, weights)
        results = buffer.acquire(routed.rows.shape, x.dtype).copy_(run_experts(routed, gains))
        y = group.combine(results, routed, buffer=buffer)
        buffer.acquire(routed.rows.shape, x.dtype).fill_(torch.nan)
        return y

    def with_extras(x, ids, weights, gains):
        routed = group.dispatch(x, ids, weights)
        results = run_experts(routed, gains)
        y, side = group.combine(results, routed, bias=(x, 2 * x), side=routed.weights * 2)
        return y + side.sum(1, keepdim=True)

    def extras(batch, gains):
        side = 2 * (batch.weights * (batch.ids >= 0)).sum(1, keepdim=True)
        return layer(batch, gains) + 3 * batch.x + side

    with world.group(**SMALL) as group:
        buffer = group.create_buffer(1 << 16)
        case = Case(world, group, TOKENS, dtype=torch.float32)
        for step in (weights_at_home, weights_by_hand, replayed, in_halves, in_place, in_place):
            check_gradients(case, step)
        check_gradients(case, with_extras, reference=extras)


def test_other_ways(ranks, device):
    ranks.run(3, device, poisoned, other_ways, True)


def uneven_needs(world):
    def skips_idle_experts(x, ids, weights, gains):
        routed = group.dispatch(x, ids, weights)
        idle = len(routed.rows) == 0
        results = torch.empty_like(routed.rows) if idle else run_experts(routed, gains)
        return group.combine(results, routed)

    with world.group(**SMALL) as group:
        case = Case(world, group, TOKENS, dtype=torch.float32)
        step = functools.partial(moe, group)
        check_gradients(case, step, frozen=[["x"], ["weights"], ["gains"]][world.rank])
        check_gradients(case, step, frozen=["x", "weights"])
        check_gradients(case, step, frozen=[["x", "gains"], ["weights", "gains"], []][world.rank])

        # A rank whose dispatch needs no gradient at all skips its backward. That must be an error.
        x, ids, weights = case.batch.to(world.device)
        routed = group.dispatch(x.requires_grad_(world.rank != 1), ids, weights)
        with pytest.raises(tokenyard.MismatchError):
            routed.rows.sum().backward() if world.rank != 1 else step(*case.batch, case.gains)
            group.synchronize()

        for batch in (*case.batches, case.batch):
            batch.ids %= 4  # all on rank 0
        check_gradients(case, skips_idle_experts, frozen=["gains"] if world.rank else [])


def test_ranks_that_need_different_gradients(ranks, device):
    ranks.run(3, device, uneven_needs)


def two_layers(step, x, ids, weights, gains):
    return step(step(x, ids, weights, gains), ids.flip(1), weights, gains)


def two_plain_layers(batch, gains):
    return layer(Batch(layer(batch, gains), batch.ids.flip(1), batch.weights), gains)


def checkpointed(world):
    with world.group(**SMALL) as group:
        case = Case(world, group, TOKENS, dtype=torch.float32, hidden=4)
        for reentrant in (False, True):
            for options in ({}, {"layout": "rank", "capacity": "worst_case"}):
                step = functools.partial(moe, group, **options)
                step = functools.partial(checkpoint, step, use_reentrant=reentrant)
                check_gradients(case, functools.partial(two_layers, step), (), two_plain_layers)
        keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.cat.default])
        step = functools.partial(moe, group)
        check_gradients(
            case, functools.partial(checkpoint, step, use_reentrant=False, context_fn=keep)
        )
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
            check_gradients(case, functools.partial(moe, group))


def test_checkpointing(ranks, device):
    ranks.run(3, device, checkpointed)


def second_order(world):
    def curvature(y, x, weights):
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(loss_of(slope), (x, weights))

    with world.group(**SMALL) as group:
        case = Case(world, group, TOKENS, dtype=torch.float32, hidden=4)
        x, ids, weights = case.batch
        leaves = (x.requires_grad_(), weights.requires_grad_())
        actual = curvature(moe(group, x, ids, weights, case.gains), *leaves)
        expected = curvature(layer(case.batch, case.all_gains.to(world.device)), *leaves)
        torch.testing.assert_close(actual, expected)


def test_second_order(ranks, device):
    ranks.run(3, device, second_order)


class Float8Experts(torch.autograd.Function):
    """Reads FP8 rows, as a GEMM would, and returns their gradient in bfloat16."""

    @staticmethod
    def forward(ctx, grad_rows, rows, scales):
        return (rows.float() * scales).bfloat16()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None, None


def through_fp8(world, backend):
    def step(x, ids, weights, gains, by_hand=False, breaks=False, **options):
        routed = group.dispatch(x, ids, weights, **options)
        if breaks:
            torch._dynamo.graph_break()
        if by_hand:
            routed.rows = Float8Experts.apply(routed.grad_rows, routed.rows, routed.scales)
        else:
            routed.rows = routed.dequantize()
        # In FP8 these gradients would all be zero.
        return group.combine(run_experts(routed, gains).float() * 2**-20, routed)

    def reference(batch, gains, cast, scale_format="float", **_):
        x = batch.x + (dequantise(batch.x.detach(), cast, scale_format) - batch.x.detach())
        return layer(Batch(x.float(), batch.ids, batch.weights), gains) * 2**-20

    per_128 = {"cast": "fp8_per_128", "scale_format": "power_of_two"}
    per_token = {"cast": "fp8_per_token", "scale_format": "ue8m0"}
    with world.group(**SMALL | {"hidden": 400}) as group:
        for options in [
            per_128,
            per_128 | {"scale_format": "ue8m0", "expert_stride": 30, "column_major_scales": True},
            per_token | {"capacity": "worst_case", "breaks": True},
            per_token | {"scale_format": "power_of_two", "by_hand": True, "alignment": 4},
        ][: 1 if backend == "inductor" else None]:
            run = functools.partial(step, **options)
            if backend:
                torch.compiler.reset()
                run = torch.compile(run, backend=backend, fullgraph="breaks" not in options)
            case = Case(world, group, TOKENS, hidden=200)
            for batch in (*case.batches, case.batch):
                batch.x *= 1 + 2**-4  # too many bits for FP8
            frozen = ["gains", "x"] if world.rank == 1 else ["gains"]
            check_gradients(case, run, frozen, functools.partial(reference, **options))


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_gradients_pass_straight_through_a_cast(ranks, device, backend):
    ranks.run(2 if backend else 3, device, through_fp8, backend)


def without_gradients(world):
    with world.group(**SMALL) as group:
        x, ids, weights = Case(world, group, [4]).batch
        routed = group.dispatch(x, ids, weights.requires_grad_(), cast="fp8_per_128")
        y = group.combine(routed.rows.float() * routed.scales, routed)
        (slope,) = torch.autograd.grad(y.sum(), weights)
        torch.testing.assert_close(
            slope, x.float().sum(1, keepdim=True) * (ids >= 0), atol=1.5, rtol=0
        )

        x.requires_grad_()
        routed = group.dispatch(x, ids, weights, cast="fp8_per_128")
        with pytest.raises(tokenyard.ArgumentError, match=r"use routed.dequantize\(\)"):
            group.combine(routed.rows.float() * routed.scales, routed).sum().backward()
        with pytest.raises(tokenyard.ArgumentError, match="a dispatch with a cast"):
            group.dispatch(x, ids).dequantize()
        with pytest.raises(tokenyard.ArgumentError, match="no gradient"):
            group.dispatch(x.to(torch.float8_e5m2), ids)
        with pytest.raises(tokenyard.ArgumentError, match="no gradient"):
            group.dispatch(x, ids, out=x.new_empty(12, 64))
        with pytest.raises(tokenyard.ArgumentError, match="no gradient"):
            group.combine(routed.rows.float(), routed, out=torch.empty_like(y))
        changed = x.clone()
        pending = group.dispatch_send(changed, ids)
        changed += 1
        with pytest.raises(tokenyard.ArgumentError, match="changed between the halves"):
            pending.receive()


def test_what_has_no_gradient(ranks, device):
    ranks.run(1, device, without_gradients)


def compiled(world, backend, options):
    torch.compiler.reset()
    with world.group(**SMALL) as group:
        step = functools.partial(two_layers, functools.partial(moe, group, **options))
        step = torch.compile(step, fullgraph=True, backend=backend)
        batches = [[7, 3], [40, 35], [0, 9]] if backend == "aot_eager" else [[7, 3]]
        for tokens in batches:
            case = Case(world, group, tokens, dtype=torch.float32, hidden=4)
            check_gradients(case, step, (), two_plain_layers)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("aot_eager", {}),
        ("aot_eager", {"capacity": "worst_case", "layout": "rank"}),
        ("inductor", {}),
        ("inductor", {"capacity": "worst_case", "alignment": 4, "sum": "per_rank"}),
    ],
)
def test_compiled(ranks, backend, options):
    ranks.run(2, "cpu", compiled, backend, options)


@pytest.mark.cuda
@pytest.mark.slow
def test_compiled_on_a_gpu(ranks):
    ranks.run(2, "cuda", compiled, "inductor", {})


def compiled_in_other_ways(world):
    def unused_call(x, ids, weights, gains):
        group.dispatch(x.detach(), ids)
        return moe(group, x, ids, weights, gains)

    def in_halves(x, ids, weights, gains):
        routed = group.dispatch_send(x + 0, ids, weights, lend=True).receive()
        return group.combine(run_experts(routed, gains), routed)

    torch.compiler.reset()
    with world.group(**SMALL) as group:
        case = Case(world, group, [7, 3], dtype=torch.float32, hidden=4)
        step = functools.partial(moe, group)
        recomputed = functools.partial(checkpoint, step, use_reentrant=False)
        compile = functools.partial(torch.compile, backend="aot_eager")
        # Rank 0 stays eager, so it would miss any call that the compiler dropped.
        check_gradients(case, compile(unused_call, fullgraph=True, disable=world.rank == 0))
        check_gradients(case, compile(lambda *inputs: recomputed(*inputs), fullgraph=True))
        check_gradients(case, compile(step))
        check_gradients(case, compile(in_halves))


@pytest.mark.slow
def test_compiled_in_other_ways(ranks):
    ranks.run(2, "cpu", compiled_in_other_ways)


def operators(world):
    with world.group(**SMALL) as group:
        x, ids, weights = Case(world, group, [9]).batch
        sizes = (1, *group._plan_words)
        plain = (None, "float", 0, True, False, None)
        fp8 = ("fp8_per_128", "ue8m0", COLUMN_MAJOR, True, False, None)
        # Memory that a plan leaves unused differs from run to run, so no values are compared.
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        for options, capacity, encoding in [
            ({}, None, plain),
            ({"layout": "rank"}, "worst_case", fp8),
            ({"expert_stride": 9}, None, fp8),
            ({"overflow": "drop"}, 5, ("nvfp4", "float", BLOCKED, True, False, None)),
            ({"expert_stride": 9}, None, ("mxfp8", "float", BLOCKED, True, False, None)),
            ({}, 30, ("mxfp8", "float", COLUMN_MAJOR, True, False, None)),
            ({}, 30, ("nvfp4", "float", 0, True, False, None)),
        ]:
            shape = tracing._shape(group, Tokens(x, ids, **options), ids, capacity)
            inputs = (x, weights.requires_grad_(), None, ids, shape, sizes, *encoding)
            torch.library.opcheck(ops.dispatch.default, inputs, test_utils=checks)

        routed = group.dispatch(x.requires_grad_(), ids, weights)
        shape, *memory = routed._state
        torch.library.opcheck(ops.replay.default, (x, weights, None, *memory, shape, *plain))
        row_weights = routed.weights.detach()
        torch.library.opcheck(ops.straight_through, (x, weights, row_weights, *memory, shape, None))
        results = Results(routed.rows, routed, "exact", True, routed.weights * 2)
        inputs = [
            item.detach().requires_grad_(item.requires_grad) if torch.is_tensor(item) else item
            for item in autograd.combine_inputs(results, x)
        ]
        inputs[6] = None  # the link, which gets no gradient
        torch.library.opcheck(ops.combine.default, tuple(inputs))


def test_operators(ranks):
    ranks.run(1, "cpu", operators)
