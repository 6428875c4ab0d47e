"""Asks a fresh process on each arm for its evidence."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...model.arms import Arm
from ...model.cases import COMPILE_TIME, Case
from ...model.results import Cause
from ...system import git, settings
from ...worker.evidence import Evidence
from ..runner import GivenUp, Runner, Task
from . import differences

NATIVE_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|inc|rs|pyx|pxd|f|f90|s|S)")
NOTHING_FOUND = "no cause was found: the programs, native code, Python calls and packages agree"
MOST_ITEMS = 4
NOT_SEEN = "the case did not run again, so no cause was sought"


def _evidence(runner: Runner, case: Case, arms: Sequence[Arm]) -> list[Evidence | None]:
    """The arms compile at once, where that is safe, and are profiled in turn."""
    if (runner.whole_processes or not case.harness) and arms[1:]:
        return [x for arm in arms for x in _evidence(runner, case, [arm])]
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(contextlib.closing(runner.start(x, 0, [case]))) for x in arms
        ]
        for child in children:
            child.send("run_for_evidence", case.benchmark, case.index)
        if not all(child.receive(case.timeout).ok for child in children):
            return [None] * len(arms)
        replies = [x.ask(case.timeout, "evidence", case.benchmark, case.index) for x in children]
    return [reply.value if reply.ok else None for reply in replies]


def _native_sources(repo: Path, a: Arm, b: Arm) -> list[str]:
    if not (a.commit and b.commit):
        return []
    listed = git.run(repo, "diff", "--numstat", "--no-renames", "-z", a.commit, b.commit)
    rows = (line.split("\t", 2) for line in listed.split("\0") if line)
    return [f"{path} (+{new} -{old})" for new, old, path in rows if NATIVE_SOURCE.fullmatch(path)]


def _settings(arm: Arm, other: Arm) -> dict[str, str]:
    """Two environments differ in their paths too, which says nothing."""
    values = settings.recorded(arm.variables)
    if arm.python == other.python:
        values = {k: x for k, x in arm.variables.items() if not k.startswith(("ASV_", "KBENCH_"))}
    return settings.shown({k: x for k, x in values.items() if other.variables.get(k) != x})


@dataclasses.dataclass(frozen=True)
class Findings:
    """The evidence of one case on two arms. Its causes need the repository too."""

    case: Case
    a: Arm
    b: Arm
    before: Evidence
    now: Evidence

    def causes(self, repo: Path) -> list[Cause]:
        variables = [_settings(self.a, self.b), _settings(self.b, self.a)]
        sources = _native_sources(repo, self.a, self.b)
        found = differences.between(self.before, self.now, sources, variables)
        # A compile time is meant to trace on every call.
        return [x for x in found if x.kind != "retrace" or self.case.kind != COMPILE_TIME]


def findings(case: Case, a: Arm, b: Arm, runner: Runner) -> Iterator[Findings]:
    """Nothing, if an arm gave no evidence."""
    before, now = _evidence(runner, case, [a, b])
    if before and now:
        yield Findings(case, a, b, before, now)


def causes(
    runner: Runner, repo: Path, cases: Sequence[Case], a: Arm, b: Arm
) -> dict[Case, list[Cause]]:
    """Why each case is slower at `b`. One is left out if an arm gave no evidence."""
    tasks = (Task(functools.partial(findings, case, a, b), [case]) for case in cases)
    return {x.case: x.causes(repo) for _, x in runner.each(tasks) if not isinstance(x, GivenUp)}


def shortened(text: str) -> str:
    items = text.split(differences.SEPARATOR)
    if len(items) > MOST_ITEMS + 1:
        items[MOST_ITEMS:] = [f"and {len(items) - MOST_ITEMS} more"]
    return differences.SEPARATOR.join(items)


def in_words(found: list[Cause] | None) -> list[str]:
    if not found:
        return [NOT_SEEN if found is None else NOTHING_FOUND]
    return [f"{cause.kind}: {shortened(cause.text)}" for cause in found]
