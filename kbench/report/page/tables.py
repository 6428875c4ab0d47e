"""The report's tables, and the addresses of its views."""

import itertools
import urllib.parse
from collections.abc import Sequence

from ...history.acceptance import Acceptance
from ...history.kernels import Latest
from ...history.outages import Outage
from ...history.series import BASELINE, Series
from ...history.steps import Step
from ...units import number, quantity
from .. import changes
from ..causes import Group, shortened
from ..entries import OUTCOMES
from ..table import Column, Link, Marked, Quoted, Row, Table
from . import words

NOT_MEASURED = "not measured"
COLUMNS = [
    column._replace(title=words.INTERVAL) if column.title == "interval" else column
    for column in changes.COLUMNS
]


def link(**state: str) -> str:
    return f"#{urllib.parse.urlencode(state)}"


def case(series: Series, implementations: str) -> Link:
    view = {"name": series.subject, "series": series.method, "env": series.environment.name}
    detail = ", ".join(filter(None, [series.subject_params, implementations]))
    return Link(link(view="workload", **view), series.title, detail)


def verdict(step: Step, acceptance: Acceptance) -> str:
    if acceptance.is_open(step) or not step.is_slower:
        return changes.word(step)
    return f"{changes.word(step)}, {'since undone' if step.is_undone else 'accepted'}"


def _step(step: Step, acceptance: Acceptance) -> Row:
    colour = "red" if acceptance.is_open(step) else "grey" if step.is_slower else "green"
    marked = Marked(verdict(step, acceptance), colour)
    return [case(step.series, step.implementations), marked, *changes.figures(step)[1:]]


def steps(every: Sequence[Step], acceptance: Acceptance) -> str:
    """Returns a table for each kind of series, as HTML."""
    return "\n".join(
        Table([Column(kind), *COLUMNS]).html([_step(step, acceptance) for step in of_that_kind])
        for kind, of_that_kind in itertools.groupby(every, lambda step: step.case.kind)
    )


def meanings(every: Sequence[Step], acceptance: Acceptance) -> dict[str, str]:
    """Returns those of the words that the table of these steps has."""
    cells = ((verdict(step, acceptance), changes.figures(step).interval) for step in every)
    return words.used_in(itertools.chain(*cells))


def causes(group: Group) -> str:
    rows = [
        (
            case(step.series, step.implementations),
            Quoted([shortened(said[0])], [*map(shortened, said[1:])]),
        )
        for step, said in group.cases
    ]
    return Table([Column("case"), Column("what differs")]).html(rows)


def outage(failing: Outage) -> str:
    rows = [
        (
            case(series, series.implementation),
            Quoted([series.environment.name]),
            Quoted([cause]),
        )
        for series, cause in failing.causes.items()
    ]
    return Table([Column("case"), Column("environment"), Column("reason")]).html(rows)


def _share(reading: Latest) -> str:
    if not (reading.roofs and reading.point.count):
        return "limits not measured" if reading.point.count else "work unknown"
    if not reading.share_of_roof:
        return ""
    share, bound = reading.share_of_roof
    limit = quantity(reading.roofs.gbps, "GB/s")
    if bound == "arithmetic":
        limit = quantity(reading.roofs.tflops(reading.point.count.dtype), "TFLOP/s")
    return f"{share:.0%} of {limit}{' *' if round(share, 2) > 1 else ''}"


KERNEL_COLUMNS = "Raw time", "Raw baseline", "Speed-up", "TFLOP/s", "GB/s", "Of the limit"


def kernel_cells(reading: Latest) -> list[str]:
    """Returns a cell for each of KERNEL_COLUMNS."""
    point, rival = reading.point, reading.baseline
    missing = "" if reading.implementation == BASELINE else NOT_MEASURED
    return [
        OUTCOMES.get(point.result.outcome) or quantity(point.raw, "seconds"),
        quantity(rival.raw, "seconds") if rival else missing,
        f"{number(reading.speed_up)}\N{MULTIPLICATION SIGN}" if reading.speed_up else "",
        number(point.tflops),
        number(point.gbps),
        _share(reading),
    ]
