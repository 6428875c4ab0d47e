"""The table of `asv compare` and `asv continuous`, in asv's layout."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import tabulate
from asv.benchmarks import Benchmarks
from asv.console import log
from asv_runner.console import color_print
from asv_runner.statistics import get_err

from ...history.pairs import NOT_RUN, Key, Pair, results_of
from ...model.results import Result
from ...model.verdicts import Status
from ...project.project import Project
from ...report.asv_values import readable
from ...units import counted

# The sections of --split, by the marks that each one holds.
SECTIONS = {
    "-*": "Benchmarks that have improved:",
    " ": "Benchmarks that have stayed the same:",
    "+!": "Benchmarks that have got worse:",
    "x": "Benchmarks that are not comparable:",
}


class Outcome(NamedTuple):
    status: Status
    is_better: bool


class Line(NamedTuple):
    mark: str
    before: str
    after: str
    ratio: str
    name: str


def _shown(result: Result, benchmark: str, unit: str) -> str:
    spread, error = result.spread, None
    if spread and spread.q_25 is not None and result.number is not None:
        error = get_err(result.value, dataclasses.asdict(spread))
    return readable(benchmark, result.value, unit, error)


def _largest_ratio_first(line: Line) -> float:
    return -math.inf if line.ratio.endswith("n/a") else -float(line.ratio.removeprefix("~"))


def _print_sections(
    lines: Sequence[Line], commits: Sequence[str], split: bool, only_changed: bool
) -> None:
    headings = ["Change", *commits, "Ratio", "Benchmark (Parameter)"]
    sections = SECTIONS if split else {"".join(SECTIONS): "All benchmarks:"}
    if only_changed:
        lines = [line for line in lines if line.mark in "+-!"]
    log.flush()
    for marks, title in sections.items():
        if of_the_section := [line for line in lines if line.mark in marks]:
            if not only_changed:
                color_print(f"\n{title}\n")
            print(tabulate.tabulate(of_the_section, headings, tablefmt="github"))


def _print_notes(stored: Mapping[Key, Pair], shown: Mapping[Key, Pair], unjudged: int) -> None:
    if breaks := sum(pair.lies_across_a_break for pair in shown.values()):
        color_print(
            f"\nx: {breaks} results lie across a break, as no control joins their runs. "
            "`asv continuous` measures both commits together."
        )
    if bridged := sum(
        stored[key].is_incomparable and not shown[key].is_incomparable for key in shown
    ):
        color_print(
            f"\nThe commits lie across a break in {counted(bridged, 'result')}. There one commit "
            "is shown as it was measured again beside the other, with the same suite."
        )
    if unjudged:
        color_print(
            f"\nNot judged: {unjudged} of {counted(len(shown), 'result')}, which are missing, "
            "unpaired, across a break, or too noisy to rule a large slowdown out."
        )
    if lost := [f"\n  {key.case}: {pair.b.cause}" for key, pair in shown.items() if pair.b.is_lost]:
        color_print(f"\nThese show as failed because they are lost:{''.join(lost)}")


def print_table(
    project: Project,
    hash_1: str,
    hash_2: str,
    factor: float,
    split: bool,
    machine: str | None = None,
    only_changed: bool = False,
    sort: str = "default",
    use_stats: bool = True,
    env_names: Collection[str] | None = None,
    commit_names: Mapping[str, str | None] | None = None,
    cases: Collection[str] | None = None,
) -> Outcome:
    """Prints the cases of those names, or else all that either commit has."""
    benchmarks = Benchmarks.load(project.asv)
    before, after = (results_of(project, machine, commit, env_names) for commit in (hash_1, hash_2))
    stored = {}
    for key in sorted(before.keys() | after.keys()):
        pair = Pair(before.get(key, NOT_RUN), after.get(key, NOT_RUN))
        if (cases is None or key.case in cases) and not (pair.a.is_skipped and pair.b.is_skipped):
            stored[key] = pair
    shown = {key: pair.on_one_scale(hash_1, hash_2) for key, pair in stored.items()}

    is_one_place = len({key.place for key in shown}) == 1
    lines, unjudged = [], 0
    for key, pair in shown.items():
        if pair.b.is_lost:  # As a skip, it would go unmarked.
            pair = Pair(pair.a, dataclasses.replace(pair.b, value=None))
        mark, ratio = pair.mark_and_ratio(factor, use_stats)
        benchmark = benchmarks.get(key.benchmark, {})
        unjudged += not pair.is_judged(mark, benchmark, factor)
        a, b = (_shown(result, key.benchmark, benchmark.get("unit")) for result in (pair.a, pair.b))
        lines.append(
            Line(mark, a, b, ratio, key.case if is_one_place else f"{key.case} [{key.place}]")
        )
    if sort == "ratio":
        lines.sort(key=_largest_ratio_first)

    def heading(word: str, commit: str) -> str:
        name = (commit_names or {}).get(commit)
        return f"{word} [{commit[:8]}] {f'<{name}>' if name else ''}"

    _print_sections(
        lines, [heading("Before", hash_1), heading("After", hash_2)], split, only_changed
    )
    _print_notes(stored, shown, unjudged)
    marks = {line.mark for line in lines}
    was_compared = any(not (pair.a.is_skipped or pair.b.is_skipped) for pair in shown.values())
    status = Status.of(not marks.isdisjoint("+!"), is_judged=was_compared and not unjudged)
    return Outcome(status, is_better=not marks.isdisjoint("-*"))
