"""Dispatch and combine against the reference, with every option."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tokenyard
from reference import (
    SMALL,
    Case,
    arrivals,
    check_routed,
    dequantise,
    layer,
    quantise,
    run_experts,
    same,
)

TOKENS = [7, 0, 16, 3]


def snippet(world, dtype, id_type, weight_type):
    group = tokenyard.Group(
        world.process_group, hidden=64, num_experts=10, top_k=3, device=world.device.type
    )
    assert (group.max_tokens, group.timeout) == (128, None)
    for tokens in (TOKENS, [0] * 4, [5, 700, 0, 129]):
        case = Case(world, group, tokens, dtype=dtype)
        x, topk_idx, topk_weights = case.batch
        routed = group.dispatch(x, topk_idx.to(id_type), topk_weights.to(weight_type))
        assert len(routed.rows) == sum(routed.host_counts) == routed.counts.sum()
        expert_outputs = torch.empty_like(routed.rows)
        for e, gain in enumerate(case.gains):
            rows = routed.rows[routed.offsets[e] :][: routed.counts[e]]
            expert_outputs[routed.offsets[e] :][: routed.counts[e]] = rows * gain
        y = group.combine(expert_outputs, routed)
        assert not y.requires_grad and routed.ids.dtype == id_type
        case.check_sums(y)
    group.close()


@pytest.mark.parametrize(
    ("size", "dtype", "id_type", "weight_type"),
    [
        (4, torch.bfloat16, torch.int64, torch.float32),
        (3, torch.float16, torch.int32, torch.float16),
        (2, torch.float32, torch.int64, torch.bfloat16),
        (1, torch.bfloat16, torch.int32, torch.float64),
    ],
)
def test_snippet(ranks, device, size, dtype, id_type, weight_type):
    ranks.run(size, device, snippet, dtype, id_type, weight_type)


def random_calls(world, calls):
    with world.group(hidden=96, num_experts=12, top_k=4, max_tokens=16) as group, torch.no_grad():
        for shape, options, how in calls:
            case = Case(world, group, **shape)
            options = options | {"num_experts": shape["num_experts"]}
            if options["capacity"] == "worst_case" and max(shape["tokens"]) > group.max_tokens:
                options["capacity"] = 3 * 40 * 4 + 12 * 8
            if how["split"]:
                capacity = options.pop("capacity")
                routed = group.dispatch_send(*case.batch, lend=True, **options)
                routed = routed.receive(capacity=capacity)
            else:
                routed = group.dispatch(*case.batch, **options)
            case.check_routed(routed, **options)
            results = run_experts(routed, case.gains)
            if how["split"]:
                y = group.combine_send(results, routed, lend=True, sum=how["sum"]).receive()
            else:
                y = group.combine(results, routed, sum=how["sum"])
            case.check_sums(y)


SHAPES = st.fixed_dictionaries(
    {
        "tokens": st.lists(st.integers(0, 40), min_size=3, max_size=3),
        "seed": st.integers(0, 2**31),
        "hidden": st.integers(1, 130),
        "top_k": st.integers(1, 4),
        "num_experts": st.integers(1, 12),
        "dtype": st.just(torch.float32),  # so that a rank's partial sum is exact too
    }
)
CAPACITIES = st.sampled_from([None, "exact", "worst_case"])
LAYOUTS = st.one_of(
    st.fixed_dictionaries({"capacity": CAPACITIES, "layout": st.just("rank")}),
    st.fixed_dictionaries({"capacity": CAPACITIES, "alignment": st.integers(1, 8)}),
    st.fixed_dictionaries(
        {"capacity": st.sampled_from([None, "exact"]), "expert_stride": st.just(480)}
    ),
)
MANNERS = st.fixed_dictionaries(
    {"split": st.booleans(), "sum": st.sampled_from(["exact", "per_rank"])}
)


@settings(max_examples=6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(calls=st.lists(st.tuples(SHAPES, LAYOUTS, MANNERS), min_size=12, max_size=12))
def test_random_calls(ranks, device, calls):
    ranks.run(3, device, random_calls, calls)


def capacities(world):
    with world.group(**SMALL) as group:
        for tokens, options in [
            (16, {}),
            (0, {"alignment": 8}),
            (40, {"alignment": 5}),
            (17, {"layout": "rank"}),
            (3, {"num_experts": 2, "alignment": 4}),
        ]:
            case = Case(world, group, [tokens] * 4, num_experts=options.get("num_experts", 10))
            routed = group.dispatch(*case.batch, capacity="worst_case", **options)
            assert len(routed.rows) == group.worst_case_rows(tokens, **options)
            assert routed.host_counts is None
            case.check_routed(routed, **options)
            assert not routed.rows[routed.origins[:, 0] < 0].any()
        assert len(group.dispatch(*case.batch, capacity=77).rows) == 77


def test_capacities(ranks, device):
    ranks.run(3, device, capacities)


def placement(world):
    table = [2, 0, 2, 2, 0, 2, 0, 2, 2, 0]  # rank 1 holds none
    with world.group(**SMALL, placement=torch.tensor(table), sms=2, lanes=3) as group:
        case = Case(world, group, TOKENS)
        case.experts = [e for e, rank in enumerate(table) if rank == world.rank]
        case.gains = case.all_gains[case.experts].to(world.device)
        assert group.local_experts == tuple(case.experts)
        assert group.window_bytes == tokenyard.window_size(3, **SMALL, placement=table, lanes=3)
        assert group.sms == (2 if world.device.type == "cuda" else 0)
        assert group.path == tokenyard.device_info(world.device).path
        case.round_trip(group, sms=1)
        group.synchronize()
        expected = arrivals(case.batches, case.experts)
        crossed = sum(expected.source_counts) - expected.source_counts[world.rank]
        assert group.stats().dispatch_link_rows == crossed


def test_placement(ranks, device):
    ranks.run(3, device, placement)


def strided_inputs(world):
    def spread(tensor):
        return (
            tensor.t().contiguous().t()
            if tensor.is_floating_point()
            else tensor.repeat(1, 2)[:, 3:]
        )

    with world.group(**SMALL) as group:
        case = Case(world, group, TOKENS)
        routed = group.dispatch(*map(spread, case.batch))
        case.check_routed(routed)
        case.check_sums(group.combine(spread(run_experts(routed, case.gains)), routed))


def test_strided_inputs(ranks, device):
    ranks.run(3, device, strided_inputs)


def combine_options(world):
    with world.group(**SMALL) as group:
        case = Case(world, group, TOKENS, dtype=torch.float32)
        x, ids, weights = case.batch
        routed = group.dispatch(*case.batch)
        results, plan = run_experts(routed, case.gains), routed.plan
        assert not hasattr(plan, "rows") and f"[{len(results)}, 64]" in repr(routed)
        y = layer(case.home, case.all_gains).to(world.device)
        same(group.combine(results, plan, weights=False), layer(case.home, case.all_gains, False))
        same(group.combine(results, plan, weights=weights.double() * 2), y * 2)
        same(group.combine(results, plan, weights=plan.weights * 4, sum="per_rank"), y * 4)
        same(group.combine(results, plan, bias=x), y + x)
        same(group.combine(results, plan, bias=(x, 2 * x)), y + 3 * x)
        same(group.combine(results[:, :5].half(), plan), y[:, :5].half())

        out = (torch.empty_like(x), torch.empty_like(weights))
        sums, side = group.combine(results, plan, side=plan.weights, out=out)
        assert sums is out[0] and side is out[1]
        same(sums, y)
        same(side, weights * (ids >= 0))

        unweighted = group.dispatch(x, ids)
        assert unweighted.weights is None
        same(group.combine(results, unweighted), layer(case.home, case.all_gains, False))


def test_combine_options(ranks, device):
    ranks.run(3, device, combine_options)


def replays_and_outputs(world):
    with world.group(**SMALL) as group:
        case = Case(world, group, TOKENS)
        first = group.dispatch(*case.batch, alignment=4, capacity=100)
        Case(world, group, [9] * 4, seed=1).round_trip(group)
        for batch in case.batches:
            batch.x, batch.weights = batch.x[:, :8].float() * 2, batch.weights / 2
        x, ids, weights = case.home.to(world.device)
        again = group.dispatch(x, topk_weights=weights, replay=first.plan)
        case.check_routed(again, alignment=4)
        case.check_sums(group.combine(run_experts(again, case.gains), again))

        names = [name for name in tokenyard.Outputs._fields if name not in ("scales", "dropped")]
        out = tokenyard.Outputs(**{name: torch.empty_like(getattr(again, name)) for name in names})
        routed = group.dispatch(x, ids, weights, alignment=4, out=out)
        assert all(getattr(routed, name) is getattr(out, name) for name in names)
        case.check_routed(routed, alignment=4)
        assert group.dispatch(x, replay=routed, out=out.rows).rows is out.rows


def test_replays_and_outputs(ranks, device):
    ranks.run(3, device, replays_and_outputs)


def masks(world):
    with world.group(**SMALL) as group:
        case = Case(world, group, TOKENS)
        chosen = [batch.ids >= 4 for batch in case.batches]  # three columns, so one for each rank
        routed = group.dispatch(
            case.batch.x, mask=chosen[world.rank].to(world.device), layout="rank"
        )
        pairs = zip(case.batches, chosen, strict=True)
        same(routed.rows, torch.cat([batch.x[mask[:, world.rank]] for batch, mask in pairs]))
        assert not hasattr(routed, "offsets")
        copies = chosen[world.rank].sum(1, keepdim=True)
        same(group.combine(routed.rows, routed), case.home.x * copies)


def test_masks(ranks, device):
    ranks.run(3, device, masks)


def id_types(world, backend):
    def call(x, ids, weights, capacity):
        return group.dispatch(x, ids, weights, capacity=capacity)

    with world.group(**SMALL) as group:
        for name in ("int8", "uint8", "int16", "uint16", "uint32", "uint64"):
            torch.compiler.reset()
            dispatch = torch.compile(call, backend=backend, fullgraph=True) if backend else call
            dtype, case = getattr(torch, name), Case(world, group, TOKENS)
            for batch in () if dtype.is_signed else (*case.batches, case.batch):
                batch.ids.clamp_(min=0)
            x, ids, weights = case.batch
            strided = ids.to(dtype).t().contiguous().t()
            routed = dispatch(x, strided, weights, "worst_case")
            case.check_routed(routed)
            case.check_sums(group.combine(run_experts(routed, case.gains), routed))

        # Cut to fewer bits, or read as signed, each of these would be expert 3 or -1.
        for dtype, wild in [
            (torch.uint8, 2**8 - 1),
            (torch.uint16, 2**16 - 1),
            (torch.uint32, 2**32 - 1),
            (torch.int64, 2**32 + 3),
            (torch.int64, 2**32 - 1),
            (torch.int64, 3 - 2**32),
            (torch.uint64, 2**63 + 3),
            (torch.uint64, 2**64 - 1),
        ]:
            ids = torch.tensor([[wild] * 3] * len(x), dtype=dtype).view(-1, 3).to(world.device)
            with pytest.raises(tokenyard.ArgumentError, match="expert id"):
                call(x, ids, weights, "exact")


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_ids_of_any_integer_dtype(ranks, device, backend):
    ranks.run(2, device, id_types, backend)


def casts(world):
    with world.group(**SMALL | {"hidden": 704}) as group:
        case = Case(world, group, TOKENS)
        for cast, scale_format, column_major, layout in [
            ("fp8_per_128", "float", False, {}),
            ("fp8_per_128", "power_of_two", True, {"alignment": 2}),
            ("fp8_per_128", "ue8m0", True, {"expert_stride": 30}),
            ("fp8_per_token", "float", True, {"layout": "rank"}),
            ("fp8_per_token", "ue8m0", False, {"expert_stride": 30}),
        ]:
            encoding = {"cast": cast, "scale_format": scale_format}
            routed = group.dispatch(
                *case.batch, **encoding, **layout, column_major_scales=column_major
            )
            expected = arrivals(case.batches, case.experts, **layout)
            held = expected.origins[:, 0] >= 0
            rows, scales = quantise(expected.rows[held], **encoding)
            assert routed.rows.dtype == torch.float8_e4m3fn
            same(routed.rows.view(torch.uint8).cpu()[held], rows)
            same(routed.scales.flatten(0, -2).cpu()[held], scales)
            same(routed.dequantize().cpu()[held], dequantise(expected.rows[held], **encoding))
            if column_major:
                assert routed.scales.stride(-2) == 1 and routed.scales.stride(-1) % 4 == 0


def test_casts(ranks, device):
    ranks.run(3, device, casts)


def quantised_input(world):
    with world.group(**SMALL) as group:
        case = Case(world, group, TOKENS)
        expected = arrivals(case.batches, case.experts, expert_stride=30)
        held = expected.origins[:, 0] >= 0
        x, ids, _ = case.batch
        for make in (
            lambda x: x[:, :6:2].float().t().contiguous().t(),
            lambda x: x[:, :1].int().expand(-1, 3),
            lambda x: x[:, :3].to(torch.int8),
        ):
            scales = make(x).new_zeros(3, len(case.experts), 32).permute(1, 2, 0)[:, :30]
            out = tokenyard.Outputs(scales=scales)
            routed = group.dispatch(
                x.to(torch.float8_e5m2), ids, scales=make(x), expert_stride=30, out=out
            )
            same(routed.rows.float().cpu()[held], expected.rows[held].to(torch.float8_e5m2).float())
            same(scales.flatten(0, 1).cpu()[held], make(expected.rows[held]))


def test_quantised_input(ranks, device):
    ranks.run(3, device, quantised_input)


def two_batches(world):
    with world.group(**SMALL) as group:
        cases = [Case(world, group, TOKENS, seed=seed) for seed in (1, 2)]
        sent = [group.dispatch_send(*case.batch) for case in cases]
        with pytest.raises(tokenyard.BusyError, match="lane"):
            group.dispatch_send(*cases[0].batch)
        cases[0].batch.x.zero_()  # free again after the send half

        expected = arrivals(cases[0].batches, cases[0].experts)
        counts = (len(expected.rows), sum(expected.source_counts), tuple(expected.counts))
        assert sent[0].counts() == sent[0].counts() == counts
        returned = []
        for case, pending in zip(cases, sent, strict=True):
            routed = pending.receive()
            check_routed(routed, arrivals(case.batches, case.experts))
            returned.append(group.combine_send(run_experts(routed, case.gains), routed))
        for case, pending in reversed(list(zip(cases, returned, strict=True))):
            case.check_sums(pending.receive(bias=torch.zeros_like(case.batch.x)))
        with pytest.raises(tokenyard.ArgumentError, match="already ended"):
            sent[0].receive()


def test_two_batches(ranks, device):
    ranks.run(4, device, two_batches)


def in_place(world):
    with world.group(**SMALL) as group:
        buffer = group.create_buffer(100_000 + world.rank)
        for seed in range(3):
            case = Case(world, group, [40, 0, 9], seed=seed)
            routed = group.dispatch(*case.batch)
            results = buffer.acquire(routed.rows.shape, torch.bfloat16)
            assert results.device == world.device
            results.copy_(run_experts(routed, case.gains))
            case.check_sums(group.combine(results, routed, buffer=buffer))
        with pytest.raises(tokenyard.ArgumentError, match="takes 400000 bytes"):
            buffer.acquire([100_000], torch.float32)

        spare = group.create_buffer(64)
        spare.close()
        spare.close()
        with pytest.raises(tokenyard.ArgumentError, match="closed"):
            spare.acquire([1], torch.uint8)
    same(results, run_experts(routed, case.gains))  # a tensor outlives its group


def test_in_place(ranks, device):
    ranks.run(3, device, in_place)


def deterministic_mode(world):
    torch.use_deterministic_algorithms(True)
    try:
        with world.group(**SMALL) as group, torch.inference_mode():
            case = Case(world, group, TOKENS)
            for capacity in ("exact", "worst_case"):
                case.round_trip(group, capacity=capacity, alignment=4)
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_mode(ranks, device):
    ranks.run(3, device, deterministic_mode)
