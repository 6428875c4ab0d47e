"""The verdicts as a table, as JSON and as Markdown. Names and messages stay text in each."""

import collections
import dataclasses
import json
import math
import re
import statistics
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .cases import Case

JSON_VERSION = 1
ORDER = ("failed", "slower", "unsure", "faster", "same", "skipped")
STYLES = {"failed": "bold red", "slower": "red", "unsure": "yellow", "faster": "green"}
HEADINGS = ("verdict", "B/A", "interval", "A", "B", "benchmark")
# A table is filled up to this many rows with cases that did not change.
SHORT_TABLE = 12
# GitHub takes 65,536 characters in a comment.
MOST_MARKDOWN_ROWS, LONGEST_NOTE = 100, 200
SCALES = {
    "seconds": ((1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")),
    "bytes": ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")),
}


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text).strip()


def _as_code(text: str) -> str:
    """For a table's cell. Only in a code span does GitHub leave HTML, links and @names alone."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    # Backslashes before a bar could undo its escape, and so end the cell.
    escaped = re.sub(r"(\\*)\|", lambda found: found[1] * 2 + r"\|", _one_line(text))
    return f"{fence} {escaped} {fence}"


def _quantity(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    for scale, symbol in SCALES.get(unit, ()):
        if abs(value) >= 0.9995 * scale:
            return f"{value / scale:.3g} {symbol}"
    return f"{value:.6g}"


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _values(case: Case) -> list[float | None]:
    if case.ending or not case.pairs:
        return [None, None]
    return [statistics.median(p.a for p in case.pairs), statistics.median(p.b for p in case.pairs)]


def _note(case: Case) -> str:
    if not case.ending:
        return "" if case.pairs else "not reached in time"
    lines = case.ending.cause.strip().splitlines() or [""]
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b|the process ", line)]
    cause = re.sub(r"^(\w+\.)+(?=\w+:)", "", (errors or lines)[-1])
    return f"at {case.ending.at}: {_one_line(cause)[:LONGEST_NOTE]}"


def _badness(case: Case) -> tuple[int, bool, float]:
    ratio = case.estimate.ratio if case.estimate and not case.ending else 1.0
    at_both = case.ending is not None and case.ending.at == "both"
    rank = -1 if case.verdict == "failed" and case.is_regression else ORDER.index(case.verdict)
    return rank, at_both, -ratio


def _figures(case: Case) -> list[str]:
    if case.ending or not (estimate := case.estimate):
        return [""] * 4
    shown = estimate.low != estimate.high and estimate.high < 1000 * estimate.low
    interval = f"{estimate.low:.3f}-{estimate.high:.3f}" if shown else ""
    if estimate.low == estimate.high:
        interval = "exact"
    return [f"{estimate.ratio:.3f}", interval, *(_quantity(x, case.unit) for x in _values(case))]


@dataclasses.dataclass
class Report:
    a: str
    b: str
    threshold: float
    seconds: float
    cases: Sequence[Case]

    def __post_init__(self) -> None:
        self.cases = sorted(self.cases, key=_badness)

    def _shown(self) -> list[Case]:
        def is_news(case: Case) -> bool:
            one_sided = case.ending is not None and case.ending.at != "both"
            return case.verdict not in ("same", "skipped") or one_sided

        room = max(0, SHORT_TABLE - sum(map(is_news, self.cases)))
        quiet = [case for case in self.cases if case.verdict == "same"]
        filling = (quiet or [case for case in self.cases if not is_news(case)])[:room]
        return [case for case in self.cases if is_news(case) or case in filling]

    def _summary(self, rows: int) -> str:
        counts = collections.Counter(case.verdict for case in self.cases)
        text = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ORDER if counts[verdict])
        hidden = f"; {len(self.cases) - rows} not shown" if rows < len(self.cases) else ""
        text += f" (threshold {100 * self.threshold:g}%, {self.seconds:.0f} s{hidden})."
        if counts["unsure"]:
            text += " To settle more, raise `--budget` or narrow `-b`."
        return text

    def print(self) -> None:
        console = Console(highlight=False)
        if not console.is_terminal:
            console.width = 1000  # One line for each case, for a log and for grep.
        figures = [Column(name, justify="right", no_wrap=True) for name in HEADINGS[1:-1]]
        first, last = Column(HEADINGS[0], no_wrap=True), Column(HEADINGS[-1], overflow="fold")
        table = Table(first, *figures, last, box=None, pad_edge=False)
        shown = self._shown()
        for case in shown:
            name = Text(" ".join(filter(None, [_one_line(case.name), _note(case)])))
            table.add_row(Text(case.verdict, STYLES.get(case.verdict, "")), *_figures(case), name)
        with console.capture() as captured:
            console.print(table)
        print(f"A: {_one_line(self.a)}\nB: {_one_line(self.b)}\n")
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))
        print(f"\n{self._summary(len(shown))}")

    def markdown(self) -> str:
        shown = self._shown()[:MOST_MARKDOWN_ROWS]
        lines = ["| A | B |", "|---|---|", f"| {_as_code(self.a)} | {_as_code(self.b)} |", ""]
        lines += [self._summary(len(shown)), "", f"| {' | '.join(HEADINGS)} |"]
        lines.append("|---|--:|--:|--:|--:|---|")
        for case in shown:
            verdict = f"**{case.verdict}**" if case.is_regression else case.verdict
            name = " ".join(map(_as_code, filter(None, [case.name, _note(case)])))
            lines.append(f"| {' | '.join([verdict, *_figures(case), name])} |")
        return "\n".join(lines) + "\n"

    def json(self) -> str:
        about = {"a": self.a, "b": self.b, "threshold": self.threshold, "seconds": self.seconds}
        document = {"version": JSON_VERSION, **about, "results": list(map(_result, self.cases))}
        return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _result(case: Case) -> dict[str, Any]:
    estimate = None if case.ending else case.estimate
    a, b = map(_finite, _values(case))
    return {
        "benchmark": case.benchmark,
        "params": case.plain_params(),
        **{key: _finite(getattr(estimate, key, None)) for key in ("ratio", "low", "high")},
        "verdict": case.verdict,
        "a": a,
        "b": b,
        "unit": case.unit,
        "pairs": [_finite(math.exp(pair.log)) for pair in case.pairs],
        "at": case.ending.at if case.ending else None,
        "cause": case.ending.cause if case.ending else None,
    }
