"""Every result as a row of CSV."""

import csv
import datetime
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...history.series import Commit, Environment, Point, Series
from ...model.results import Result, Spread


def _inert(cell: object) -> object:
    """Returns the cell, with a leading ' if a spreadsheet would run it as a formula."""
    if isinstance(cell, str) and (
        cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(tuple("=+-@"))
    ):
        return f"'{cell}"
    return cell


def _quartile(stored: float | None, result: Result) -> float | None:
    """It is stored with five digits, which could put it on the wrong side of an equal value."""
    if stored is None or result.number is None:
        return stored
    return result.number if math.isclose(stored, result.number, rel_tol=1e-4) else stored


def row(series: Series, point: Point) -> dict[str, object]:
    """Returns the cells by the names of their columns, in the order of the file."""
    commit, result, labels = point.commit, point.result, series.environment.labels
    record, spread = result.record, result.spread or Spread()
    return {
        "commit": commit.hash,
        "date": commit.date.isoformat(),
        "subject": commit.subject,
        "machine": labels.get("machine"),
        "device": labels.get("device"),
        "device_model": labels.get("device model"),
        "jax": labels.get("jax"),
        "environment": series.environment.name,
        "benchmark": series.name,
        "params": series.params_in_a_line,
        "status": result.status or "ok",
        "value": result.number,
        "unit": series.benchmark["unit"],
        "q25": _quartile(spread.q_25, result),
        "q75": _quartile(spread.q_75, result),
        "tflop_per_s": point.tflops,
        "gb_per_s": point.gbps,
        "raw_value": point.raw,
        "shared": record and record.shared,
        "replicates": record and spread.repeat,
        "smallest_visible_change": record and record.resolution,
        "origin": record and record.origin,
        "median": _quartile(statistics.median(result.samples), result) if result.samples else None,
        "cause": result.cause,
    }


def points(environments: Sequence[Environment]) -> Iterator[tuple[Series, Point]]:
    for environment in environments:
        for series in environment.in_order():
            for point in sorted([*series.points, *series.gaps], key=lambda point: point.commit):
                yield series, point


def _heading() -> list[str]:
    """Returns the columns' names, which a file with no results has too."""
    benchmark = {"name": "", "unit": "", "param_names": []}
    commit = Commit(0, "", datetime.datetime.min, "")
    return list(row(Series(benchmark, (), Environment({}), 0.0), Point(commit, Result(None))))


def write(path: Path, environments: Sequence[Environment]) -> None:
    # Without a byte-order mark, Excel takes the file for the system's own encoding.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        # Text is always quoted, since some spreadsheets also split a line at a semicolon.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_heading())
        for series, point in points(environments):
            writer.writerow(map(_inert, row(series, point).values()))
