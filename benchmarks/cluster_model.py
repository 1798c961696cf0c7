"""The cost model of docs/cluster.md: bytes, writes and round trips on each link, and their time.

    python benchmarks/cluster_model.py project    # 16 to 2,048 ranks. A model, not a measurement
    python benchmarks/cluster_model.py check      # the same formulas against `tokenyard bench`

Everything is one rank's mean for one call, with FP8 rows out and BF16 rows back.
"""

import argparse
import json
import subprocess
from dataclasses import dataclass, replace
from math import ceil, comb
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
HIDDEN, TOP_K = 7168, 8
GROUPS, CHOSEN_GROUPS = 8, 4  # of `--routing grouped`
ROW_BYTES = {"dispatch": HIDDEN + HIDDEN // 128 * 4, "combine": HIDDEN * 2}
# The library's, on a GPU: see net/layout.c, backend/cuda/host/backend.c and transport.h in src/.
RELAYED_LANE_BYTES, LEAST_RING_TOKENS = 384 << 20, 8
BATCH_TOKENS, CHUNK_TOKENS, RING_TOKENS = 256, 128, 2048
ROWS_PER_WRITE = 4


@dataclass(frozen=True)
class Job:
    ranks: int
    island_ranks: int
    tokens: int
    route: str
    layout: str = "expert"  # with sum exact
    routing: str = "uniform"

    @property
    def experts(self) -> int:
        return max(256, self.ranks)

    @property
    def contacts(self) -> int:
        """The remote ranks that one rank writes to."""
        far_ranks = self.ranks - self.island_ranks
        return far_ranks // self.island_ranks if self.route == "relayed" else far_ranks


@dataclass(frozen=True)
class Links:
    network_gbs: float
    island_gbs: float
    round_trip_us: float
    write_us: float  # of the proxy's time, to post a write and to take one in


@dataclass(frozen=True)
class Cost:
    network_rows: float
    network_bytes: float
    island_bytes: float
    writes: int
    round_trips: int

    def microseconds(self, links: Links) -> float:
        """The links, the proxy and the rings work side by side, so the slowest counts."""
        return links.round_trip_us + max(
            self.network_bytes / links.network_gbs / 1e3,
            self.island_bytes / links.island_gbs / 1e3,
            self.writes * links.write_us,
            (self.round_trips - 1) * links.round_trip_us,
        )


# H800 with one 400 Gb/s InfiniBand card each: DeepEP's bandwidths. The two times are assumptions.
H800 = Links(network_gbs=50, island_gbs=160, round_trip_us=20, write_us=0.5)


def chance_to_reach(job: Job, ranks: int) -> float:
    """That a token chooses an expert on a run of this many ranks. Runs and groups nest."""
    held = job.experts * ranks // job.ranks
    if job.routing == "uniform":
        return 1 - comb(job.experts - held, TOP_K) / comb(job.experts, TOP_K)
    group = job.experts // GROUPS
    spanned, pool = ceil(held / group), group * CHOSEN_GROUPS
    misses = sum(
        comb(spanned, shared)
        * comb(GROUPS - spanned, CHOSEN_GROUPS - shared)
        * comb(pool - shared * min(held, group), TOP_K)
        for shared in range(min(spanned, CHOSEN_GROUPS) + 1)
    )
    return 1 - misses / comb(GROUPS, CHOSEN_GROUPS) / comb(pool, TOP_K)


def ring_of(job: Job) -> tuple[int, int]:
    """The chunks of a batch, and how many of them a lane holds, if `max_tokens` is the batch."""
    room, row = job.tokens, ROW_BYTES["combine"]
    if job.route == "relayed":
        token_bytes = 2 * TOP_K * row + job.contacts * (row + row // 8 + TOP_K * row)
        room = min(room, max(LEAST_RING_TOKENS, RELAYED_LANE_BYTES // token_bytes))
    if job.tokens <= min(room, BATCH_TOKENS):
        return 1, 1
    span = min(room, RING_TOKENS)
    chunk_tokens = min(CHUNK_TOKENS, span // 4)
    chunks = ceil(job.tokens / chunk_tokens)
    return chunks, chunks if job.tokens <= room else span // chunk_tokens


def writes_of(job: Job, call: str, rows: float) -> int:
    chunks, slots = ring_of(job)
    signals = 2  # the header and `done`
    if chunks > 1:  # a head for each, a dispatch's list of tokens, and `freed` if a later one waits
        signals += chunks * (2 if call == "dispatch" else 1) + chunks - slots
    row_writes = max(rows / ROWS_PER_WRITE, min(rows, job.contacts * chunks))
    return job.contacts * signals + round(row_writes)


def cost_of(job: Job, call: str) -> Cost:
    each_slot = call == "combine" and job.layout == "expert"
    far_ranks = job.ranks - job.island_ranks
    per_rank = job.tokens * (TOP_K / job.ranks if each_slot else chance_to_reach(job, 1))
    network, island = far_ranks * per_rank, (job.island_ranks - 1) * per_rank
    if job.route == "relayed" and not each_slot:
        island += network * (1 - 1 / job.island_ranks)  # all but the relay's own rows
        network = job.contacts * job.tokens * chance_to_reach(job, job.island_ranks)
    chunks, slots = ring_of(job)
    row, writes = ROW_BYTES[call], writes_of(job, call, network)
    return Cost(network, network * row, island * row, writes, ceil(chunks / slots))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "--:|" * len(cells))


def project(_: argparse.Namespace) -> None:
    decode = Job(0, 8, 128, "direct")
    prefill = Job(0, 8, 4096, "relayed", "rank", "grouped")
    for shape in (decode, prefill):
        print(f"\n{shape.tokens} tokens, {shape.route}, layout {shape.layout}, {shape.routing}")
        print_head("Ranks", "Network MB", "NVLink MB", "Writes", "Round trips", "Model µs")
        for ranks in (16 << doubling for doubling in range(8)):
            costs = [cost_of(replace(shape, ranks=ranks), call) for call in ROW_BYTES]
            print_row(
                f"{ranks:,}",
                " / ".join(f"{cost.network_bytes / 1e6:.1f}" for cost in costs),
                " / ".join(f"{cost.island_bytes / 1e6:.1f}" for cost in costs),
                " / ".join(f"{cost.writes:,}" for cost in costs),
                costs[0].round_trips,
                " / ".join(f"{cost.microseconds(H800):,.0f}" for cost in costs),
            )


def bench(command: str, job: Job, *flags: str) -> Any:
    line = (
        f"bench --device cpu --json --ranks {job.ranks} --hosts {job.ranks // job.island_ranks} "
        f"--tokens {job.tokens} --route {job.route} --layout {job.layout} --routing {job.routing}"
    )
    run = subprocess.run([command, *line.split(), *flags], check=True, stdout=subprocess.PIPE)
    return json.loads(run.stdout)


def check_rows(command: str) -> None:
    print_head("Ranks", "Islands", "Route", "Layout", "Routing", "Model rows", "Counted")
    for job in (
        Job(16, 8, 128, "direct"),
        Job(32, 8, 128, "direct"),
        Job(16, 8, 512, "relayed", "rank", "grouped"),
        Job(64, 8, 512, "relayed", "rank", "grouped"),
    ):
        run = bench(command, job, "--hidden", "128", "--iterations", "1")
        print_row(
            *(job.ranks, run["hosts"], job.route, job.layout, job.routing),
            " / ".join(f"{cost_of(job, call).network_rows:,.0f}" for call in ROW_BYTES),
            " / ".join(f"{run[f'{call}_network_rows'] / job.ranks:,.0f}" for call in ROW_BYTES),
        )


def check_times(command: str) -> None:
    """Loopback has no rated speed, so two runs of two ranks stand in for a data sheet."""

    def measured(job: Job) -> float:
        run = bench(command, job)
        return float(run["dispatch_us"] + run["combine_us"])

    pair = Job(2, 1, 128, "direct", "rank")
    round_trip = measured(replace(pair, tokens=0)) / 2
    moved = sum(cost_of(pair, call).network_bytes for call in ROW_BYTES)
    gbs = moved / (measured(pair) - 2 * round_trip) / 1e3
    print(f"\nLoopback: a round trip of {round_trip:.0f} µs, and {gbs:.2f} GB/s a rank")
    print_head("Ranks", "Tokens", "Route", "Model µs", "Measured", "Ratio")
    for job in (
        replace(pair, tokens=16),
        replace(pair, tokens=256),
        replace(pair, tokens=1024, route="relayed"),
        replace(pair, tokens=4096, route="relayed"),
        replace(pair, ranks=4),
    ):
        links = Links(gbs * pair.ranks / job.ranks, float("inf"), round_trip, 0)  # the same cores
        model, time = sum(cost_of(job, c).microseconds(links) for c in ROW_BYTES), measured(job)
        cells = (f"{model:,.0f}", f"{time:,.0f}", f"{time / model:.2f}")
        print_row(job.ranks, f"{job.tokens:,}", job.route, *cells)


def check(arguments: argparse.Namespace) -> None:
    check_rows(arguments.command)
    check_times(arguments.command)


def main() -> None:
    parser = argparse.ArgumentParser(description="A cost model for clusters.")
    verbs = parser.add_subparsers(required=True)
    verbs.add_parser("project").set_defaults(run=project)
    checking = verbs.add_parser("check")
    checking.add_argument("--command", default=str(ROOT / "build" / "tokenyard"))
    checking.set_defaults(run=check)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
