"""Low-latency dispatch in NVFP4."""

import pytest
import torch

import deep_ep
from contract import CAP, FP8, Traffic, close, dequantise_fp4, quantise_fp4, same, untile
from test_low_latency_mode import check_packed, dispatch, finish


def make(world, shrinks):
    return deep_ep.Buffer(world.process_group, low_latency_mode=True, enable_shrink=shrinks)


def check_layer(buffer, traffic, rows, scales, handle, wanted, global_scale=1.0):
    check_packed(traffic, rows, wanted[0])
    check_packed(traffic, scales, wanted[1])
    results = traffic.run_packed(dequantise_fp4(rows, scales, global_scale))
    y = buffer.low_latency_combine(results, traffic.ids, traffic.weights, handle)[0]
    close(y, traffic.layer(dequantise_fp4(*wanted, global_scale)))


def cast(world, hooked):
    buffer, traffic, rows = make(world, hooked), Traffic(world), world.size * CAP
    for shape, factor in (((), 64.0), ((32,), 0.25), (None, 1.0)):
        given = None if shape is None else torch.full(shape, factor, device=world.device)
        (values, tiles), counts, handle, *end = dispatch(
            buffer, traffic, use_nvfp4=True, x_global_scale=given, return_recv_hook=hooked
        )
        finish(*end)
        assert (values.shape, values.dtype) == ((rows, 128, traffic.local), torch.uint8)
        assert (tiles.shape, tiles.dtype) == ((32, 4, -(-rows // 128), 4, 4, traffic.local), FP8)
        assert counts.tolist() == traffic.counts and values.permute(2, 0, 1).is_contiguous()
        wanted = quantise_fp4(traffic.all_x, factor)
        arrived = values.permute(2, 0, 1), untile(tiles, rows)
        check_layer(buffer, traffic, *arrived, handle, wanted, factor)
    check_packed(traffic, dispatch(buffer, traffic, x_global_scale=given)[0], traffic.all_x)
    with pytest.raises(ValueError, match="use_fp8=False"):
        dispatch(buffer, traffic, use_fp8=True, use_nvfp4=True)


@pytest.mark.parametrize("hooked, island", [(False, None), (True, 2)])
def test_a_cast(run, hooked, island):
    run(cast, hooked, island=island, size=6)


def already_cast(world, hooked):
    buffer, traffic = make(world, hooked), Traffic(world)
    wanted, per_token = quantise_fp4(traffic.all_x), traffic.draw(1, torch.float32)[:, 0]
    x, scales = (traffic.mine(t.view(torch.uint8)) for t in wanted)

    def send(scales, **options):
        arrived, _, handle, *end = buffer.low_latency_dispatch_fp4(
            x, scales, traffic.ids, CAP, 32, return_recv_hook=hooked, **options
        )
        finish(*end)
        return arrived, handle

    with pytest.raises(
        RuntimeError, match=r"the second \[24, 16\]" if world.rank == 2 else "rank 2"
    ):
        send(scales[:, 1:] if world.rank == 2 else scales)
        buffer._low_latency.made[0].synchronize()
    arrived, handle = send(scales)
    check_layer(buffer, traffic, *arrived, handle, wanted)
    options = {"per_token_scale": traffic.mine(per_token), "swizzle_scales": True}
    (rows, tiles, per_row), handle = send(scales, **options)
    check_layer(buffer, traffic, rows, untile(tiles, rows.shape[1]), handle, wanted)
    for found, (tokens, _) in zip(per_row, traffic.pairs, strict=True):
        same(found[: len(tokens)], per_token[tokens])


@pytest.mark.parametrize("hooked", [False, True])
def test_tokens_that_are_already_cast(run, hooked):
    run(already_cast, hooked, size=4)
