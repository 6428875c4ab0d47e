"""Deduplication: finds the arms that cannot differ in a case, so that one is measured for all."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

from ..model.arms import Arm
from ..model.cases import Case
from ..model.endings import Ending
from ..system.prefixes import CHECKOUT
from ..worker.protocol import Lowered, SuiteRequests
from .executed_code import executed_code_digest
from .host import Host
from .installed_files import brings_dependencies, files_digest

LOWERING_AT_ONCE = 4


def _installed(arm: Arm) -> Hashable:
    return arm.runtime, arm.build


def _brings_dependencies(arm: Arm) -> bool:
    return bool(arm.built_packages and brings_dependencies(arm.built_packages))


def _xla_first(case: Case) -> tuple[bool, int]:
    """Orders the cases so that XLA's are lowered before any has loaded native code."""
    return case.params.get("implementation") != "'xla'", case.index


def _program_keys(arm: Arm, lowered: Lowered) -> Iterator[Hashable | None]:
    """Yields, for each case, all that its time can depend on in that build, if that is known."""
    assert arm.build
    assert arm.packages
    assert arm.built_packages
    python = executed_code_digest(arm.packages, lowered.executed_code, lowered.named_outside)
    for program in lowered.programs:
        if program is None:
            yield None
        else:
            files = files_digest(arm.build, arm.built_packages, program.libraries)
            yield python, lowered.state, files, program.digest


class Grouping:
    """Says which arm is measured in the place of each arm, for a batch of cases.

    A compiled call is grouped by its lowered program and its executed code. Any other harness case
    is first tried with the project withheld: if that works, all arms of an environment are one
    group. Everything else is grouped by its build, unless it reads the commit's checkout.
    """

    def __init__(
        self, host: Host, arms: Mapping[Case, Sequence[Arm]], deduplicate: bool = True
    ) -> None:
        self._host, self.arms = host, arms
        self.groups: dict[Case, dict[Arm, Arm]] = {}
        self._twins: dict[Case, Case] = {}
        self._inputs: dict[Case, list[Path]] = {}
        self._without_project = functools.cache(Arm.without_project)
        compiled = []
        for case, its_arms in arms.items():
            are_built = all(arm.build for arm in its_arms)
            if not (deduplicate and are_built) or self._reads_the_checkout(case):
                self.groups[case] = {arm: arm for arm in its_arms}
            elif case.harness.get("compiled") and not case.is_baseline:
                compiled.append(case)
            elif case.harness and not any(map(_brings_dependencies, its_arms)):
                self._group_by_runtime(case)
            else:
                self.group_by_build(case)
        self._group_by_program(sorted(compiled, key=_xla_first))

    def twin(self, case: Case) -> Case:
        """Returns the case that is measured for `case`: itself, or one with the same programs."""
        return self._twins.get(case, case)

    def inputs(self, case: Case, arm: Arm | None) -> list[Path] | None:
        """Returns what an ordinary case reads, or None if it does not run.

        The first call that is given an arm runs the case there, in a process that times nothing.
        """
        if arm and case not in self._inputs:
            with self._host.worker(arm, [case]) as worker:
                paths = worker.ask(case.timeout, SuiteRequests.inputs, case.key)
                worker.ask(case.timeout, SuiteRequests.tear_down)
            if not isinstance(paths, Ending):
                self._inputs[case] = paths
        return self._inputs.get(case)

    def _reads_the_checkout(self, case: Case) -> bool:
        """An ordinary case is watched, if that decides whether two commits share a result."""
        if case.reads_its_commit or case.harness:
            return case.reads_its_commit
        last_with = {_installed(arm): arm for arm in self.arms[case]}
        sharing = [arm for arm in self.arms[case] if last_with[_installed(arm)] is not arm]
        if not sharing:
            return False
        watched = last_with[_installed(sharing[-1])]
        paths = self.inputs(case, watched) or []
        if not watched.prefix:
            return False
        return any(path.is_relative_to(watched.prefix.path / CHECKOUT) for path in paths)

    def _group(self, case: Case, keys: Mapping[Arm, Hashable]) -> None:
        """The first arm that has a key stands for all that have it."""
        first_with: dict[Hashable, Arm] = {}
        self.groups[case] = {arm: first_with.setdefault(key, arm) for arm, key in keys.items()}

    def group_by_build(self, case: Case) -> None:
        self._group(case, {arm: _installed(arm) for arm in self.arms[case]})

    def _group_by_runtime(self, case: Case) -> None:
        self._group(case, {arm: arm.runtime for arm in self.arms[case]})
        for arm, first in self.groups[case].items():
            self.groups[case][arm] = self._without_project(first)

    def _lowered(self, cases: Sequence[Case]) -> Iterator[tuple[Arm, Lowered]]:
        """Yields an arm of each distinct build with its programs, if it could lower them."""
        builds = {_installed(arm): arm for case in cases for arm in self.arms[case]}
        waiting, keys = list(builds.values()), [case.key for case in cases]
        count = 1 if self._host.conditions.whole_processes else LOWERING_AT_ONCE
        for first in range(0, len(waiting), count):
            with contextlib.ExitStack() as stack:
                arms = waiting[first : first + count]
                workers = [stack.enter_context(self._host.worker(arm, cases)) for arm in arms]
                asked = [worker.send(SuiteRequests.lower, keys) for worker in workers]
                answers = [pending.result(cases[0].timeout) for pending in asked]
            for arm, lowered in zip(arms, answers, strict=True):
                if not isinstance(lowered, Ending):
                    yield arm, lowered

    def _group_by_program(self, cases: Sequence[Case]) -> None:
        programs: dict[tuple[Hashable, Case], Hashable | None] = {}
        for arm, lowered in self._lowered(cases):
            for case, program in zip(cases, _program_keys(arm, lowered), strict=True):
                programs[_installed(arm), case] = program

        first_with: dict[Hashable, Case] = {}
        for case in cases:
            keys = {}
            for arm in self.arms[case]:
                program = programs.get((_installed(arm), case))
                keys[arm] = arm.runtime, program or (arm.build, case)
            self._group(case, keys)
            # Two cases may have one program at every commit, as `default` and what it takes do.
            self._twins[case] = first_with.setdefault((case.benchmark, *keys.items()), case)
