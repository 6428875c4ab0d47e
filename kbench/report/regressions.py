"""What is open in the stored results, as text and as JSON."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..history.doubts import Doubt
from ..history.entries import Entry
from ..history.outages import Outage
from ..history.regressions import Verdict
from ..history.series import DEFAULT, Environment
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
        yield from _some([f"{group.title}: {group.gist}" for group in others], entries.MOST_NAMED)
    yield from (f"  {line}" for line in entries.others(entry))
    for part in entry.parts:
        yield f"  On {part.environment.name}. {entries.doubt(part)}"
        rows = [
            [*changes.cells(step), Quoted([step.case.name, f"= {DEFAULT}" if step.twin else ""])]
            for step in part.steps
        ]
        yield from _some(changes.TABLE.text(rows), 1 + MOST_LINES)
    yield f"  To confirm it: {entry.blame}"
    yield from (f"  To accept it: {entries.accepting(entry.commit)}", "")


def _outage(outage: Outage) -> Iterator[str]:
    when = f"until {outage.until.short}, from" if outage.until else "since"
    yield f"{entries.outage(outage)} {when} {outage.commit.short} {outage.commit.subject}"
    lines_on: dict[Environment, list[str]] = {}
    for series, cause in outage.causes.items():
        line = f"{series.case.name}: {cause}"
        lines_on.setdefault(series.environment, []).append(line)
    for environment, case_lines in lines_on.items():
        yield f"  On {environment.name}."
        yield from _some(case_lines)
    yield from (f"  To accept it: {entries.accepting(outage.commit)}", "")


def _doubt(doubt: Doubt) -> Iterator[str]:
    yield f"Not judged: {doubt.commit.short} {doubt.commit.subject}"
    yield f"  On {doubt.environment.name}, {entries.why_unjudged(doubt)}."
    yield from _some([series.case.name for series in doubt.series], entries.MOST_NAMED)
    yield f"  To judge it: {entries.judging(doubt)}"
    if doubt.series:
        yield f"  To accept it: {entries.accepting(doubt.commit)}"
    yield ""


def _lines(verdict: Verdict) -> Iterator[str]:
    for outage in verdict.listed_outages:
        yield from _outage(outage)
    for commit, environments in verdict.broken.items():
        for environment in environments:
            yield f"{commit.short} {commit.subject}: does not build on {environment.name}"
            yield from (f"  {environment.unbuilt[commit]}", "")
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
    """Yields the text, with whatever users wrote in it made safe for a terminal."""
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


def _regressions(verdict: Verdict) -> Iterator[dict[str, Any]]:
    steps = (step for entry in verdict.slowdowns for step in entry.steps)
    with_twins = (either for step in steps for either in (step, step.twin) if either)
    for step in with_twins:
        yield {
            "at": step.commit.hash,
            "after": step.last_before.hash,
            "environment": step.series.environment.name,
            **changes.document(step, "a", "b", "ratio", "low", "high", "causes"),
            "accept": entries.accepting(step.commit),
        }


def _outages(verdict: Verdict, status: str) -> Iterator[dict[str, Any]]:
    for outage in verdict.outages:
        if outage.status != status:
            continue
        for series, cause in outage.causes.items():
            yield {
                "at": outage.commit.hash,
                "environment": series.environment.name,
                "benchmark": series.name,
                "params": series.case.plain_params(),
                "accept": entries.accepting(outage.commit),
                "cause": cause,
                "wrong": outage.outcome == "wrong",
            }


def as_json(verdict: Verdict) -> str:
    compared = verdict.compared_at(verdict.newest_of_all)
    document = {
        "version": JSON_VERSION,
        "verdict": verdict.status.name.lower().replace("_", " "),
        "regressions": list(_regressions(verdict)),
        "failed": list(_outages(verdict, "failed")),
        "lost": list(_outages(verdict, "lost")),
        "unbuilt": [
            {"at": commit.hash, "environment": environment.name}
            for commit, environments in verdict.broken.items()
            for environment in environments
        ],
        "not_judged": list(_not_judged(verdict)),
        "compared": len({series.case.name for series in compared}),
        "cases": len(verdict.suite),
        "never_run": verdict.never_run,
    }
    return json.dumps(document, indent=1) + "\n"
