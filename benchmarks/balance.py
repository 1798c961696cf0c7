"""How well the planner evens out recorded loads. Needs no GPU.

    python benchmarks/balance.py counts COUNTS.csv --ranks 32   # a row a layer, a column an expert
    python benchmarks/balance.py trace TRACE.csv --ranks 8      # as record_routing.py writes it

A trace is planned from its first half, and judged by its second. An imbalance is the busiest rank's
load over the mean, with an expert's load shared evenly by its seats.
"""

import argparse
import csv
import statistics
import time
from collections import Counter
from itertools import compress
from pathlib import Path

import tokenyard


def read_rows(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.reader(file) if "".join(row).strip()]
    if not rows:
        raise ValueError("it is empty")
    if len(rows[-1]) == 1:
        raise ValueError(f"cells must be separated by commas, but a line is {rows[-1][0]!r}")
    return rows


def spread(name: str, values: list[float]) -> None:
    print(f"{name:<20}{statistics.median(values):>10.4g}{max(values):>10.4g}")


def plan_layers(rows: list[list[str]], ranks: int, spares: int) -> None:
    layers = [[float(cell) for cell in row] for row in rows]
    plans, milliseconds = [], []
    for loads in layers:
        start = time.perf_counter()
        plans.append(tokenyard.balance(loads, ranks, spare_experts=spares))
        milliseconds.append((time.perf_counter() - start) * 1e3)
    print(f"{f'{len(plans)} layers':<20}{'median':>10}{'worst':>10}")
    spread("imbalance before", [plan.imbalance_before for plan in plans])
    spread("imbalance after", [plan.imbalance for plan in plans])
    spread("moves", [plan.moves for plan in plans])
    spread("planning, ms", milliseconds)


def predict(rows: list[list[str]], ranks: int, spares: int) -> None:
    is_id = [name.strip().lower().startswith("expert") for name in rows[0]]
    if not any(is_id):
        raise ValueError(f"it must begin with expert_0,expert_1,... and not {','.join(rows[0])!r}")
    if len(rows) < 3:
        raise ValueError(f"it has {len(rows) - 1} tokens, and needs two or more")
    tokens = [[int(cell) for cell in compress(row, is_id)] for row in rows[1:]]
    experts, middle = max(map(max, tokens)) + 1, len(tokens) // 2

    def loads(half: list[list[int]]) -> list[int]:
        counts = Counter(expert for token in half for expert in token)
        return [counts[expert] for expert in range(experts)]

    plan = tokenyard.balance(loads(tokens[:middle]), ranks, spare_experts=spares)
    later = loads(tokens[middle:])
    before, after = (
        tokenyard.balance(later, ranks, spare_experts=spares, current=seats).imbalance_before
        for seats in (None, plan.experts)
    )
    print(
        f"{plan.moves} moves take the second half's imbalance from {before:.3f} to {after:.3f}: "
        f"the busiest rank's load changes by {after / before - 1:+.1%}"
    )


def main() -> None:
    kinds = {"counts": plan_layers, "trace": predict}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("file", type=Path)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--spare-experts", type=int, default=1, help="on each rank")
    arguments = parser.parse_args()
    try:
        kinds[arguments.kind](read_rows(arguments.file), arguments.ranks, arguments.spare_experts)
    except (OSError, ValueError, csv.Error, tokenyard.Error) as error:
        parser.error(f"{arguments.file}: {error}")


if __name__ == "__main__":
    main()
