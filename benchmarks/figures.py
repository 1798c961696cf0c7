"""Measures the tables and plots of docs/performance.md with `tokenyard bench`.

    python benchmarks/figures.py measure [TRACE.csv ...] > runs.jsonl    # on a GPU, 3 minutes
    python benchmarks/figures.py report runs.jsonl                       # needs matplotlib

Times are microseconds. Every run checks every output, and a wrong element stops the script.
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PREFILL = "--tokens 4096 --layout rank"
SMS = (1, 2, 4, 8, 16)
DECODE_TOKENS = (1, 4, 16, 64, 128, 256)
LAST = (
    *(f"--tokens {n}" for n in DECODE_TOKENS),
    *(f"--tokens 128 {flags}" for flags in ("--in-place", "--layout rank", "--sms 66")),
    "--tokens 128 --layout rank --in-place",
    "--tokens 16 --ranks 64",
    "--tokens 1 --sms 66",
)
PREFILL_TOKENS = (128, 512, 1024, 4096)
SHAPES = (
    *(f"--hidden {hidden}" for hidden in (2048, 2880, 4096)),
    *(f"--top-k {top_k}" for top_k in (2, 16)),
    *(f"--ranks {ranks} --sms 16" for ranks in (2, 4)),
)

Run = dict[str, Any]


def cases(traces: list[Path]) -> Iterator[tuple[str, list[str]]]:
    """Each run's table, and its flags."""
    tables = {
        "last": [f"{flags} --timing last" for flags in LAST],
        "decode": [*(f"--tokens {n}" for n in DECODE_TOKENS), "--tokens 128 --in-place"],
        "sms": [f"{PREFILL} --sms {n}{place}" for place in ("", " --in-place") for n in SMS],
        "tokens": [f"--tokens {n} --layout rank --timing together" for n in PREFILL_TOKENS],
        "expert": ["--tokens 4096 --sum per_rank", "--tokens 4096 --sum exact"],
        "shapes": [
            *(shape.removesuffix(" --sms 16") for shape in SHAPES),
            *(f"{PREFILL} {shape}" for shape in SHAPES),
            "--tokens 40960 --layout rank --hidden 2048",
        ],
        "vector": ["--path vector", f"{PREFILL} --path vector"],
    }
    for table, runs in tables.items():
        for flags in runs:
            yield table, flags.split()
    for trace in traces:
        for tokens in ("128", "4096"):
            yield "traces", ["--hidden", "2048", "--tokens", tokens, "--routing", str(trace)]


def measure(arguments: argparse.Namespace) -> None:
    for table, flags in cases(arguments.traces):
        if arguments.table in (None, table):
            command = [arguments.command, "bench", "--device", "cuda", "--json", *flags]
            printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
            run = {"table": table, "flags": " ".join(flags), **json.loads(printed)}
            print(json.dumps(run), flush=True)


def print_table(name: str, runs: list[Run]) -> None:
    print(
        f"\n{name}\n\n| Flags | Dispatch | Its copy | Combine | Its copy |\n|---|--:|--:|--:|--:|"
    )
    for run in runs:
        times = (run[key] for key in ("dispatch_us", "copy_us", "combine_us", "combine_copy_us"))
        cells = " | ".join(f"{time:.1f}" if time < 100 else f"{time:,.0f}" for time in times)
        print(f"| `{run['flags']}` | {cells} |")


def plot(path: Path, against: str, label: str, lines: dict[str, tuple[list[Run], str]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, (runs, key) in lines.items():
        axes.loglog([run[against] for run in runs], [run[key] for run in runs], "o-", label=name)
    ticks = sorted({run[against] for runs, _ in lines.values() for run in runs})
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_yticks([], minor=True)
    low, high = axes.get_ylim()
    times = [step * 10**power for power in range(6) for step in (1, 2, 5)]
    shown = [time for time in times if low <= time <= high]
    axes.set_yticks(shown, [f"{time:,}" for time in shown])
    axes.set(xlabel=label, ylabel="microseconds")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def report(arguments: argparse.Namespace) -> None:
    tables: dict[str, list[Run]] = {}
    for line in arguments.runs.read_text().splitlines():
        run = json.loads(line)
        tables.setdefault(run["table"], []).append(run)
    for name, runs in tables.items():
        print_table(name, runs)

    def pick(table: str, in_place: bool = False) -> list[Run]:
        return [run for run in tables[table] if run["in_place"] == in_place]

    by_tokens = {
        "dispatch, in turns on 132 SMs": (pick("decode"), "dispatch_us"),
        "combine, in turns on 132 SMs": (pick("decode"), "combine_us"),
        "dispatch, together on 16 SMs each": (pick("tokens"), "dispatch_us"),
        "combine, together on 16 SMs each": (pick("tokens"), "combine_us"),
    }
    by_sms = {
        "dispatch": (pick("sms"), "dispatch_us"),
        "combine": (pick("sms"), "combine_us"),
        "combine in place": (pick("sms", in_place=True), "combine_us"),
    }
    plot(arguments.plots / "time_by_tokens.png", "tokens", "tokens of each rank", by_tokens)
    plot(arguments.plots / "time_by_sms.png", "sms", "SMs of each rank, at 4,096 tokens", by_sms)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    steps = parser.add_subparsers(required=True)
    measuring = steps.add_parser("measure")
    measuring.add_argument("traces", nargs="*", type=Path, help="routings of a hidden-2048 model")
    measuring.add_argument("--command", default=ROOT / "build/tokenyard")
    measuring.add_argument("--table", help="measure only this one")
    measuring.set_defaults(step=measure)
    reporting = steps.add_parser("report")
    reporting.add_argument("runs", type=Path)
    reporting.add_argument("--plots", type=Path, default=ROOT / "docs")
    reporting.set_defaults(step=report)
    arguments = parser.parse_args()
    arguments.step(arguments)


if __name__ == "__main__":
    main()
