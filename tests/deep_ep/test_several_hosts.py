"""Several hosts, as islands on one host that TCP joins over loopback."""

import pytest
import torch

import deep_ep
import test_call_sequences as frameworks
import test_expert_buffers as v2
import test_low_latency_mode as low_latency
import test_normal_mode as normal
from contract import CAP, Traffic, close, layout_of, normal_dispatch, same
from deep_ep._common.islands import Islands
from tokenyard._drop_in import count_routing

STREAMED = [1500, 5, 0, 700]

AS_ON_ONE_HOST = {
    "layout": (normal.layout, {}),
    "normal": (normal.one_round, {"tokens": STREAMED}),
    "normal, forced direct": (normal.one_round, {"tokens": STREAMED, "route": "direct"}),
    "normal, unequal": (normal.one_round, {"experts": 7, "size": 3}),
    "normal, a rank each": (normal.one_round, {"size": 2, "island": 1}),
    "any dtype": (normal.opaque_rows, {}),
    "without top-k": (normal.by_mask, {}),
    "num_worst_tokens": (normal.worst_case, {}),
    "biases and weights": (normal.sums, {}),
    "mistakes": (normal.mistakes, {}),
    "low-latency dispatch": (low_latency.encodings, {"hidden": 1024}),
    "low-latency combine": (low_latency.combines, {}),
    "low-latency, forced relayed": (low_latency.combines, {"route": "relayed"}),
    "two hooks": (low_latency.two_pending, {}),
    "hybrid dispatch": (v2.dispatches, {"kind": "EPBuffer"}),
    "flat dispatch": (v2.dispatches, {"kind": "ElasticBuffer", "hybrid": False}),
    "hybrid combine": (v2.combines, {"kind": "EPBuffer", "twice": True}),
    "hybrid combine, streamed": (
        v2.combines,
        {"kind": "ElasticBuffer", "twice": True, "tokens": [700, 0, 30], "cap": 700},
    ),
    "flat combine": (v2.combines, {"kind": "ElasticBuffer", "twice": True, "hybrid": False}),
    "one reduction": (v2.combines, {"kind": "EPBuffer", "twice": False}),
    "deferred": (v2.deferred, {}),
    "Megatron": (frameworks.megatron, {"overlaps": True}),
    "SGLang": (frameworks.sglang, {"packs": False, "hooks": True}),
    "vLLM": (frameworks.vllm, {"layer": frameworks.vllm_low_latency}),
    "torchtitan": (frameworks.titan_inference, {"kind": "EPBuffer"}),
}


@pytest.mark.parametrize("case", AS_ON_ONE_HOST)
def test_as_on_one_host(run, case):
    function, keywords = AS_ON_ONE_HOST[case]
    run(function, **{"island": 2} | keywords)


def internode_calls(world):
    buffer, traffic = deep_ep.Buffer(world.process_group), Traffic(world)
    layout = layout_of(buffer, traffic)[0]
    rows, ids, weights, counts, handle, event = buffer.internode_dispatch(
        traffic.x, topk_idx=traffic.ids, topk_weights=traffic.weights, async_finish=True, **layout
    )
    event.current_stream_wait()
    assert counts == traffic.counts
    same(rows, traffic.arrived(traffic.all_x))
    same(buffer.internode_dispatch(traffic.x, handle)[0], rows)
    y, _, _ = buffer.internode_combine(traffic.run_compact(rows, ids, weights), handle)
    close(y, traffic.layer())


def test_internode_dispatch_and_combine(run):
    run(internode_calls, island=2)


def routes(world):
    """Counts the rows that one dispatch sends to other islands."""

    def check(groups, crossings, hint):
        (group,) = groups.made
        group.synchronize()
        world.barrier()
        assert group.stats().dispatch_network_rows == crossings.sum()
        assert 0 <= hint - group.window_bytes < deep_ep.get_num_allocation_alignment()

    traffic, size = Traffic(world, top_k=8), world.size
    far = torch.arange(size) // world.island != world.rank // world.island
    per_rank = traffic.own(traffic.in_rank) & far
    per_island = per_rank.unflatten(1, (-1, world.island)).any(2)

    buffer, config = deep_ep.Buffer(world.process_group, low_latency_mode=True), deep_ep.Config()
    normal_dispatch(buffer, traffic)
    hints = config.get_nvl_buffer_size_hint, config.get_rdma_buffer_size_hint
    check(buffer.runtime[0], per_island, sum(hint(512, size) for hint in hints))
    low_latency.dispatch(buffer, traffic, cap=1024)
    check(buffer.runtime[1], per_rank, buffer.get_low_latency_rdma_size_hint(1024, 256, size, 32))
    for hybrid, crossings in ((True, per_island), (False, per_rank)):
        buffer = v2.make(world, "EPBuffer", num_topk=8, allow_hybrid_mode=hybrid)
        buffer.dispatch(traffic.x, traffic.ids, num_experts=32)
        check(buffer.runtime[0], crossings, buffer.num_bytes)


def test_each_mode_takes_its_route_and_its_hinted_size(run):
    run(routes, island=2)


def domains(world, physical, logical):
    group, flat = world.process_group, (1, world.size)
    assert deep_ep.get_physical_domain_size(group) == physical
    assert deep_ep.get_logical_domain_size(group) == logical
    assert deep_ep.get_logical_domain_size(group, allow_hybrid_mode=False) == flat
    for hybrid, (_, scaleup) in ((True, logical), (False, flat)):
        buffer = deep_ep.EPBuffer(group, None, CAP, 256, allow_hybrid_mode=hybrid)
        assert buffer.get_physical_domain_size() == physical
        assert buffer.get_logical_domain_size() == deep_ep.comm.get_logical_domain_size(buffer)
        assert buffer.get_logical_domain_size() == (world.size // scaleup, scaleup)
        assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == divmod(world.rank, scaleup)

    slow, fast, most = (
        buffer.get_theoretical_num_sms(256, 8, rdma_gbs=rdma, nvlink_gbs=1e6)
        for rdma in (1, 100, 0)
    )
    assert 4 == slow < fast < most
    assert world.device.type == "cuda" or buffer.get_theoretical_num_sms(256, 8) == most


@pytest.mark.parametrize("size, logical", [(4, (2, 2)), (3, (1, 3))])
def test_domain_sizes_and_estimates(run, size, logical):
    run(domains, (2, 2), logical, size=size, island=2)


def test_ranks_dealt_out_over_hosts_form_no_grid():
    islands = Islands((0, 1, 0, 1))
    assert (islands.physical(), islands.logical(hybrid=True)) == ((2, 2), (1, 4))
    ids = torch.tensor([[0, 0, 2], [2, 1, -1]], dtype=torch.int32).T
    assert count_routing(ids, 4, islands.packed, islands.count)[1].tolist() == [3, 1]


def test_nobody_leaves_a_barrier_before_all_have_entered(run):
    v2.check_barrier_times(run(v2.barrier_times, "EPBuffer", island=2))
