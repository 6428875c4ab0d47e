"""Deduplication: finds the arms that cannot differ in a case, so that one is measured for all."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path

from ..model.arms import Arm
from ..model.cases import Case
from ..model.endings import Ending
from ..model.results import NO_PROJECT_CODE, ONE_BUILD, ONE_KEY
from ..system.prefixes import CHECKOUT
from ..worker.protocol import SuiteRequests
from . import keys
from .host import Host
from .installed_files import brings_dependencies
from .keys import Keys, installed


def has_a_program_key(case: Case, arms: Sequence[Arm]) -> bool:
    return case.is_compiled and not case.reads_its_commit and all(arm.build for arm in arms)


@dataclasses.dataclass(frozen=True)
class Foreknowledge:
    """What a run has found out before it measures a batch."""

    program_keys: Keys | None = None  # None: they have yet to be found.
    need_the_build: Collection[Case] = ()  # So their stored results say.
    skips: Mapping[Case, Ending] = dataclasses.field(default_factory=dict)  # On every arm.


class Grouping:
    """Says which arm is measured in the place of each arm, for a batch of cases.

    A compiled call is grouped by its key. Any other harness case is first tried with the project
    withheld: if that works, all arms of an environment are one group, and if not, it gets a key.
    Everything else is grouped by its build, unless it reads the commit's checkout.
    """

    def __init__(
        self,
        host: Host,
        arms: Mapping[Case, Sequence[Arm]],
        deduplicate: bool = True,
        known: Foreknowledge = Foreknowledge(),
    ) -> None:
        self._host, self.arms, self.skips = host, arms, known.skips
        self.groups: dict[Case, dict[Arm, Arm]] = {}
        self.shared_for: dict[Case, str] = {}
        # The groups whose keys rest on the case being skipped there.
        self.to_be_skipped: dict[Case, set[Arm]] = {}
        self._twins: dict[Case, Case] = {}
        self._inputs: dict[Case, list[Path]] = {}
        self._without_project = functools.cache(Arm.without_project)
        compiled, need_the_build = {}, []
        for case, its_arms in arms.items():
            are_built = all(arm.build for arm in its_arms)
            if not (deduplicate and are_built) or self._reads_the_checkout(case):
                self.groups[case] = {arm: arm for arm in its_arms}
            elif has_a_program_key(case, its_arms):
                compiled[case] = its_arms
            elif not case.harness or any(map(brings_dependencies, its_arms)):
                self.group_by_build(case)
            elif case in known.need_the_build:
                need_the_build.append(case)
            else:
                self._group_by_runtime(case)
        self.group_by_use(need_the_build)
        program_keys = known.program_keys
        if program_keys is None:
            program_keys = keys.find(host, compiled)
        self._group_programs(list(compiled), program_keys)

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
        last_with = {installed(arm): arm for arm in self.arms[case]}
        sharing = [arm for arm in self.arms[case] if last_with[installed(arm)] is not arm]
        if not sharing:
            return False
        watched = last_with[installed(sharing[-1])]
        paths = self.inputs(case, watched) or []
        if not watched.prefix:
            return False
        return any(path.is_relative_to(watched.prefix.path / CHECKOUT) for path in paths)

    def _group(self, case: Case, marks: Mapping[Arm, Hashable], shared_for: str) -> None:
        """The first arm that has a mark stands for all that have it."""
        first_with: dict[Hashable, Arm] = {}
        self.groups[case] = {arm: first_with.setdefault(mark, arm) for arm, mark in marks.items()}
        self.shared_for[case] = shared_for
        self.to_be_skipped.pop(case, None)

    def group_by_build(self, case: Case) -> None:
        self._group(case, {arm: installed(arm) for arm in self.arms[case]}, ONE_BUILD)

    def _group_by_runtime(self, case: Case) -> None:
        self._group(case, {arm: arm.runtime for arm in self.arms[case]}, NO_PROJECT_CODE)
        for arm, first in self.groups[case].items():
            self.groups[case][arm] = self._without_project(first)

    def _group_by_key(self, case: Case, found: Keys) -> None:
        by_arm = found.get(case, {})
        marks = {arm: (arm.runtime, by_arm.get(arm) or arm.build) for arm in self.arms[case]}
        self._group(case, marks, ONE_KEY if by_arm else ONE_BUILD)
        if skipping := {self.groups[case][arm] for arm, key in by_arm.items() if key.is_a_skip}:
            self.to_be_skipped[case] = skipping

    def group_by_use(self, cases: Collection[Case]) -> None:
        """For harness cases that are no compiled calls, and cannot do without the build."""
        # An accelerator's processes serve many families, so one that is spared saves no start.
        is_worth_watching = not self._host.conditions.is_slow_to_start
        watched = {
            case: self.arms[case]
            for case in cases
            if is_worth_watching and len(set(map(installed, self.arms[case]))) > 1
        }
        found = keys.find(self._host, watched)
        for case in cases:
            self._group_by_key(case, found)

    def _group_programs(self, cases: Sequence[Case], found: Keys) -> None:
        first_with: dict[Hashable, Case] = {}
        for case in sorted(cases, key=keys.xla_first):
            self._group_by_key(case, found)
            programs = {arm: key.program for arm, key in found.get(case, {}).items() if key.program}
            if len(programs) < len(self.arms[case]):
                continue
            # Two cases may have one program at every commit, as `default` and what it takes do.
            # Those of two families have other inputs.
            twin = first_with.setdefault((case.family, case.benchmark, *programs.items()), case)
            self._twins[case], self.groups[case] = twin, self.groups[twin]
