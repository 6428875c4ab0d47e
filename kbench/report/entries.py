"""The sentences that the report and `kbench regressions` share."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..history import doubts
from ..history.doubts import Doubt
from ..history.entries import Entry, Part
from ..history.outages import Outage
from ..history.regressions import Verdict
from ..history.series import Commit, Series
from ..history.steps import Step
from ..model.cases import RUN_TIME
from ..model.verdicts import Status
from ..units import counted
from . import causes, changes

MOST_NAMED = 3
LARGEST_USEFUL_EFFECT = 1.0  # A doubling.
STATES = {"wrong": "wrong", "failed": "failing", "lost": "lost"}
# Of one result, or of a commit.
OUTCOMES = {
    "wrong": "wrong result",
    "failed": "failed",
    "lost": "lost",
    "unbuilt": "does not build",
}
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
    cases = counted(len(failing.cases), "case")
    if failing.outcome == "wrong":
        return f"Wrong results in {cases}"
    return f"{cases} {failing.outcome if failing.until else STATES[failing.outcome]}"


def accepting(commit: Commit) -> str:
    return f"kbench accept {commit.short}"


def _what_is_slower(slowdowns: Sequence[Entry]) -> str:
    worst = [lead(entry.leads[0]) for entry in slowdowns[:MOST_NAMED]]
    named = [f"{topic} {size}" for topic, size, _, _ in worst]
    if len(slowdowns) > MOST_NAMED:
        named.append(f"and {len(slowdowns) - MOST_NAMED} older")
    return f"{counted(len(slowdowns), 'slowdown')}: {', '.join(named)}."


def _cases_with(outcome: str, verdict: Verdict) -> int:
    outages = (failing for failing in verdict.outages if failing.outcome == outcome)
    return len({name for failing in outages for name in failing.cases})


def _what_does_not_run(verdict: Verdict) -> list[str]:
    counts = {STATES[outcome]: _cases_with(outcome, verdict) for outcome in ("failed", "lost")}
    parts = [f"{counted(count, 'case')} {state}" for state, count in counts.items() if count]
    return parts + [f"{commit.short} does not build" for commit in verdict.broken]


def mended_wrong_results(verdict: Verdict) -> str:
    """Returns a sentence on those that change no verdict, or "" if there are none."""
    commits = [*dict.fromkeys(past.commit.short for past in verdict.wrong_results if past.until)]
    named = ", ".join(commits[:MOST_NAMED]) + (", …" if commits[MOST_NAMED:] else "")
    return named and f"Earlier, {named} gave wrong results."


def headline(verdict: Verdict) -> str:
    sentences = []
    if wrong := _cases_with("wrong", verdict):
        sentences.append(f"Wrong results in {counted(wrong, 'case')}.")
    if verdict.slowdowns:
        sentences.append(_what_is_slower(verdict.slowdowns))
    if parts := _what_does_not_run(verdict):
        sentences.append(f"{', '.join(parts)}.")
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


def _count(every: Iterable[Series]) -> int:
    return len({series.case.name for series in every})


def _of_the_others(verdict: Verdict) -> str:
    """Returns a sentence on the suite's cases that were not compared at the newest commit."""
    newest = verdict.newest_of_all
    compared = {series.case.name for series in verdict.compared_at(newest)}
    ended = verdict.cases_ended_at(newest) - compared
    others = {case.name for case in verdict.suite} - compared - ended
    has_run = {series.case.name for series in verdict.series}
    counts = {
        "gave no value there": len(ended),
        "had no result there, or none before it": len(others & has_run),
        "never ran": len(others - has_run),
    }
    parts = [f"{count:,} {what}" for what, count in counts.items() if count]
    return f" Of the others, {'; '.join(parts)}." if parts else ""


def coverage(verdict: Verdict) -> str:
    newest = verdict.newest_of_all
    compared, where = _count(verdict.compared_at(newest)), f" at {newest.short}" if newest else ""
    text = f"Compared {compared:,} of the suite's {counted(len(verdict.suite), 'case')}{where}"
    noisy = (each for each in verdict.doubts if each.kind in (doubts.UNSURE, doubts.UNPAIRED))
    unsure = _count(series for each in noisy if each.commit == newest for series in each.series)
    text += f", and {unsure:,} of those left unsure." if unsure else "."
    text += _of_the_others(verdict)
    for environment in verdict.environments:
        last = verdict.newest(environment)
        if last and last != newest:
            there = _count(
                series for series in verdict.compared if series.environment is environment
            )
            text += (
                f" On {environment.name}, compared {there:,} at {last.short}, {age(verdict, last)}."
            )
    if never := verdict.never_run:
        named = ", ".join(never[:MOST_NAMED]) + (", …" if never[MOST_NAMED:] else "")
        text += f" Never run: {counted(len(never), 'benchmark')} ({named})."
    return text


def age(verdict: Verdict, commit: Commit) -> str:
    """Returns how old a result of that commit is, or "" if it is of the newest."""
    count = verdict.age(commit)
    return f"{counted(count, 'commit')} old" if count > 0 else ""


def _percent(fraction: float) -> str:
    return f"{math.ceil(round(100 * fraction, 6))}%"


def sensitivity(effects: Sequence[float]) -> str:
    """Returns sentences on how small a slowdown would have been listed.

    `effects` has that of each compared time, which is 0 for an unchanged program.
    """
    if not effects:
        return "How small a slowdown would have been listed is unknown: no times were paired."
    sentences = []
    if same := effects.count(0):
        sentences.append(f"The program is unchanged in {counted(same, 'compared time')}.")
    if visible := [effect for effect in effects if 0 < effect < LARGEST_USEFUL_EFFECT]:
        usual, worst = _percent(statistics.median_high(visible)), _percent(max(visible))
        where = f"{len(visible):,} more" if same else counted(len(visible), "compared time")
        of_half = "" if usual == worst else f", and in half of those one of {usual}"
        sentences.append(f"In {where}, a slowdown of {worst} would have been listed{of_half}.")
    if blind := sum(effect >= LARGEST_USEFUL_EFFECT for effect in effects):
        where = f"{blind:,} more" if sentences else counted(blind, "compared time")
        sentences.append(f"In {where}, even a doubling could have been missed.")
    return " ".join(sentences)


def evidence(verdict: Verdict) -> str:
    """Returns what the verdict rests on."""
    if not any(series.is_timed for series in verdict.compared_at(verdict.newest_of_all)):
        return coverage(verdict)
    return f"{coverage(verdict)} {sensitivity(verdict.visible_changes())}"
