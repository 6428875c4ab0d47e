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
from ...model.changes import Change
from ...model.evidence import Evidence, Recordings
from ...system import git
from ...system.labels import LabelRules
from ...worker.protocol import SuiteRequests
from ..host import Host
from ..runner import Runner, Task
from . import differences

NATIVE_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|inc|rs|pyx|pxd|f|f90|s|S)")


def _evidence(
    host: Host, case: Case, arms: Sequence[Arm], records: bool
) -> list[tuple[Evidence, Recordings]]:
    """The arms compile at once, where that is safe, and are profiled in turn.

    An arm that fails is left out.
    """
    if len(arms) > 1 and (host.conditions.whole_processes or not case.harness):
        return [answer for arm in arms for answer in _evidence(host, case, [arm], records)]
    answers = []
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(host.worker(arm, [case])) for arm in arms]
        running = [worker.send(SuiteRequests.run_for_evidence, case.key) for worker in workers]
        if any(pending.result(case.timeout) for pending in running):
            return []
        for worker in workers:
            evidence = worker.ask(case.timeout, SuiteRequests.evidence, case.key)
            saved = None
            if records:
                saved = worker.ask(case.timeout, SuiteRequests.recordings, case.key)
            if isinstance(evidence, Evidence):
                answers.append((evidence, saved if isinstance(saved, Recordings) else Recordings()))
    return answers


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
    is_a_gain: bool = False
    recordings: Sequence[Recordings] = ()  # Of both arms, if they were asked for.

    def causes(self, repo: Path, rules: LabelRules) -> list[Cause]:
        variables = [_settings(self.a, self.b, rules), _settings(self.b, self.a, rules)]
        sources = _native_sources(repo, self.a, self.b)
        causes = differences.between(self.before, self.now, sources, variables, self.is_a_gain)
        if self.case.kind == COMPILE_TIME:  # It is meant to trace on every call.
            causes = [cause for cause in causes if not isinstance(cause, Retrace)]
        if self.a.python != self.b.python:  # That JAX differs is the question, and no answer.
            return causes
        return sorted(causes, key=lambda cause: not cause.comes_first)


def findings(
    case: Case, a: Arm, b: Arm, is_a_gain: bool, records: bool, host: Host
) -> Iterator[Findings]:
    """Yields the evidence of both arms, unless one gave none."""
    match _evidence(host, case, [a, b], records):
        case [(before, of_a), (now, of_b)]:
            yield Findings(case, a, b, before, now, is_a_gain, (of_a, of_b) if records else ())


@dataclasses.dataclass(frozen=True)
class Inquiry:
    runner: Runner
    repo: Path
    rules: LabelRules
    records: bool = False
    # Those that have recordings, each with its causes, for the command to save.
    recorded: list[tuple[Findings, list[Cause]]] = dataclasses.field(default_factory=list)

    def causes(self, changes: Sequence[Change], a: Arm, b: Arm) -> dict[Case, list[Cause]]:
        """Returns why each case that has changed at `b` did so, unless an arm gave no evidence."""
        tasks = []
        for change in changes:
            if change.has_changed:
                question = change.case, a, b, not change.is_slower, self.records
                tasks.append(Task(functools.partial(findings, *question), [change.case]))
        causes = {}
        for _, item in self.runner.results(tasks) if tasks else ():
            if isinstance(item, Findings):
                causes[item.case] = item.causes(self.repo, self.rules)
                if item.recordings:
                    self.recorded.append((item, causes[item.case]))
        return causes
