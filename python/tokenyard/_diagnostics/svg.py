"""A diagnosis as SVG: who waits for whom, and what each expert gets."""

import html
import math
import statistics
import textwrap
from collections.abc import Iterator, Sequence

from tokenyard._diagnostics.profile import KINDS, Kind, Report, duration

_WIDTH, _MARGIN, _SIDE, _BARS, _LINE = 900, 64, 340, 150, 20
_MOST_CELLS, _MOST_LABELS = 64, 16
_INK, _GREY, _ALARM, _BLUES = "#222", "#666", "#c0392b", ("#4c78a8", "#9ecae9")
_RAMP = ((247, 247, 245), (253, 190, 110), (160, 30, 20))


def _text(x: float, y: float, words: str, anchor: str = "middle", style: str = "") -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{html.escape(words)}</text>'
    )


def _box(x: float, y: float, width: float, height: float, fill: str, style: str = "") -> str:
    size = f'width="{width:.2f}" height="{height:.2f}"'
    return f'<rect x="{x:.2f}" y="{y:.2f}" {size} fill="{fill}" {style}/>'


def _upright(x: float, y: float, words: str) -> str:
    return _text(x, y, words, style=f'transform="rotate(-90 {x:.1f} {y:.1f})"')


def _heading(x: float, y: float, words: str) -> str:
    return _text(x, y, words, "start", f'font-size="14" font-weight="bold" fill="{_INK}"')


def _shade(share: float) -> str:
    low, high, part = (*_RAMP[:2], 2 * share) if share < 0.5 else (*_RAMP[1:], 2 * share - 1)
    return "#" + "".join(f"{round(a + (b - a) * part):02x}" for a, b in zip(low, high, strict=True))


def _cells(found: Report, kind: Kind, step: int) -> list[list[float]]:
    """With many ranks, a cell is the worst of `step` by `step` pairs."""
    waits = found.waits[kind]
    firsts = range(0, len(waits), step)
    return [
        [max(w.mean + w.chunk for row in waits[i : i + step] for w in row[j : j + step])
         for j in firsts]
        for i in firsts
    ]  # fmt: skip


def _matrix(
    found: Report, cells: list[list[float]], most: float, x: float, y: float
) -> Iterator[str]:
    ranks = len(found.island_of)
    cell, each = _SIDE / len(cells), _SIDE / ranks
    for i, row in enumerate(cells):
        for j, wait in enumerate(row):
            left, top = x + j * cell, y + i * cell
            yield _box(left, top, cell, cell, _shade(wait / most), 'shape-rendering="crispEdges"')
            if ranks <= 8 and i != j:
                ink = f'font-size="9" fill="{"white" if wait > 0.7 * most else _INK}"'
                yield _text(left + cell / 2, top + cell / 2 + 4, duration(wait), style=ink)
    for rank in set(range(ranks)) - set(found.members):
        yield _box(x + rank * each, y, each, _SIDE, "#ccc")
        yield _box(x, y + rank * each, _SIDE, each, "#ccc")
    edges = [r for r in range(1, ranks) if found.island_of[r] != found.island_of[r - 1]]
    for rank in edges if len(edges) < _MOST_LABELS else ():
        yield _box(x + rank * each - 0.5, y, 1, _SIDE, _GREY)
        yield _box(x, y + rank * each - 0.5, _SIDE, 1, _GREY)
    yield _box(x, y, _SIDE, _SIDE, "none", f'stroke="{_GREY}"')
    for rank in range(0, ranks, math.ceil(ranks / (_MOST_LABELS if ranks < 100 else 8))):
        yield _text(x + (rank + 0.5) * each, y + _SIDE + 15, str(rank))
        yield _text(x - 5, y + (rank + 0.5) * each + 4, str(rank), "end")
    yield _text(x + _SIDE / 2, y + _SIDE + 33, "rank waited for")
    yield _upright(x - 36, y + _SIDE / 2, "rank that waits")


def _waits(found: Report, y: float) -> Iterator[str]:
    step = math.ceil(len(found.island_of) / _MOST_CELLS)
    cells = [_cells(found, kind, step) for kind in KINDS]
    most = max(1e-5, *(wait for matrix in cells for row in matrix for wait in row))
    for kind, matrix, x in zip(KINDS, cells, (_MARGIN, _WIDTH - _MARGIN - _SIDE), strict=True):
        yield _heading(x, y, f"Mean wait in a {kind}")
        yield from _matrix(found, matrix, most, x, y + 10)
    left, top = _WIDTH / 2 - 100, y + _SIDE + 56
    for i in range(50):
        yield _box(left + 4 * i, top, 4.5, 10, _shade(i / 49))
    yield _text(left - 6, top + 9, "0", "end")
    yield _text(left + 206, top + 9, duration(most), "start")


def _loads(found: Report, y: float) -> Iterator[str]:
    rows = [count for held in found.expert_rows for count in held.values()]
    yield _heading(_MARGIN, y, "Rows of each expert in a dispatch")
    if not any(rows):
        yield _text(_MARGIN, y + 24, "No rows were dispatched.", "start")
        return
    width, base = _WIDTH - 2 * _MARGIN, y + 24 + _BARS
    bar, scale, x = width / len(rows), _BARS / max(rows), float(_MARGIN)
    busy = {(f.rank, f"seat {f.seat}" if f.expert is None else f.expert) for f in found.findings}
    labelled = -math.inf
    for turn, rank in enumerate(r for r, held in enumerate(found.expert_rows) if held):
        held = found.expert_rows[rank]
        if (middle := x + bar * len(held) / 2) > labelled + 30:
            labelled = middle
            yield _text(middle, base + 15, str(rank))
        for expert, count in held.items():
            top, drawn = base - count * scale, bar - 1 if bar > 3 else max(bar, 0.5)
            if (rank, expert) in busy:
                yield _box(x, top, max(drawn, 2), count * scale, _ALARM)
                name = expert if isinstance(expert, str) else f"expert {expert}"
                yield _text(x + bar / 2, top - 4, name, style=f'fill="{_ALARM}"')
            else:
                yield _box(x, top, drawn, count * scale, _BLUES[turn % 2])
            x += bar
    usual = base - statistics.median(rows) * scale
    yield f'<path d="M{_MARGIN} {usual:.1f}h{width}" stroke="{_INK}" stroke-dasharray="4 4"/>'
    yield _text(_MARGIN + width + 5, usual + 4, "median", "start")
    yield _box(_MARGIN, base, width, 1, _GREY)
    yield _text(_MARGIN - 5, base + 4, "0", "end")
    yield _text(_MARGIN - 5, base - _BARS + 4, f"{max(rows):.{int(max(rows) < 10)}f}", "end")
    yield _text(_WIDTH / 2, base + 33, "rank that holds it")


def draw(found: Report, verdict: Sequence[str]) -> str:
    lines = [line for sentence in verdict for line in textwrap.wrap(sentence, 100)]
    if len(lines) > 8:
        lines[7:] = ["Print the diagnosis for the rest."]
    waits_at = 56 + _LINE * len(lines)
    loads_at = waits_at + _SIDE + 100
    height = loads_at + _BARS + 76
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12" fill="{_GREY}">',
        _box(0, 0, _WIDTH, height, "white"),
        *(
            _text(_MARGIN, 32 + _LINE * i, line, "start", f'font-size="14" fill="{_INK}"')
            for i, line in enumerate(lines)
        ),
        *_waits(found, waits_at),
        *_loads(found, loads_at),
        "</svg>",
    ]
    return "\n".join(parts)
