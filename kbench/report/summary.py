"""The summary that ends `kbench run`: what changed, at which commit, and what failed."""

import collections
from collections.abc import Iterable, Sequence

from ..errors import abridged, cause_in
from ..history.entries import Entry, by_commit
from ..history.recording import Troubles
from ..history.regressions import Verdict
from ..history.steps import Step
from ..project.settings import Settings
from ..units import one_line
from . import causes, changes, entries

MOST_LINES, MOST_FAILURES, CASES_OF_A_COMMIT, CAUSES_OF_A_COMMIT = 30, 8, 4, 2
MOST_DOUBTS = 3


def _at_most(lines: list[str], room: int) -> list[str]:
    hidden = len(lines) - room + 1
    return lines if len(lines) <= room else [*lines[: room - 1], f"  and {hidden} more lines"]


def _failed(failures: Sequence[Troubles], settings: Settings) -> list[str]:
    lines = []
    for of_one_environment in failures:
        for commit, by_case in of_one_environment.items():
            by_cause = collections.defaultdict(list)
            for name, cause in by_case.items():
                by_cause[settings.loggable(cause_in(cause))].append(name)
            for cause, (name, *others) in by_cause.items():
                more = f" and {len(others)} more" if others else ""
                who = f"{name}{more}: " if name else ""
                lines.append(
                    f"kbench: commit {(commit or '')[:8]}: {who}{abridged(one_line(cause), 240)}"
                )
    return _at_most(lines, MOST_FAILURES)


def _worse_cases(entry: Entry) -> int:
    return sum(step.is_slower for step in entry.steps)


def _changed(steps: Iterable[Step], in_colour: bool) -> list[str]:
    lines = []
    for entry in sorted(by_commit(steps), key=lambda entry: not _worse_cases(entry)):
        worse, commit = _worse_cases(entry), entry.commit
        counts = f"{worse} worse, {len(entry.steps) - worse} better"
        lines.append(f"{commit.short} {one_line(commit.subject, 72)}: {counts}")
        worse_first = sorted(entry.steps, key=lambda step: not step.is_slower)
        rows = list(map(changes.row, worse_first[:CASES_OF_A_COMMIT]))
        lines += changes.TABLE.text(rows, heading=False, indent="  ", in_colour=in_colour)
        for group in causes.nearest(entry)[:CAUSES_OF_A_COMMIT]:
            lines.append(f"  {one_line(f'{group.title}: {group.gist}', 160)}")
    return lines


def lines(
    commits: Sequence[str],
    failures: Sequence[Troubles],
    settings: Settings,
    verdict: Verdict | None,
    directions: Sequence[str] = (),
) -> list[str]:
    """Returns the summary of those commits. `verdict` is None if the run stored nothing."""
    failed = _failed(failures, settings) or ["Nothing failed."]
    if verdict is None:
        return [*failed, "Nothing was stored."]
    every = list(verdict.series)
    steps = (step for step in verdict.steps if step.commit.hash in commits)
    ours = [step for step in steps if step.series.is_the_projects]
    changed = _changed(ours, settings.prints_in_colour)
    doubts = [doubt for doubt in verdict.doubts if doubt.commit.hash in commits]
    unjudged = [
        f"Not judged: at {doubt.commit.short}, {entries.why_unjudged(doubt)}." for doubt in doubts
    ]
    breaks = sum(any(commit.hash in commits for commit in series.breaks()) for series in every)
    broken = f"{breaks} series have a break here. Their values before it are on another scale."
    tail = [broken] if breaks else []
    tail += [*_at_most(unjudged, MOST_DOUBTS), *failed, *directions]
    nothing = "No change was found."
    if not any(len(series.readings) > 1 for series in every):
        nothing = "There is no other commit to compare with."
    return [*_at_most(changed or [nothing], MOST_LINES - 1 - len(tail)), *tail]
