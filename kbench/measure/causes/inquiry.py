"""Asks a fresh process on each arm for its evidence."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...model.arms import Arm
from ...model.cases import COMPILE_TIME, Case
from ...model.causes import Cause, EditedFile, Retrace
from ...model.endings import Ending
from ...model.evidence import Evidence
from ...system import git
from ...system.labels import LabelRules
from ...worker.protocol import SuiteRequests
from ..host import Host
from ..runner import Runner, Task
from . import differences

NATIVE_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|inc|rs|pyx|pxd|f|f90|s|S)")


def _evidence(host: Host, case: Case, arms: Sequence[Arm]) -> list[Evidence | Ending]:
    """The arms compile at once, where that is safe, and are profiled in turn."""
    if len(arms) > 1 and (host.conditions.whole_processes or not case.harness):
        return [answer for arm in arms for answer in _evidence(host, case, [arm])]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(host.worker(arm, [case])) for arm in arms]
        running = [worker.send(SuiteRequests.run_for_evidence, case.key) for worker in workers]
        for pending in running:
            if ending := pending.result(case.timeout):
                return [ending] * len(arms)
        return [worker.ask(case.timeout, SuiteRequests.evidence, case.key) for worker in workers]


def _native_sources(repo: Path, a: Arm, b: Arm) -> list[EditedFile]:
    if not (a.commit and b.commit):
        return []
    listed = git.run(repo, "diff", "--numstat", "--no-renames", "-z", a.commit, b.commit)
    rows = (line.split("\t", 2) for line in listed.split("\0") if line)
    return [EditedFile(path, new, old) for new, old, path in rows if NATIVE_SOURCE.fullmatch(path)]


def _settings(arm: Arm, other: Arm, rules: LabelRules) -> dict[str, str]:
    """Returns the variables that the other arm lacks or has otherwise, as they may be shown."""
    if arm.python == other.python:
        names = [name for name in arm.variables if not name.startswith(("ASV_", "KBENCH_"))]
        values = {name: arm.variables[name] for name in names}
    else:  # Two environments differ in their paths too, which says nothing.
        values = rules.recorded(arm.variables)
    differing = {
        name: value for name, value in values.items() if other.variables.get(name) != value
    }
    return rules.shown(differing)


@dataclasses.dataclass(frozen=True)
class Findings:
    """The evidence of one case on two arms. Its causes need the repository too."""

    case: Case
    a: Arm
    b: Arm
    before: Evidence
    now: Evidence

    def causes(self, repo: Path, rules: LabelRules) -> list[Cause]:
        variables = [_settings(self.a, self.b, rules), _settings(self.b, self.a, rules)]
        sources = _native_sources(repo, self.a, self.b)
        causes = differences.between(self.before, self.now, sources, variables)
        if self.case.kind == COMPILE_TIME:  # It is meant to trace on every call.
            return [cause for cause in causes if not isinstance(cause, Retrace)]
        return causes


def findings(case: Case, a: Arm, b: Arm, host: Host) -> Iterator[Findings]:
    """Yields the evidence of both arms, unless one gave none."""
    before, now = _evidence(host, case, [a, b])
    if isinstance(before, Evidence) and isinstance(now, Evidence):
        yield Findings(case, a, b, before, now)


@dataclasses.dataclass(frozen=True)
class Inquiry:
    runner: Runner
    repo: Path
    rules: LabelRules

    def causes(self, cases: Sequence[Case], a: Arm, b: Arm) -> dict[Case, list[Cause]]:
        """Returns why each case is slower at `b`. One is left out if an arm gave no evidence."""
        tasks = (Task(functools.partial(findings, case, a, b), [case]) for case in cases)
        causes = {}
        for _, item in self.runner.results(tasks):
            if isinstance(item, Findings):
                causes[item.case] = item.causes(self.repo, self.rules)
        return causes
