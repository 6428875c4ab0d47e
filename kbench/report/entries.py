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
    figures, series = changes.figures(step), step.series
    topic = series.topic if step.case.kind == RUN_TIME else f"{series.topic} {step.case.kind}"
    interval = f"({figures.interval})" if figures.interval[:1].isdigit() else ""
    case = ", ".join(filter(None, [series.subject_params, step.implementations, series.label]))
    detail = f"{case}: {figures.before} \N{RIGHTWARDS ARROW} {figures.after}"
    return Lead(topic, changes.size(step), interval, detail)


def others(entry: Entry) -> list[str]:
    """Returns lines on what the first leads leave out: more topics, and other kinds of series."""
    lines = []
    unnamed = [lead(step) for step in entry.leads[MOST_NAMED:]]
    if unnamed:
        listed = ", ".join(f"{topic} {size}" for topic, size, _, _ in unnamed)
        lines.append(f"Also {listed}.")
    for kind, steps in entry.other_kinds.items():
        cases = counted(len({step.case.name for step in steps}), "case")
        worst = lead(steps[0])
        rise = f"{steps[0].series.topic}, {worst.size} ({worst.detail})"
        lines.append(f"{kind.capitalize()}: {cases}. The worst is {rise}.")
    return lines


def cause(entry: Entry) -> str:
    """Returns the likeliest cause of an entry, in words."""
    if groups := causes.nearest(entry):
        return f"{causes.shortened(groups[0].title)}: {groups[0].gist}"
    was_sought = any(step.causes is not None for step in entry.nearest)
    return causes.NOTHING_FOUND if was_sought else "no cause is stored"


def doubt(part: Part) -> str:
    """Returns a sentence on why the commit may not be the one to blame."""
    since = part.last_before.short
    if part.is_gradual:
        return f"It crept up over the {part.span} commits since {since}."
    if part.span > 1:
        return f"It may have begun at any of the {part.span} commits since {since}."
    return ""


def outage(failing: Outage) -> str:
    return f"{counted(len(failing.cases), 'case')} {STATES[failing.status]}"


def accepting(commit: Commit) -> str:
    return f"kbench accept {commit.short}"


def _what_is_slower(slowdowns: Sequence[Entry]) -> str:
    worst = [lead(entry.leads[0]) for entry in slowdowns[:MOST_NAMED]]
    named = [f"{topic} {size}" for topic, size, _, _ in worst]
    if len(slowdowns) > MOST_NAMED:
        named.append(f"and {len(slowdowns) - MOST_NAMED} older")
    return f"{counted(len(slowdowns), 'slowdown')}: {', '.join(named)}."


def _what_does_not_run(verdict: Verdict) -> str:
    parts = []
    for status, state in STATES.items():
        outages = (failing for failing in verdict.outages if failing.status == status)
        if names := {name for failing in outages for name in failing.cases}:
            parts.append(f"{counted(len(names), 'case')} {state}")
    parts += [f"{commit.short} does not build" for commit in verdict.broken]
    return f"{', '.join(parts)}."


def headline(verdict: Verdict) -> str:
    sentences = []
    if verdict.slowdowns:
        sentences.append(_what_is_slower(verdict.slowdowns))
    if verdict.outages or verdict.broken:
        sentences.append(_what_does_not_run(verdict))
    if sentences:
        return " ".join(sentences)
    if verdict.is_judged:
        return "Nothing is slower, failing or lost."
    first, *others = unjudged(verdict) or ["there is no other commit to compare with"]
    more = f", and {len(others)} more" if others else ""
    return f"Not judged: {first}{more}."


def why_unjudged(doubt: Doubt) -> str:
    return DOUBTS[doubt.kind].format(cases=counted(len(doubt.series), "case"))


def judging(doubt: Doubt) -> str:
    """Returns the command that measures what the commit lacks, beside the commit before."""
    is_incomplete = doubt.kind in (doubts.UNFINISHED, doubts.MISSING)
    return f"asv run {'--skip-existing ' if is_incomplete else ''}{doubt.commit.short}^!"


def unreadable(verdict: Verdict) -> list[str]:
    """Returns a clause on each commit whose results are not there to be judged."""
    clauses = [f"{name} is damaged" for name in verdict.damaged]
    if verdict.unmeasured:
        clauses.append(f"{verdict.unmeasured.short} has no results")
    return clauses


def unjudged(verdict: Verdict) -> list[str]:
    """Returns a clause on each reason for which the verdict is not clear."""
    return unreadable(verdict) + [
        f"at {doubt.commit.short}, {why_unjudged(doubt)}" for doubt in verdict.doubts
    ]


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


def sensitivity(effects: Sequence[float]) -> str:
    """Returns a sentence on how small a slowdown would have been seen.

    `effects` has each timed case's minimum detectable effect, which is 0 for an unchanged program.
    """
    parts = []
    if visible := [effect for effect in effects if effect]:
        usual, worst = _percent(statistics.median_high(visible)), _percent(max(visible))
        cases = counted(len(visible), "timed case")
        where = cases if usual == worst else f"half of {cases}, and one of {worst} in all"
        parts.append(f"a slowdown of {usual} would have been seen in {where}")
    if same := len(effects) - len(visible):
        cases = f"{same:,} more" if visible else counted(same, "timed case")
        parts.append(f"the program is unchanged in {cases}")
    unknown = "How small a slowdown would have been seen is unknown: no times were paired."
    return f"At the newest commit, {'; '.join(parts)}." if parts else unknown


def evidence(verdict: Verdict) -> str:
    """Returns what the verdict rests on."""
    if not any(series.is_timed for series in verdict.compared):
        return coverage(verdict)
    return f"{coverage(verdict)} {sensitivity(verdict.visible_changes())}"
