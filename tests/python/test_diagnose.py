"""`Group.diagnose`, and the `waits` of a call. Delays are long, to outlast a busy machine."""

import json
import pickle
import struct
import time
from xml.etree import ElementTree

import pytest
import torch

import tokenyard
from tokenyard._diagnostics import perfetto
from tokenyard._diagnostics.profile import Call, Profile

DELAY = 0.15
SHAPE = {"hidden": 16, "num_experts": 12, "top_k": 2, "max_tokens": 96}


def inputs(world):
    x = torch.ones(96, 16, dtype=torch.bfloat16, device=world.device)
    return x, torch.arange(192, device=world.device).view(96, 2) % 12


def layers(world, group, *, late=(), hot=None):
    x, ids = inputs(world)
    if hot is not None:
        ids[:, 0] = hot
    for _ in range(7):
        time.sleep(DELAY * (world.rank in late))
        routed = group.dispatch(x, ids)
        time.sleep(DELAY * (hot in group.local_experts))
        group.combine(routed.rows, routed)
        group.synchronize()


def diagnosis(world, island_ranks=None, **trouble):
    with world.group(**SHAPE, island_ranks=island_ranks) as group:
        layers(world, group, **trouble)
        return group.diagnose()


def costly(found):
    """Ranks that share a core or a GPU do hold each other up a little."""
    return sorted((f.trouble, f.rank, f.call) for f in found.findings if f.delay > DELAY / 2)


def test_one_late_rank_of_three(ranks, device, tmp_path):
    found, *others = ranks.run(3, device, diagnosis, late=[1])
    assert costly(found) == [("late_rank", 1, "dispatch")]
    assert all(other.findings == found.findings for other in others)
    assert str(found).startswith("Late: rank 1 comes to each dispatch")
    assert [wait.mean > DELAY / 2 for wait in found.waits["dispatch"][0]] == [False, True, False]

    found.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls = [event for event in events if event["name"] in ("dispatch", "combine")]
    assert len(calls) == 3 * 14
    assert min(event["ts"] for event in calls) == 0
    waits = [e for e in events if e["name"] == "wait for rank 1" and e["dur"] > DELAY / 2 * 1e6]
    assert len(waits) >= 2 * 5
    assert len({event["tid"] for event in waits}) >= 2


def test_a_trace_starts_at_zero_on_clocks_that_count_from_1970():
    for seed in range(50):
        times = torch.rand(2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        calls = [
            [Call(n, "dispatch", t, t + 1, 0.0, 1.0, 0, None) for n, t in enumerate(own)]
            for own in (times + 1.8e9).tolist()
        ]
        assert min(event.get("ts", 1) for event in perfetto.events(calls, [0, 0])) == 0


def test_a_late_island(ranks, device):
    try:
        found = ranks.run(4, device, diagnosis, island_ranks=2, late=[2, 3])[0]
    except AssertionError as error:
        if "UnavailableError" not in str(error):
            raise
        pytest.skip("needs libfabric")
    assert costly(found) == [("late_rank", 2, "dispatch"), ("late_rank", 3, "dispatch")]
    assert "ranks 2-3, a whole island, come" in str(found)


def test_an_overloaded_expert(ranks, device, tmp_path):
    found = ranks.run(4, device, diagnosis, hot=7)[0]
    assert costly(found) == [("busy_expert", 2, "combine")]
    assert found.findings[0].expert == 7
    assert found.expert_rows[2] == {6: 0, 7: 4 * (96 + 16), 8: 0}
    assert "100% of them for expert 7" in str(found)

    found.draw(tmp_path / "waits.svg")
    words = [node.text for node in ElementTree.parse(tmp_path / "waits.svg").iter()]
    assert {"expert 7", "Mean wait in a combine"} <= set(words)
    with pytest.raises(tokenyard.ArgumentError, match=r"waits.png', but must end in .svg"):
        found.draw(tmp_path / "waits.png")


def since_last_time(world):
    with world.group(**SHAPE) as group:
        assert "No verdict on time" in str(group.diagnose())
        layers(world, group, late=[0])
        assert costly(group.diagnose(reset=False)) == costly(group.diagnose()) != []
        layers(world, group)
        found = group.diagnose()
        assert costly(found) == []
        assert [call.number for call in found.calls[world.rank]] == list(range(15, 29))
        assert "No rows were dispatched" in group.diagnose()._repr_svg_()


def test_it_covers_the_calls_since_the_last_time(ranks, device):
    ranks.run(3, device, since_last_time)


def own_waits(world):
    with world.group(**SHAPE) as group:
        x, ids = inputs(world)
        waits = torch.full((4, world.size), 5, device=world.device)
        for half in (False, True):
            world.barrier()
            time.sleep(2 * DELAY * (world.rank == 1))
            if half:
                routed = group.dispatch_send(x, ids).receive(waits=waits[2])
            else:
                routed = group.dispatch(x, ids, waits=waits[0])
            time.sleep(2 * DELAY * (world.rank == 2))
            if half:
                group.combine_send(routed.rows, routed).receive(waits=waits[3])
            else:
                group.combine(routed.rows, routed, waits=waits[1])
            group.synchronize()
        assert (waits >= 5).all()
        late = (waits > DELAY * 1e9).nonzero().tolist()
        assert world.rank != 0 or late == [[0, 1], [1, 2], [2, 1], [3, 2]]

        with pytest.raises(tokenyard.ArgumentError, match="waits"):
            group.dispatch(x, ids, waits=waits)
        with pytest.raises(tokenyard.ArgumentTypeError, match="waits"):
            group.dispatch(x, ids, waits=waits[0].int())


def test_a_call_adds_its_waits_to_a_tensor(ranks, device):
    ranks.run(3, device, own_waits)


def without_rank_zero(world):
    with world.group(**SHAPE) as group:
        if world.rank == 0:
            return
        group.recover(exclude=[0])
        layers(world, group, late=[2])
        found = group.diagnose()
        assert found.members == (1, 2, 3)
        assert costly(found) == [("late_rank", 2, "dispatch")]
        assert "No rows were dispatched" in group.diagnose()._repr_svg_()


def test_survivors_diagnose_alone(ranks, device):
    ranks.run(4, device, without_rank_zero)


def test_a_slow_link_in_words():
    def report(rank):
        late = 900_000 * (rank == 3)
        waits = b"".join(struct.pack("3Q", 8 * late * (r == 1), late, 0) for r in range(4))
        latest = 1 if late else -1
        calls = [struct.pack("6Q2i", n, 0, 10**6, late, 9000, 64, 0, latest) for n in range(1, 9)]
        return Profile(8, 0, 0, waits, bytes(len(waits)), b"", b"".join(calls), b"")

    found = tokenyard.Diagnosis({rank: report(rank) for rank in (0, 1, 3)}, (0, 0, 1, 1))
    assert found.findings == (tokenyard.Finding("slow_link", 1, "dispatch", 9e-4, receiver=3),)
    assert "from rank 1 to rank 3, a dispatch takes 900 µs longer" in str(found)
    assert "ranks 0-1, 3, without rank 2" in str(pickle.loads(pickle.dumps(found)))
