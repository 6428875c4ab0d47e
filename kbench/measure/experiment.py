"""An experiment: a batch of cases on several arms, with each distinct program measured once."""

import collections
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from ..model.arms import Arm
from ..model.cases import Case
from ..system.processes import Reply
from ..worker.base import NEEDS_THE_BUILD
from . import deduplication, inputs
from .blocks import Block, Job
from .runner import Runner


def _order(case: Case) -> int | None:
    return case.harness.get("order")


def _installed(arm: Arm) -> tuple[Any, ...]:
    return arm.runtime, arm.build


def _brings_dependencies(arm: Arm) -> bool:
    return bool(arm.built_packages and deduplication.brings_dependencies(arm.built_packages))


class Experiment:
    """`groups[case][arm]` is the arm that is measured in `arm`'s place.

    A compiled call is grouped by its lowered program and its executed code. Any other harness case
    is first tried with the project withheld: if that works, all arms of an environment are one
    group. Everything else is grouped by its build, unless it reads the commit's checkout.
    """

    def __init__(
        self, runner: Runner, arms: Mapping[Case, Sequence[Arm]], deduplicate: bool = True
    ) -> None:
        self._runner, self._arms = runner, arms
        self._alone = {
            case
            for case in arms
            if not (case.can_join_a_batch if runner.is_slow_to_start else _order(case) is not None)
        }
        # Ordinary cases that failed only while another commit's process was alive.
        self._solitary: set[Case] = set()
        self._failed_in_company: dict[Case, set[Arm]] = {}
        self._startup_seconds = 0.0
        self._twins: dict[Case, Case] = {}
        self._peak_bytes: float | None = None
        self._bare = functools.cache(Arm.without_project)
        self.groups: dict[Case, dict[Arm, Arm]] = {}
        # What each group read, by the number of the block.
        self.rows: dict[Case, dict[int, dict[Arm, Any]]] = {case: {} for case in arms}
        self._sample_errors: dict[Case, list[float]] = collections.defaultdict(list)
        self.endings: dict[Job, Reply] = {}
        self.output: dict[Job, str] = {}
        self.calls: dict[Job, int] = {}
        self.calls_made: dict[Job, int] = {}
        self.seconds: dict[Case, float] = collections.defaultdict(float)
        self._inputs: dict[Case, list[Path]] = {}
        compiled = []
        for case, own in arms.items():
            if not deduplicate or case.reads_its_commit or any(arm.build is None for arm in own):
                self.groups[case] = {arm: arm for arm in own}
            elif case.harness.get("compiled") and not case.is_baseline:
                compiled.append(case)
            elif not case.harness and self._reads_the_checkout(case):
                self.groups[case] = {arm: arm for arm in own}
            elif case.harness and not any(map(_brings_dependencies, own)):
                first = self._group(case, {arm: arm.runtime for arm in own})
                self.groups[case] = {arm: self._bare(first[arm]) for arm in own}
            else:
                self._group_by_build(case)
        self._group_by_program(compiled)

    def _watch(self, case: Case, arm: Arm) -> list[Path]:
        if (paths := inputs.read_by(self._runner, case, arm)) is not None:
            self._inputs[case] = paths
        return paths or []

    def _reads_the_checkout(self, case: Case) -> bool:
        """It is watched only if that would decide whether two commits share a result."""
        last = {_installed(arm): arm for arm in self._arms[case]}
        sharing = [arm for arm in self._arms[case] if last[_installed(arm)] is not arm]
        if not sharing:
            return False
        watched = last[_installed(sharing[-1])]
        return inputs.reach_the_checkout(self._watch(case, watched), watched)

    def inputs(self, case: Case) -> list[Path] | None:
        """Returns what an ordinary case reads at the newest commit that has not ended it."""
        running = [arm for arm in self._arms[case] if not self.ending(case, arm)]
        if running and case not in self._inputs:
            self._watch(case, running[-1])
        return self._inputs.get(case)

    def _group(self, case: Case, keys: Mapping[Arm, Any]) -> dict[Arm, Arm]:
        first: dict[Any, Arm] = {}
        self.groups[case] = {arm: first.setdefault(key, arm) for arm, key in keys.items()}
        return self.groups[case]

    def _group_by_build(self, case: Case) -> dict[Arm, Arm]:
        return self._group(case, {arm: _installed(arm) for arm in self._arms[case]})

    def _group_by_program(self, cases: Sequence[Case]) -> None:
        # XLA's first, before any loads native code.
        cases = sorted(cases, key=lambda x: (x.params.get("implementation") != "'xla'", x.index))
        asked = [(case.benchmark, case.index) for case in cases]
        distinct = list({_installed(x): x for case in cases for x in self._arms[case]}.values())
        width = 1 if self._runner.whole_processes else 4
        found: dict[tuple[Any, Case], tuple[str, ...]] = {}
        for start in range(0, len(distinct), width):
            children = {x: self._runner.start(x, 0, cases) for x in distinct[start:][:width]}
            try:
                for child in children.values():
                    child.send("programs", asked)
                for arm, child in children.items():
                    if (reply := child.receive(cases[0].timeout)).ok and arm.build and arm.packages:
                        executed_code, programs = reply.value
                        ran = deduplication.executed_code_digest(arm.packages, executed_code)
                        for case, (program, native) in zip(cases, programs, strict=True):
                            if program:
                                files = deduplication.all_but_python(arm.build, native)
                                found[_installed(arm), case] = ran, files, program
            finally:
                for child in children.values():
                    child.close()
        firsts: dict[Any, Case] = {}
        for case in cases:
            keys: dict[Arm, Any] = {}
            for arm in self._arms[case]:
                keys[arm] = arm.runtime, found.get((_installed(arm), case), (arm.build, case))
            self._group(case, keys)
            if (twin := firsts.setdefault((case.benchmark, *keys.items()), case)) != case:
                self._twins[case] = twin

    def twin(self, case: Case) -> Case:
        """The case that is measured for `case`: itself, or one with its program in every arm."""
        return self._twins.get(case, case)

    def ending(self, case: Case, arm: Arm) -> Reply | None:
        return self.endings.get((self.twin(case), self.groups[case][arm]))

    def readings(self, case: Case) -> dict[int, dict[Arm, Any]]:
        """By block, the reading of each group that has not failed or been skipped since."""
        case = self.twin(case)
        return {
            number: {arm: x for arm, x in row.items() if (case, arm) not in self.endings}
            for number, row in self.rows[case].items()
        }

    def sample_variance(self, case: Case) -> float:
        """The part of a reading's variance, in logarithms, that its own samples show."""
        return statistics.fmean([x * x for x in self._sample_errors[self.twin(case)]] or [0.0])

    def take_block(self, wanted: Mapping[Case, Collection[Arm]], number: int) -> float:
        """One more replicate of each case, for the groups of those arms.

        Returns the seconds of it in which an accelerator was starting.
        """
        self._startup_seconds = 0.0
        arms: dict[Case, set[Arm]] = collections.defaultdict(set)
        for case, own in wanted.items():
            # Each choice of arms needs its own processes, which an accelerator is slow to start.
            is_widened = own and self._runner.is_slow_to_start
            arms[self.twin(case)].update(self._arms[case] if is_widened else own)
        waiting = sorted(arms, key=lambda c: (c.family, _order(c) or 0, c.benchmark, c.index))
        while waiting:
            # Each peak has its own processes, and on a CPU none disturbs another.
            peaks = [x for x in waiting if x.is_a_peak and not self._runner.is_slow_to_start]
            together = [case for case in waiting if case not in self._alone] or peaks or waiting[:1]
            waiting = list(itertools.filterfalse(set(together).__contains__, waiting))
            jobs = [
                (case, group)
                for case in together
                for group in dict.fromkeys(
                    group for arm, group in self.groups[case].items() if arm in arms[case]
                )
                if (case, group) not in self.endings
            ]
            waiting += self._take(jobs, number) if jobs else []
        return self._startup_seconds

    def _take(self, jobs: Sequence[Job], number: int) -> list[Case]:
        """Returns the cases that have to be taken again."""
        runner = self._runner
        if jobs[0][0] in self._solitary:
            runner = dataclasses.replace(runner, whole_processes=True)
        started, taken = monotonic(), Block(runner, jobs, number)
        taken.take([arm for own in self._arms.values() for arm in own], self._peak_bytes)
        self._peak_bytes = taken.peak_bytes
        self._startup_seconds += taken.startup_seconds
        seconds = monotonic() - started - taken.startup_seconds
        occupancy = collections.Counter(taken.slots.values())
        # Without the build, a case also fails if it reads a file that the project installs.
        needy = {
            case
            for (case, arm), reply in taken.endings.items()
            if arm not in self._arms[case]
            if reply.status == NEEDS_THE_BUILD
            or (reply.status == "failed" and occupancy[taken.slots[case, arm]] == 1)
        }
        # A failure in a shared process may be another case's doing. Of those that one death has
        # ended, only the first is suspected of it.
        failed = [
            (case, reply)
            for (case, arm), reply in taken.endings.items()
            if reply.status == "failed" and occupancy[taken.slots[case, arm]] > 1
        ]
        crowded = {case for case, _ in failed}
        self._alone |= set({id(reply): case for case, reply in reversed(failed)}.values()) - needy
        for case in needy:
            self._group_by_build(case)
            self.rows[case].clear()
        again = needy | crowded | self._to_try_in_solitude(runner, jobs, taken)
        for case, count in collections.Counter(case for case, _ in jobs).items():
            if case not in again:
                self.rows[case][number] = {}
                self.seconds[case] += seconds * count / len(jobs)
        for (case, arm), value in taken.values.items():
            if case not in again:
                self.rows[case][number][arm] = value
                self._sample_errors[case].append(taken.errors.get((case, arm), 0.0))
        self.endings |= {job: reply for job, reply in taken.endings.items() if job[0] not in again}
        self.output = taken.output | self.output
        self.calls |= taken.calls
        for job, count in taken.calls_made.items():
            self.calls_made[job] = min(count, self.calls_made.get(job, count))
        return list(dict.fromkeys(case for case, _ in jobs if case in again))

    def _to_try_in_solitude(self, runner: Runner, jobs: Sequence[Job], taken: Block) -> set[Case]:
        """Under asv no two commits run at once, so a module may hold a port or the whole device."""
        case = jobs[0][0]
        failed = {arm for (_, arm), reply in taken.endings.items() if reply.status == "failed"}
        if self._failed_in_company.pop(case, None) == failed:  # The others were not the cause.
            self._solitary.remove(case)
        if case.harness or runner.whole_processes or not (failed and jobs[1:]):
            return set()
        self._solitary.add(case)
        self._failed_in_company[case] = failed
        return {case}

    def profile(self, case: Case, arm: Arm) -> bytes | None:
        """cProfile's data for what the case times, from a process of its own."""
        child = self._runner.start(self.groups[case][arm], 0, [case])
        try:
            reply = child.ask(case.timeout, "profile", case.benchmark, case.index)
        finally:
            child.close()
        return reply.value if reply.ok else None
