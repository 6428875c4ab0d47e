"""The sentences that the report and `kbench regressions` share."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ..history import doubts
from ..history.doubts import Doubt
from ..history.entries import Entry, Part
from ..history.regressions import Outage, Verdict
from ..history.series import Commit
from ..history.steps import Step
from ..model.cases import RUN_TIME
from ..model.verdicts import Status
from ..units import counted
from . import causes, changes

MOST_NAMED = 3
STATES = {"failed": "failing", "lost": "lost"}
STYLES = {Status.SLOWER: "bad", Status.NOT_JUDGED: "unjudged", Status.CLEAR: "good"}
DOUBTS = {
    doubts.UNFINISHED: "its run was cut short",
    doubts.MISSING: "it has no result for {cases} that an earlier commit has",
    doubts.BREAK: "it lies across a break in {cases}",
    doubts.UNPAIRED: "too few unpaired results lie around it in {cases}",
    doubts.UNSURE: "a large slowdown is not ruled out in {cases}",
}


class Lead(NamedTuple):
    """An op, "1.25x slower", "(1.21-1.29)", and the case with its two values."""

    topic: str
    size: str
    interval: str
    detail: str


def lead(step: Step) -> Lead:
    found, series = changes.figures(step), step.series
    topic = series.topic if step.case.kind == RUN_TIME else f"{series.topic} {step.case.kind}"
    interval = f"({found.interval})" if found.interval[:1].isdigit() else ""
    case = ", ".join(filter(None, [series.subject_params, step.implementations, series.label]))
    detail = f"{case}: {found.before} \N{RIGHTWARDS ARROW} {found.after}"
    return Lead(topic, changes.size(step), interval, detail)


def others(entry: Entry) -> list[str]:
    """What the first leads leave out: more topics, and the other kinds of series."""
    lines = []
    if more := entry.leads[MOST_NAMED:]:
        lines.append(f"Also {', '.join(f'{x.topic} {x.size}' for x in map(lead, more))}.")
    for kind, steps in entry.other_kinds.items():
        cases, worst = counted(len({x.case.name for x in steps}), "case"), lead(steps[0])
        rise = f"{steps[0].series.topic}, {worst.size} ({worst.detail})"
        lines.append(f"{kind.capitalize()}: {cases}. The worst is {rise}.")
    return lines


def cause(entry: Entry) -> str:
    """Returns the likeliest one."""
    if groups := causes.nearest(entry):
        return f"{causes.shortened(groups[0].title)}: {groups[0].gist}"
    was_sought = any(step.causes is not None for step in entry.nearest)
    return causes.NOTHING_FOUND if was_sought else "no cause is stored"


def doubt(part: Part) -> str:
    """Why the commit may not be the one to blame."""
    since = part.last_before.short
    if part.is_gradual:
        return f"It crept up over the {part.span} commits since {since}."
    if part.span > 1:
        return f"It may have begun at any of the {part.span} commits since {since}."
    return ""


def outage(found: Outage) -> str:
    return f"{counted(len(found.cases), 'case')} {STATES[found.status]}"


def accepting(commit: Commit) -> str:
    return f"kbench accept {commit.short}"


def headline(verdict: Verdict) -> str:
    parts = []
    for status, state in STATES.items():
        names = {x for each in verdict.outages if each.status == status for x in each.cases}
        parts += [f"{counted(len(names), 'case')} {state}"] if names else []
    parts += [f"{commit.short} does not build" for commit in verdict.broken]
    sentences = [", ".join(parts)] if parts else []
    if slowdowns := verdict.slowdowns:
        named = [f"{x.topic} {x.size}" for x in (lead(x.leads[0]) for x in slowdowns[:MOST_NAMED])]
        named += [f"and {len(slowdowns) - MOST_NAMED} older"] if slowdowns[MOST_NAMED:] else []
        sentences.insert(0, f"{counted(len(slowdowns), 'slowdown')}: {', '.join(named)}")
    if sentences:
        return " ".join(f"{sentence}." for sentence in sentences)
    if verdict.is_judged:
        return "Nothing is slower, failing or lost."
    first, *others = unjudged(verdict) or ["there is no other commit to compare with"]
    return f"Not judged: {first}{f', and {len(others)} more' if others else ''}."


def why_unjudged(found: Doubt) -> str:
    return DOUBTS[found.kind].format(cases=counted(len(found.series), "case"))


def judging(found: Doubt) -> str:
    """Returns the command that measures what the commit lacks, beside the commit before."""
    is_incomplete = found.kind in (doubts.UNFINISHED, doubts.MISSING)
    return f"asv run {'--skip-existing ' if is_incomplete else ''}{found.commit.short}^!"


def unreadable(verdict: Verdict) -> list[str]:
    """Returns a clause on each commit whose results are not there to be judged."""
    clauses = [f"{name} is damaged" for name in verdict.damaged]
    if verdict.unmeasured:
        clauses.append(f"{verdict.unmeasured.short} has no results")
    return clauses


def unjudged(verdict: Verdict) -> list[str]:
    """Returns a clause on each reason for which the verdict is not clear."""
    return unreadable(verdict) + [f"at {x.commit.short}, {why_unjudged(x)}" for x in verdict.doubts]


def coverage(verdict: Verdict) -> str:
    compared = len({series.case.name for series in verdict.compared})
    newest = max(filter(None, map(verdict.newest, verdict.environments)), default=None)
    where = f" at {newest.short}" if newest else ""
    text = f"Compared {compared:,} of the suite's {counted(len(verdict.suite), 'case')}{where}."
    if never := verdict.never_run:
        named = ", ".join(never[:MOST_NAMED]) + (", …" if never[MOST_NAMED:] else "")
        text += f" Never run: {counted(len(never), 'benchmark')} ({named})."
    return text


def _percent(fraction: float) -> str:
    return f"{math.ceil(round(100 * fraction, 6))}%"


def sensitivity(every: Sequence[float]) -> str:
    """From each timed case's minimum detectable effect, which is 0 for an unchanged program."""
    parts = []
    if visible := [x for x in every if x]:
        usual, worst = _percent(statistics.median_high(visible)), _percent(max(visible))
        cases = counted(len(visible), "timed case")
        where = cases if usual == worst else f"half of {cases}, and one of {worst} in all"
        parts.append(f"a slowdown of {usual} would have been seen in {where}")
    if same := len(every) - len(visible):
        cases = f"{same:,} more" if visible else counted(same, "timed case")
        parts.append(f"the program is unchanged in {cases}")
    unknown = "How small a slowdown would have been seen is unknown: no times were paired."
    return f"At the newest commit, {'; '.join(parts)}." if parts else unknown


def evidence(verdict: Verdict) -> str:
    """Returns what the verdict rests on."""
    if not any(series.is_timed for series in verdict.compared):
        return coverage(verdict)
    return f"{coverage(verdict)} {sensitivity(verdict.visible_changes())}"
