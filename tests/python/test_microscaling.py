"""MXFP8 and NVFP4, against plain PyTorch and against torchao."""

import sys
from functools import partial

import pytest
import torch

import tokenyard
from reference import Case, arrivals, mxfp8, same

LIMITS = {"hidden": 160, "num_experts": 4, "top_k": 2, "max_tokens": 16}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def plain_nvfp4(x, global_scale):
    groups = x.float().unflatten(1, (-1, 16))
    scales = (global_scale * (groups.abs().amax(2) / 6)).clamp(max=448).to(torch.float8_e4m3fn)
    wide = scales.float()[..., None]
    scaled = groups * torch.where(wide > 0, global_scale / wide, 0)
    evens_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # so that they win ties
    distances = (scaled.abs().clamp(max=6).double()[..., None] - FP4[evens_first]).abs()
    codes = evens_first[distances.argmin(-1)]
    undone = FP4[codes].copysign(groups) * (wide / global_scale)
    codes = (codes + 8 * groups.signbit()).flatten(1).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales, undone.flatten(1)


PLAIN = {"mxfp8": lambda x, _: mxfp8(x), "nvfp4": plain_nvfp4}


def spread_case(world, group, tokens):
    """Its groups of channels have magnitudes far apart."""
    case = Case(world, group, tokens)
    generator = torch.Generator().manual_seed(1)
    for batch in case.batches:
        powers = torch.randint(-3, 5, (len(batch.x), group.hidden // 16), generator=generator)
        noise = torch.randn(batch.x.shape, generator=generator)
        batch.x = (noise * powers.exp2().repeat_interleave(16, 1)).bfloat16()
    case.batch = case.home.to(world.device)
    return case


def same_bytes(actual, expected):
    same(actual.view(torch.uint8), expected.view(torch.uint8))


def padded(scales):
    return torch.nn.functional.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4))


def unblocked(blocks, rows, columns):
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    return blocks.cpu().view(torch.uint8)[
        row // 128, column // 4, row % 32, row % 128 // 32, column % 4
    ]


def layouts(world, cast):
    g = torch.tensor(37.3)
    options = {"cast": cast} | ({"global_scale": g.to(world.device)} if cast == "nvfp4" else {})
    with world.group(**LIMITS) as group:
        for tokens in ([9, 16], [130, 70]):
            case = spread_case(world, group, tokens)
            rows, scales, undone = PLAIN[cast](arrivals(case.batches, case.experts).rows, g)
            plain = group.dispatch(*case.batch, **options)
            columns = group.dispatch(*case.batch, column_major_scales=True, **options)
            blocked = group.dispatch(*case.batch, blocked_scales=True, **options)
            assert (plain.rows.dtype, plain.scales.dtype) == (rows.dtype, scales.dtype)
            assert (columns.scales.dtype, columns.scales.stride(0)) == (torch.int32, 1)
            same_bytes(plain.scales, padded(scales))
            same_bytes(columns.scales.contiguous(), padded(scales))
            same(unblocked(blocked.scales, *padded(scales).shape), padded(scales))
            for routed in (plain, columns, blocked):
                same_bytes(routed.rows, rows)
                same(routed.dequantize(), undone.bfloat16())

            given = [torch.empty_like(plain.scales), torch.empty_like(blocked.scales).flatten()]
            for mine, is_blocked in zip(given, (False, True), strict=True):
                out = tokenyard.Outputs(torch.empty_like(plain.rows), mine)
                result = group.dispatch(*case.batch, out=out, blocked_scales=is_blocked, **options)
                assert result.scales is mine
                same(result.dequantize(), undone.bfloat16())
            same_bytes(given[0], plain.scales)
            same(unblocked(given[1].view_as(blocked.scales), *padded(scales).shape), padded(scales))

        expected = arrivals(case.batches, case.experts, expert_stride=200)
        _, scales, undone = PLAIN[cast](expected.rows, g)
        pending = group.dispatch_send(*case.batch, lend=True, expert_stride=200, **options)
        routed = pending.receive(blocked_scales=True)
        for e, count in enumerate(expected.counts):
            wanted = padded(scales)[200 * e :][:count]
            same(unblocked(routed.scales[e], *wanted.shape), wanted)
        held = expected.ids >= 0
        same(routed.dequantize().cpu()[held], undone.bfloat16()[held])


@pytest.mark.parametrize("cast", PLAIN)
def test_layouts(ranks, device, cast):
    ranks.run(2, device, layouts, cast)


def as_torchao(world, folder):
    sys.path.append(folder)
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    with world.group(**LIMITS | {"hidden": 256}) as group:
        case = spread_case(world, group, [200])
        x = arrivals(case.batches, case.experts, alignment=128)
        held, g = x.ids >= 0, torch.tensor(16.0)
        for (scales, rows), options in [
            (to_mx(x.rows, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL), {"cast": "mxfp8"}),
            (
                nvfp4_quantize(x.rows, 16, 1 / g),
                {"cast": "nvfp4", "global_scale": g.to(world.device)},
            ),
        ]:
            routed = group.dispatch(*case.batch, alignment=128, blocked_scales=True, **options)
            same_bytes(routed.rows, rows)
            same_bytes(
                routed.scales.flatten(),
                to_blocked(scales.view(torch.uint8) * held[:, None]).flatten(),
            )


def test_as_torchao(ranks, device, request):
    if not (folder := request.config.getoption("--frameworks")):
        pytest.skip("needs --frameworks")
    ranks.run(1, device, as_torchao, str(folder.resolve()))


def quantised_before(world):
    with world.group(**LIMITS) as group:
        case = spread_case(world, group, [12, 5])
        rows, scales, _ = plain_nvfp4(case.home.x, torch.tensor(1.0))
        rows, scales = rows.to(world.device), padded(scales).to(world.device)
        ours = group.dispatch(*case.batch, cast="nvfp4")
        routed = group.dispatch(
            rows, case.batch.ids, scales=scales.view(torch.int32), blocked_scales=True
        )
        same(routed.rows, ours.rows)
        same_bytes(unblocked(routed.scales, *ours.scales.shape), ours.scales)


def test_rows_that_were_quantised_before(ranks, device):
    ranks.run(2, device, quantised_before)


def straight_through(world):
    with world.group(**LIMITS) as group:
        x, ids, _ = spread_case(world, group, [9, 7]).batch
        g = torch.full([1], 8.0, device=world.device)

        def step(x):
            options = {"cast": "nvfp4", "global_scale": g, "blocked_scales": True}
            routed = group.dispatch(x, ids, capacity=40, **options)
            return group.combine(routed.dequantize(), routed)

        copies = (ids >= 0).sum(1, keepdim=True).cpu()
        for function in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
            leaf = x.clone().requires_grad_()
            y = function(leaf)
            y.sum().backward()
            same(y, (plain_nvfp4(x.cpu(), g.cpu())[2].bfloat16().float() * copies).bfloat16())
            same(leaf.grad, copies.expand_as(x).bfloat16())


def test_gradients_pass_straight_through(ranks, device):
    ranks.run(2, device, straight_through)


def changed_scale(world):
    with world.group(**LIMITS) as group:
        case = spread_case(world, group, [9])
        x, ids, _ = case.batch
        rows = arrivals(case.batches, case.experts).rows
        expected = plain_nvfp4(rows, torch.tensor(8.0))[2].bfloat16()

        def whole(g):
            routed = group.dispatch(x, ids, capacity=len(rows), cast="nvfp4", global_scale=g)
            g.mul_(4)
            return routed

        def halves(g, lend):
            pending = group.dispatch_send(x, ids, cast="nvfp4", global_scale=g, lend=lend)
            g.mul_(4)
            return pending.receive()

        compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
        for step in (
            lambda g: whole(g).dequantize(),
            lambda g: halves(g, False).dequantize(),
            lambda g: halves(g, True).dequantize(),
            lambda g: compiled(whole)(g).dequantize(),
            compiled(lambda g: whole(g).dequantize()),
        ):
            same(step(torch.full([1], 8.0, device=world.device)), expected)


def test_the_global_scale_may_change_after_the_call(ranks, device):
    ranks.run(1, device, changed_scale)


def refusals(world):
    with world.group(**LIMITS) as group:
        case = Case(world, group, [4])
        x, ids, _ = case.batch
        one, some = torch.ones(1, device=world.device), x[:, :4].view(torch.uint8)
        for words, rows, options in [
            ("hidden is 48, but .* multiple of 32", x[:, :48], {"cast": "mxfp8"}),
            ("has its own", x, {"cast": "nvfp4", "scale_format": "ue8m0"}),
            ("needs cast 'nvfp4'", x, {"cast": "mxfp8", "global_scale": one}),
            (r"global_scale has shape \[2\]", x, {"cast": "nvfp4", "global_scale": one.repeat(2)}),
            ("must be a tensor", x, {"cast": "nvfp4", "global_scale": 2.0}),
            ("need a cast", x, {"blocked_scales": True}),
            (
                "choose one",
                x,
                {"cast": "mxfp8", "blocked_scales": True, "column_major_scales": True},
            ),
            ("view.torch.int32", x, {"scales": some, "blocked_scales": True}),
            (
                "flattened",
                x,
                {
                    "cast": "mxfp8",
                    "blocked_scales": True,
                    "out": tokenyard.Outputs(scales=some.clone()),
                },
            ),
        ]:
            with pytest.raises(tokenyard.Error, match=words):
                group.dispatch(rows, ids, **options)
        case.round_trip(group)


def test_refusals(ranks, device):
    ranks.run(1, device, refusals)
