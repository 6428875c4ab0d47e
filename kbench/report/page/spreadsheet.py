"""Every result as a row of CSV."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...history.series import NAMING_LABELS, Environment

COLUMNS = (
    *("commit", "date", "subject", "machine", "device", "device_model", "jax", "environment"),
    *("benchmark", "params", "status", "value", "unit", "q25", "q75", "tflop_per_s", "gb_per_s"),
    *("raw_value", "shared", "replicates", "smallest_visible_change", "origin"),
)
STATUSES = {"": "ok", "failed": "failed", "unbuilt": "failed", "lost": "lost"}


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula. A leading ' keeps it text."""
    if isinstance(cell, str) and (
        cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(tuple("=+-@"))
    ):
        return f"'{cell}"
    return cell


def _rows(environment: Environment) -> Iterator[Sequence[object]]:
    where = [*map(environment.labels.get, NAMING_LABELS), environment.name]
    for _, series in sorted(environment.series.items()):
        params = " ".join(f"{name}={value}" for name, value in series.readable_params.items())
        for point in sorted([*series.points, *series.gaps], key=lambda point: point.commit):
            commit, case, record = point.commit, point.case, point.case.record
            yield (
                *(commit.hash, commit.date.isoformat(), commit.subject, *where),
                *(series.name, params, STATUSES[case.status], case.value),
                *(series.benchmark["unit"], case.stats.get("q_25"), case.stats.get("q_75")),
                *(point.tflops, point.gbps, point.raw),
                *(
                    (record.shared, case.stats["repeat"], record.resolution, record.origin)
                    if record
                    else [None] * 4
                ),
            )


def write(path: Path, environments: Sequence[Environment]) -> None:
    # Without a byte-order mark, Excel takes the file for the system's own encoding.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        # Text is always quoted, since some spreadsheets also split a line at a semicolon.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(COLUMNS)
        for environment in environments:
            writer.writerows(map(_inert, row) for row in _rows(environment))
