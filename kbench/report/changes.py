"""A change in figures and words, as a row of a table, and as JSON."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import cause_in
from ..model.causes import as_json
from ..model.changes import Change
from ..model.roofline import rate_unit
from ..units import one_line, quantity, ratio_or_difference, ratios
from .causes import in_words
from .table import Column, Marked, Quoted, Row, Table

FIGURES = "B/A", "interval", "A", "B"
COLUMNS = Column("verdict"), *(Column(title, is_numeric=True) for title in FIGURES)
TABLE = Table([*COLUMNS, Column("benchmark")])
COLOURS = {"failed": "red", "lost": "red", "slower": "red", "unsure": "yellow", "faster": "green"}
# Only a time is slower or faster.
OF_A_SIZE = {"slower": "larger", "faster": "smaller"}
# Any other unit is a user's text, which Markdown could take for markup.
PLAIN_UNIT = re.compile(r"[A-Za-zµ%/ ]*")
LONGEST_REASON = 200


class Figures(NamedTuple):
    """A change as every table and page prints it."""

    verdict: str
    ratio: str = ""
    interval: str = ""
    before: str = ""
    after: str = ""


def _values(change: Change) -> list[str]:
    """Returns the two values in words, with all their digits if rounding hides a count's change."""
    values, unit = (change.before, change.after), change.case.unit
    if rate := rate_unit(change.case.benchmark):
        return [quantity(value and 1 / value, rate) for value in values]
    rounded = [quantity(value, unit) for value in values]
    is_hidden = len(set(rounded)) < len(set(values)) and not change.case.is_noisy
    return [quantity(value, unit, exact=True) for value in values] if is_hidden else rounded


def _interval(change: Change, ratio: float) -> str:
    if change.is_of_medians:
        return "medians"
    if change.low == change.high:
        return "shared" if change.is_shared else "exact"
    is_bounded = change.high < 1000 * change.low
    return "-".join(ratios(ratio, change.low, change.high)[1:]) if is_bounded else ""


def word(change: Change) -> str:
    is_a_time = change.case.unit == "seconds"
    return change.verdict if is_a_time else OF_A_SIZE.get(change.verdict, change.verdict)


def figures(change: Change) -> Figures:
    if (ratio := change.ratio) is None:
        return Figures(word(change))
    shown = ratio_or_difference(change.before or 0, change.after or 0, ratio, change.case.unit)
    return Figures(word(change), shown, _interval(change, ratio), *_values(change))


def size(change: Change) -> str:
    """Returns the size of a change in words, such as "1.25x slower"."""
    shown = figures(change)
    if shown.ratio.startswith(("+", "-")):
        return f"{shown.ratio[1:]} {shown.verdict}"
    if change.verdict == "faster" and change.ratio:
        return f"{ratios(1 / change.ratio)[0]}\N{MULTIPLICATION SIGN} {shown.verdict}"
    if change.verdict == "faster":
        return "down to 0"
    is_finite = math.isfinite(change.ratio or 0)
    return f"{shown.ratio}\N{MULTIPLICATION SIGN} {shown.verdict}" if is_finite else "up from 0"


def reason(change: Change) -> str:
    """Returns why a case has no ratio, or an empty string if it has one."""
    if change.ended_at:
        cause = cause_in(change.reason)
        return f"at {change.ended_at}: {one_line(cause, LONGEST_REASON)}"
    return "not reached in time" if change.ratio is None else ""


def causes(change: Change) -> list[str]:
    return in_words(change.causes) if change.has_changed else []


def cells(change: Change) -> Row:
    """Returns a cell for each of COLUMNS."""
    shown = figures(change)
    verdict = Marked(shown.verdict, COLOURS.get(change.verdict, ""), change.is_regression)
    if PLAIN_UNIT.fullmatch(change.case.unit):
        return [verdict, shown.ratio, shown.interval, shown.before, shown.after]
    ratio = Quoted([shown.ratio]) if shown.ratio.startswith(("+", "-")) else shown.ratio
    return [verdict, ratio, shown.interval, Quoted([shown.before]), Quoted([shown.after])]


def row(change: Change, notes: Sequence[str] = ()) -> Row:
    return [*cells(change), Quoted([change.case.name, reason(change)], notes)]


def finite(value: float | None) -> float | None:
    """Returns the value, or None in place of an infinity, which JSON does not have."""
    return value if value is not None and math.isfinite(value) else None


def document(change: Change, *keys: str) -> dict[str, Any]:
    """Returns a change as JSON data: its case, and the named fields or else all of them."""
    has_ratio = change.ratio is not None and not change.is_of_medians
    fields = {
        "ratio": finite(change.ratio),
        "low": finite(change.low) if has_ratio else None,
        "high": finite(change.high),
        "largest_slowdown": finite(change.largest_slowdown),
        "verdict": change.verdict,
        "a": finite(change.before),
        "b": finite(change.after),
        "unit": change.case.unit,
        "pairs": list(map(finite, change.pairs)),
        "shared": change.is_shared,
        "at": change.ended_at or None,
        "cause": change.reason if change.ended_at else None,
        "causes": list(map(as_json, change.causes or ())),
    }
    case: dict[str, Any] = {
        "benchmark": change.case.benchmark,
        "params": change.case.plain_params(),
    }
    if other := change.case_at_b:
        case["case_b"] = {"benchmark": other.benchmark, "params": other.plain_params()}
    return case | {key: fields[key] for key in keys or fields}
