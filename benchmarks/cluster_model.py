"""The cost model of docs/cluster.md: bytes, writes and round trips on each link, and their time.

    python benchmarks/cluster_model.py project    # 16 to 1,024 ranks. A model, not a measurement
    python benchmarks/cluster_model.py check      # its counts against those of `tokenyard bench`

Everything is one rank's for one call, with FP8 rows out and BF16 rows back. The network's rows and
writes, and the proxy's own time, come from running the library's proxy in proxy_cost.c.
"""

import argparse
import json
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

ROOT = Path(__file__).resolve().parent.parent
HIDDEN, TOP_K = 7168, 8
GROUPS, CHOSEN_GROUPS = 8, 4  # of `--routing grouped`
ROW_BYTES = {"dispatch": HIDDEN + HIDDEN // 128 * 4, "combine": HIDDEN * 2}

# H800 with one 400 Gb/s InfiniBand card each: DeepEP's bandwidths. The two times are assumptions.
NETWORK_GBS, ISLAND_GBS = 50, 160
ROUND_TRIP_US = 20
WRITE_US = 0.5  # in libfabric and the NIC's driver, to post a write and to take one in

# A rank's kernels, by its tokens. In docs/performance.md: the general kernels' split halves, and an
# eighth of the time that 8 ranks take together on one GPU.
KERNEL_US = {
    128: {"dispatch": 14.8, "combine": 23.3},
    4096: {"dispatch": 954 / 8, "combine": 1968 / 8},
}


@dataclass(frozen=True)
class Job:
    ranks: int
    tokens: int
    route: str
    layout: str = "expert"  # with sum exact
    routing: str = "uniform"
    island_ranks: int = 8
    hidden: int = HIDDEN
    device: str = "cuda"

    @property
    def experts(self) -> int:
        return max(256, self.ranks)


def routing_of(job: Job) -> npt.NDArray[np.int32]:
    random = np.random.default_rng(job.ranks)
    scores = random.random((job.tokens, job.experts))
    if job.routing == "grouped":
        chosen = random.random((job.tokens, GROUPS)).argsort().argsort() < CHOSEN_GROUPS
        scores += np.repeat(chosen, job.experts // GROUPS, axis=1)
    return scores.argsort()[:, -TOP_K:].astype(np.int32)


def count(build: Path, job: Job) -> Any:
    words = job.device, job.ranks, job.island_ranks, job.tokens, job.hidden, job.route, job.layout
    run = subprocess.run(
        [build / "benchmarks" / "proxy_cost", *map(str, words)],
        input=routing_of(job).tobytes(),
        check=True,
        stdout=subprocess.PIPE,
    )
    return json.loads(run.stdout)


def island_rows(job: Job, call: str) -> float:
    """Those that a rank reads from its neighbours, or writes to them."""
    ranks = np.sort(routing_of(job) * job.ranks // job.experts)
    each_slot = call == "combine" and job.layout == "expert"
    rows = ranks.size if each_slot else job.tokens + np.count_nonzero(np.diff(ranks))
    share = 1 / job.island_ranks if job.route == "relayed" else 1 / job.ranks
    return float(rows * share * (job.island_ranks - 1))


def limits_us(job: Job, call: str, counted: Any) -> dict[str, float]:
    """The links, the proxy and the rings work side by side, so only the slowest counts."""
    return {
        "network": counted["rows"] * ROW_BYTES[call] / NETWORK_GBS / 1e3,
        "NVLink": island_rows(job, call) * ROW_BYTES[call] / ISLAND_GBS / 1e3,
        "proxy": counted["proxy_us"] + (counted["writes"] + counted["flushes"]) * WRITE_US,
        "round trips": counted["laps"] * ROUND_TRIP_US,
    }


def model_us(job: Job, call: str, counted: Any) -> float:
    """Chunks wait for the headers, which takes half a round trip more."""
    latency = ROUND_TRIP_US * (1.5 if counted["laps"] else 1)
    return latency + KERNEL_US[job.tokens][call] + max(limits_us(job, call, counted).values())


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "--:|" * len(cells))


def project_one(build: Path, job: Job) -> None:
    counted = count(build, job)
    limits = [limits_us(job, call, counted[call]) for call in ROW_BYTES]
    print_row(
        f"{job.ranks:,}",
        f"{counted['bytes'] / 1e6:,.0f}",
        f"{counted['split_tokens']:,}",
        " / ".join(f"{counted[call]['writes']:,}" for call in ROW_BYTES),
        " / ".join(f"{max(each['network'], each['NVLink']):,.0f}" for each in limits),
        " / ".join(f"{each['proxy']:,.0f}" for each in limits),
        " / ".join(f"{model_us(job, call, counted[call]):,.0f}" for call in ROW_BYTES),
        " / ".join(max(each, key=each.__getitem__) for each in limits),
    )


def project(build: Path) -> None:
    for shape in (
        Job(0, 128, "direct"),
        Job(0, 128, "relayed"),
        Job(0, 4096, "relayed", "rank", "grouped"),
    ):
        print(f"\n{shape.tokens} tokens, {shape.route}, layout {shape.layout}, {shape.routing}")
        times = "Bytes µs", "Proxy µs", "Model µs"
        print_head("Ranks", "MB a rank", "Split tokens", "Writes", *times, "Set by")
        for doubling in range(7):
            project_one(build, replace(shape, ranks=16 << doubling))


def bench(build: Path, job: Job) -> Any:
    line = (
        f"bench --device cpu --json --iterations 1 --ranks {job.ranks} --hidden {job.hidden} "
        f"--hosts {job.ranks // job.island_ranks} --tokens {job.tokens} --max-tokens {job.tokens} "
        f"--route {job.route} --layout {job.layout} --routing {job.routing}"
    )
    run = subprocess.run([build / "tokenyard", *line.split()], check=True, stdout=subprocess.PIPE)
    return json.loads(run.stdout)


def check(build: Path) -> None:
    print_head("Ranks", "Tokens", "Route", "Model's rows", "Counted", "Model's writes", "Counted")
    for job in (
        Job(16, 128, "direct"),
        Job(32, 128, "direct"),
        Job(128, 128, "relayed"),
        Job(16, 1024, "relayed", "rank", "grouped"),
        Job(64, 1024, "relayed", "rank", "grouped"),
    ):
        small = replace(job, hidden=128, device="cpu")
        counted, run = count(build, small), bench(build, small)
        cells = []
        for what in ("rows", "writes"):
            means = (run[f"{call}_network_{what}"] / job.ranks for call in ROW_BYTES)
            cells.append(" / ".join(f"{counted[call][what]:,}" for call in ROW_BYTES))
            cells.append(" / ".join(f"{mean:,.0f}" for mean in means))
        print_row(job.ranks, f"{job.tokens:,}", job.route, *cells)


def main() -> None:
    verbs = {"project": project, "check": check}
    parser = argparse.ArgumentParser(description="A cost model for clusters.")
    parser.add_argument("verb", choices=verbs)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="CMake's folder")
    arguments = parser.parse_args()
    verbs[arguments.verb](arguments.build)


if __name__ == "__main__":
    main()
