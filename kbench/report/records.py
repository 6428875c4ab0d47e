"""Results as flat records, with one for each block, as a data frame takes them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..history.series import Environment
from ..model.causes import SEPARATOR
from .page import spreadsheet

FlatRecord = dict[str, object]

# The lists of cases in the JSON of compare, blame, regressions, peers and check.
SECTIONS = (
    *("results", "culprits", "ranges", "broken", "speed_ups", "end_to_end"),
    *("regressions", "failed", "lost", "sweep"),
)
RATES = "tflop_per_s", "gb_per_s"  # They need the suite, which need not import here.


def _by_block(record: FlatRecord, name: str, values: Sequence[Any] | None) -> Iterator[FlatRecord]:
    """What has no blocks, such as a failure, still gets one record."""
    if not values:
        yield record | {"block": None, name: None}
    for number, value in enumerate(values or ()):
        yield record | {"block": number, name: value}


def of_results(environments: Sequence[Environment]) -> Iterator[FlatRecord]:
    for series, point in spreadsheet.points(environments):
        cells = spreadsheet.row(series, point).items()
        record = {name: cell for name, cell in cells if name not in RATES}
        record |= {"date": point.commit.date, "position": point.commit.position}
        record |= {f"param_{name}": value for name, value in series.readable_params.items()}
        yield from _by_block(record, "block_value", point.result.samples)


def _flat(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat(f"{'param' if name == 'params' else name}_{key}", inner)
    elif name == "causes":
        yield name, "\n".join(f"{cause['kind']}: {cause['text']}" for cause in value)
    elif not isinstance(value, list):
        yield name, value
    elif all(isinstance(item, str) for item in value):
        yield name, SEPARATOR.join(value)


def _of_an_entry(section: str, entry: Mapping[str, Any]) -> Iterator[FlatRecord]:
    record: FlatRecord = {"section": section}
    for name in (name for name in entry if name not in ("pairs", "samples")):
        record.update(_flat(name, entry[name]))
    if "samples" not in entry:
        yield from _by_block(record, "block_ratio", entry.get("pairs"))
    # `kbench peers` keeps every round of every block.
    for contender, samples in entry.get("samples", {}).items():
        for number, seconds in enumerate(samples):
            yield record | {"contender": contender, "round": number, "round_value": seconds}


def is_a_commands(document: Mapping[str, Any]) -> bool:
    return any(isinstance(document.get(section), list) for section in SECTIONS)


def of_a_command(document: Mapping[str, Any]) -> Iterator[FlatRecord]:
    for section in SECTIONS:
        for entry in document[section] if isinstance(document.get(section), list) else ():
            yield from _of_an_entry(section, entry)
