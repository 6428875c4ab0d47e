"""What is open in the stored results, as text and as JSON."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..history.doubts import Doubt
from ..history.entries import Entry
from ..history.regressions import Verdict
from ..history.series import DEFAULT
from ..units import one_line
from . import causes, changes, entries
from .table import Quoted

JSON_VERSION = 1
MOST_LINES = 10


def _some(lines: Sequence[str], room: int = MOST_LINES) -> list[str]:
    more = [f"and {len(lines) - room} more"] if lines[room:] else []
    return [f"    {line}" for line in [*lines[:room], *more]]


def _slowdown(entry: Entry) -> Iterator[str]:
    for topic, size, interval, detail in map(entries.lead, entry.leads[: entries.MOST_NAMED]):
        yield f"{' '.join(filter(None, [topic, size, interval]))}  {detail}"
    yield f"  Commit: {entry.commit.short} {entry.commit.subject}"
    yield f"  Cause: {entries.cause(entry)}"
    already_named = 1 if causes.nearest(entry) else 0
    if others := causes.every(entry)[already_named:]:
        yield "  Other differences:"
        yield from _some([f"{x.title}: {x.gist}" for x in others], entries.MOST_NAMED)
    yield from (f"  {line}" for line in entries.others(entry))
    for part in entry.parts:
        yield f"  On {part.environment.name}. {entries.doubt(part)}"
        rows = [
            [*changes.cells(x), Quoted([x.case.name, f"= {DEFAULT}" if x.twin else ""])]
            for x in part.steps
        ]
        yield from _some(changes.TABLE.text(rows), 1 + MOST_LINES)
    yield f"  To confirm it: {entry.blame}"
    yield from (f"  To accept it: {entries.accepting(entry.commit)}", "")


def _doubt(doubt: Doubt) -> Iterator[str]:
    yield f"Not judged: {doubt.commit.short} {doubt.commit.subject}"
    yield f"  On {doubt.environment.name}, {entries.why_unjudged(doubt)}."
    yield from _some([series.case.name for series in doubt.series], entries.MOST_NAMED)
    yield f"  To judge it: {entries.judging(doubt)}"
    if doubt.series:
        yield f"  To accept it: {entries.accepting(doubt.commit)}"
    yield ""


def _lines(verdict: Verdict) -> Iterator[str]:
    for commit, environments in verdict.broken.items():
        where = ", ".join(each.name for each in environments)
        yield from (f"{commit.short} {commit.subject}: does not build on {where}", "")
    for outage in verdict.outages:
        yield f"{entries.outage(outage)} since {outage.commit.short} {outage.commit.subject}"
        for environment in dict.fromkeys(x.environment for x in outage.series):
            own = (x for x in outage.series if x.environment is environment)
            yield f"  On {environment.name}."
            yield from _some([f"{x.case.name}: {x.points[-1].result.cause}" for x in own])
        yield from (f"  To accept it: {entries.accepting(outage.commit)}", "")
    for entry in verdict.slowdowns:
        yield from _slowdown(entry)
    yield from (f"Not judged: {clause}." for clause in entries.unreadable(verdict))
    for doubt in verdict.doubts[: entries.MOST_NAMED]:
        yield from _doubt(doubt)
    if older := verdict.doubts[entries.MOST_NAMED :]:
        yield from (f"--json lists {len(older)} more that are not judged.", "")
    yield entries.headline(verdict)
    yield entries.evidence(verdict)


def lines(verdict: Verdict) -> Iterator[str]:
    for line in _lines(verdict):
        yield " " * (len(line) - len(line.lstrip())) + one_line(line)


def _not_judged(verdict: Verdict) -> Iterator[dict[str, Any]]:
    yield from ({"reason": "damaged", "file": name} for name in verdict.damaged)
    if verdict.unmeasured:
        yield {"reason": "unmeasured", "at": verdict.unmeasured.hash}
    for doubt in verdict.doubts:
        yield {
            "reason": doubt.kind,
            "at": doubt.commit.hash,
            "environment": doubt.environment.name,
            "cases": [series.case.name for series in doubt.series],
        }


def as_json(verdict: Verdict) -> str:
    found: dict[str, list[Any]] = {"regressions": [], "failed": [], "lost": [], "unbuilt": []}
    steps = (x for entry in verdict.slowdowns for step in entry.steps for x in (step, step.twin))
    for step in filter(None, steps):
        place = {"at": step.commit.hash, "after": step.last_before.hash}
        figures = changes.document(step, "a", "b", "ratio", "low", "high", "causes")
        where = {"environment": step.series.environment.name}
        found["regressions"].append(
            place | where | figures | {"accept": entries.accepting(step.commit)}
        )
    for outage in verdict.outages:
        for series in outage.series:
            case = {"benchmark": series.name, "params": series.case.plain_params()}
            where = {"at": outage.commit.hash, "environment": series.environment.name}
            about = {"accept": entries.accepting(outage.commit)}
            found[outage.status].append(
                where | case | about | {"cause": series.points[-1].result.cause}
            )
    for commit, environments in verdict.broken.items():
        found["unbuilt"] += [{"at": commit.hash, "environment": x.name} for x in environments]
    document = {
        "version": JSON_VERSION,
        "verdict": verdict.status.name.lower().replace("_", " "),
        **found,
        "not_judged": list(_not_judged(verdict)),
        "compared": len({series.case.name for series in verdict.compared}),
        "cases": len(verdict.suite),
        "never_run": verdict.never_run,
    }
    return json.dumps(document, indent=1) + "\n"
