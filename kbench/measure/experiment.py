"""An experiment: the readings of a batch of cases, on the arms that deduplication has left."""

import collections
import statistics
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from ..model.arms import Arm
from ..model.cases import Case
from ..model.endings import NEEDS_THE_BUILD, Ending
from ..worker.protocol import SuiteRequests
from .blocks import Block
from .grouping import Grouping
from .host import Host
from .turns import Job


def _place_in_its_class(case: Case) -> int | None:
    """Returns its place among the methods that its class runs `together`, if it is one."""
    place: int | None = case.harness.get("order")
    return place


def _running_order(case: Case) -> tuple[Any, ...]:
    return case.family, _place_in_its_class(case) or 0, case.benchmark, case.index


class Experiment:
    """A `Batch` of cases. It takes a case again if a failure may not be that case's own."""

    def __init__(self, host: Host, grouping: Grouping) -> None:
        self._host, self._grouping = host, grouping
        self._arms, self.groups = grouping.arms, grouping.groups
        self._is_slow_to_start = host.conditions.is_slow_to_start
        # Cases that share their processes with no other case.
        self._run_alone = {case for case in self._arms if not self._can_share_a_process(case)}
        # Ordinary cases that failed only while another commit's process was alive.
        self._one_commit_at_a_time: set[Case] = set()
        self._failed_in_company: dict[Case, set[Arm]] = {}
        self._peak_bytes: float | None = None

        # What each group read, by the number of the block.
        self._rows: dict[Case, dict[int, dict[Arm, Any]]] = {case: {} for case in self._arms}
        self._sample_errors: dict[Case, list[float]] = collections.defaultdict(list)
        self.endings: dict[Job, Ending] = {
            (case, group): skip
            for case, skip in grouping.skips.items()
            for group in self.groups[case].values()
        }
        self.output: dict[Job, str] = {}
        self.calls: dict[Job, int] = {}
        self.calls_made: dict[Job, int] = {}
        self.seconds: dict[Case, float] = collections.defaultdict(float)

    def _can_share_a_process(self, case: Case) -> bool:
        if self._is_slow_to_start:
            return case.can_join_a_batch
        return _place_in_its_class(case) is not None

    def has(self, member: Case) -> bool:
        return member in self._arms

    def twin(self, case: Case) -> Case:
        return self._grouping.twin(case)

    def shared_for(self, case: Case) -> str:
        return self._grouping.shared_for.get(case, "")

    def is_to_be_skipped(self, case: Case) -> bool:
        return case in self._grouping.to_be_skipped

    def ending(self, case: Case, arm: Arm) -> Ending | None:
        return self.endings.get((self.twin(case), self.groups[case][arm]))

    def readings(self, case: Case) -> dict[int, dict[Arm, Any]]:
        """Returns, by block, the reading of each group that has not ended since."""
        case = self.twin(case)
        return {
            number: {arm: value for arm, value in row.items() if (case, arm) not in self.endings}
            for number, row in self._rows[case].items()
        }

    def sample_variance(self, case: Case) -> float:
        """Returns the part of a reading's variance, in logarithms, that its own samples show."""
        squares = [error**2 for error in self._sample_errors[self.twin(case)]]
        return statistics.fmean(squares or [0.0])

    def inputs(self, case: Case) -> list[Path] | None:
        """Returns what an ordinary case reads at the newest commit that has not ended it."""
        running = [arm for arm in self._arms[case] if not self.ending(case, arm)]
        return self._grouping.inputs(case, running[-1] if running else None)

    def profile(self, case: Case, arm: Arm) -> bytes | None:
        """Returns cProfile's data for what the case times, from a process of its own."""
        with self._host.worker(self.groups[case][arm], [case]) as worker:
            profile = worker.ask(case.timeout, SuiteRequests.profile, case.key)
        return None if isinstance(profile, Ending) else profile

    def take_block(self, wanted: Mapping[Case, Collection[Arm]], number: int) -> float:
        arms: dict[Case, set[Arm]] = collections.defaultdict(set)
        for case, its_arms in wanted.items():
            # Each choice of arms needs its own processes, which an accelerator is slow to start.
            takes_all = its_arms and self._is_slow_to_start
            arms[self.twin(case)].update(self._arms[case] if takes_all else its_arms)

        startup_seconds = 0.0
        waiting = sorted(arms, key=_running_order)
        while waiting:
            together = self._next_together(waiting)
            waiting = [case for case in waiting if case not in together]
            jobs = [job for case in together for job in self._jobs(case, arms[case])]
            if jobs:
                block, again = self._take(jobs, number)
                startup_seconds += block.startup_seconds
                waiting += again
        return startup_seconds

    def _next_together(self, waiting: Sequence[Case]) -> list[Case]:
        sharing = [case for case in waiting if case not in self._run_alone]
        # Each peak has its own processes, and on a CPU none disturbs another.
        peaks = [case for case in waiting if case.is_a_peak and not self._is_slow_to_start]
        return sharing or peaks or [waiting[0]]

    def _jobs(self, case: Case, arms: Collection[Arm]) -> list[Job]:
        groups = dict.fromkeys(group for arm, group in self.groups[case].items() if arm in arms)
        return [(case, group) for group in groups if (case, group) not in self.endings]

    def _take(self, jobs: Sequence[Job], number: int) -> tuple[Block, list[Case]]:
        """Returns the block, and the cases of it that have to be taken again."""
        cases = list(dict.fromkeys(case for case, _ in jobs))
        host = self._host
        if cases[0] in self._one_commit_at_a_time:
            host = host.one_process_at_a_time()
        block, started = Block(host, jobs, number), monotonic()
        block.take([arm for arms in self._arms.values() for arm in arms], self._peak_bytes)
        seconds = monotonic() - started - block.startup_seconds
        self._peak_bytes = block.peak_bytes

        need_their_build = self._regroup_those_that_need_their_build(block)
        again = need_their_build | self._part_those_that_failed_together(block, need_their_build)
        if self._failed_beside_another_commit(block, jobs, host):
            again.add(cases[0])
        self._keep(block, [job for job in jobs if job[0] not in again], number, seconds / len(jobs))
        return block, [case for case in cases if case in again]

    def _regroup_those_that_need_their_build(self, block: Block) -> set[Case]:
        """Returns the cases that have turned out to use more of the build than was thought."""
        cases = set()
        for job, ending in block.endings.items():
            case, arm = job
            was_withheld = arm not in self._arms[case]
            # Without the build, a case also fails if it reads a file that the project installs.
            failed_alone = ending.is_a_failure and not block.shared_its_process(job)
            if was_withheld and (ending.status == NEEDS_THE_BUILD or failed_alone):
                cases.add(case)
        self._grouping.group_by_use(cases)
        # A key that rests on a skip says nothing of what the case would have run.
        for case, arm in block.values:
            if arm in self._grouping.to_be_skipped.get(case, ()):
                self._grouping.group_by_build(case)
                cases.add(case)
        for case in cases:
            self._rows[case].clear()
        return cases

    def _part_those_that_failed_together(
        self, block: Block, need_their_build: Collection[Case]
    ) -> set[Case]:
        """Returns the cases that failed in a shared process, which may be another case's doing."""
        cases_ended_by: dict[Ending, list[Case]] = {}
        for job, ending in block.endings.items():
            if ending.is_a_failure and block.shared_its_process(job):
                cases_ended_by.setdefault(ending, []).append(job[0])
        # A crash ends all the cases of its process, and only the first of them is suspected of it.
        for suspect, *_ in cases_ended_by.values():
            if suspect not in need_their_build:
                self._run_alone.add(suspect)
        return {case for cases in cases_ended_by.values() for case in cases}

    def _failed_beside_another_commit(self, block: Block, jobs: Sequence[Job], host: Host) -> bool:
        """Returns whether an ordinary case is to be tried again, one commit at a time.

        Under asv no two commits run at once, so a module may hold a port or the whole device.
        """
        case, _ = jobs[0]
        failed = {arm for (_, arm), ending in block.endings.items() if ending.is_a_failure}
        if self._failed_in_company.pop(case, None) == failed:  # The others were not the cause.
            self._one_commit_at_a_time.remove(case)
        had_company = len(jobs) > 1 and not host.conditions.whole_processes
        if case.harness or not (failed and had_company):
            return False
        self._one_commit_at_a_time.add(case)
        self._failed_in_company[case] = failed
        return True

    def _keep(self, block: Block, jobs: Sequence[Job], number: int, seconds_of_each: float) -> None:
        for job in jobs:
            case, arm = job
            row = self._rows[case].setdefault(number, {})
            self.seconds[case] += seconds_of_each
            if job in block.values:
                row[arm] = block.values[job]
                self._sample_errors[case].append(block.errors.get(job, 0.0))
            if job in block.endings:
                self.endings[job] = block.endings[job]
        self.output = block.output | self.output
        self.calls |= block.calls
        for job, count in block.calls_made.items():
            self.calls_made[job] = min(count, self.calls_made.get(job, count))
