"""Every result as a row of CSV."""

import codecs
import collections
import contextlib
import csv
import datetime
import functools
import gzip
import io
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...history.series import Commit, Environment, Point, Series
from ...model.results import Result, Spread

WHOLE = "results.csv"
# About 40 MB. GitHub warns of a file over 50 MB, and refuses one over 100.
MOST_ROWS = 100_000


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


def _of_the_commit(commit: Commit) -> dict[str, object]:
    return {"commit": commit.hash, "date": commit.date.isoformat(), "subject": commit.subject}


def row(series: Series, point: Point) -> dict[str, object]:
    """Returns the cells by the names of their columns, in the order of the file."""
    return _of_the_commit(point.commit) | _of_the_result(series, point)


def _of_the_result(series: Series, point: Point) -> dict[str, object]:
    result, labels = point.result, series.environment.labels
    record, spread = result.record, result.spread or Spread()
    return {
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


def _position(point: Point) -> int:
    return point.commit.position


def points(environments: Sequence[Environment]) -> Iterator[tuple[Series, Point]]:
    for environment in environments:
        for series in environment.in_order():
            for point in sorted([*series.points, *series.gaps], key=_position):
                yield series, point


def _heading() -> list[str]:
    """Returns the columns' names, which a file with no results has too."""
    benchmark = {"name": "", "unit": "", "param_names": []}
    commit = Commit(0, "", datetime.datetime.min, "")
    return list(row(Series(benchmark, (), Environment({}), 0.0), Point(commit, Result(None))))


def _encoded(cells: Iterable[object], end: str) -> bytes:
    # Text is always quoted, since some spreadsheets also split a line at a semicolon.
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_inert, cells))
    return (line.getvalue().removesuffix("\r\n") + end).encode(errors="replace")


def _lines(environments: Sequence[Environment]) -> Iterator[tuple[Commit, bytes]]:
    start_of = functools.cache(lambda commit: _encoded(_of_the_commit(commit).values(), ","))
    last_series, last_result, rest = None, None, b""
    for series, point in points(environments):
        if series is not last_series or point.result is not last_result:
            last_series, last_result = series, point.result
            rest = _encoded(_of_the_result(series, point).values(), "\r\n")
        yield point.commit, start_of(point.commit) + rest


def _parts(environments: Sequence[Environment]) -> dict[Commit, int]:
    """Numbers the commits' files, oldest first, so that a new commit changes only the last."""
    every = (series for environment in environments for series in environment.series.values())
    rows = collections.Counter(x.commit for series in every for x in (*series.points, *series.gaps))
    parts, part, filled = {}, 0, 0
    for commit, count in sorted(rows.items()):
        if filled and filled + count > MOST_ROWS:
            part, filled = part + 1, 0
        parts[commit], filled = part, filled + count
    return parts


def write(folder: Path, environments: Sequence[Environment]) -> list[str]:
    """Returns the names of the files. A long history has several, which are compressed."""
    parts = _parts(environments)
    count = max(parts.values(), default=0) + 1
    names = [WHOLE] if count == 1 else [f"results-{n:03}.csv.gz" for n in range(1, count + 1)]
    with contextlib.ExitStack() as stack:
        files = []
        for name in names:
            path = folder / name
            raw = path.open("wb") if name == WHOLE else gzip.GzipFile(path, "wb", 3, mtime=0)
            files.append(stack.enter_context(io.BufferedWriter(raw, 1 << 16)))
            # Without a byte-order mark, Excel takes the file for the system's own encoding.
            files[-1].write(codecs.BOM_UTF8 + _encoded(_heading(), "\r\n"))
        for commit, line in _lines(environments):
            files[parts[commit]].write(line)
    return names
