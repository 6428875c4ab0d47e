"""One run in one environment: what to measure, against which controls, and where to store it."""

import collections
import dataclasses
import functools
import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from asv.console import log
from asv.repo import get_repo

from ..commands.asv.options import Options
from ..measure import deduplication, inputs
from ..measure import discovery as suite
from ..measure import testbed as runners
from ..measure.planning import Planner, StoredHistory
from ..measure.plans import Plan
from ..measure.run import BatchMeasurer, Family
from ..measure.runner import GivenUp, Runner, Task
from ..measure.workers import Suite
from ..model.arms import Arm
from ..model.cases import Case
from ..model.results import METHOD, NO_BUILD, Result, Strength, strength
from ..project.adapted import Adapted
from ..project.building import Builder
from ..project.environment import platform_of
from ..project.fingerprints import SuiteSources
from ..report.progress import Progress, notify
from ..system import safeguards
from ..system.ownership import Ownership
from ..units import counted
from .ledger import Ledger
from .store.writing import ResultFile

# For an environment that cannot install commits: asv's own interval is useless with two samples.
UNPAIRED_BLOCKS = 3
QUICK = {"number": 1, "repeat": 1, "warmup_time": 0}


class Measurement:
    def __init__(
        self,
        conf: Any,
        env: Any,
        machine: Mapping[str, Any],
        benchmarks: suite.Selection,
        options: Options,
    ) -> None:
        self._conf, self._options, self._run = conf, options, options.began
        self._benchmarks = benchmarks
        self.builder = Builder(conf, env)
        self.ledger = Ledger(conf, env, machine, options)
        self._attributes = dict(options.attribute or {}) | (QUICK if options.quick else {})
        self._platform = platform_of(env)
        self.failures: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self.losses: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self.given_up: set[str] = set()  # Commits that lack the results of a task.
        self.kept: set[tuple[Case, str]] = set()  # Stored results that were the stronger ones.
        self.not_appended: set[tuple[Case, str]] = set()
        self.cases = benchmarks.cases()
        suite.set_timeouts(benchmarks, self._attributes, conf.default_benchmark_timeout)
        for about in benchmarks.values():
            if "rounds" in about:  # asv passes `-a processes=N` under this name too.
                about["rounds"] = self._attributes.get("rounds", about["rounds"])

    def _is_wanted(self, case: Case, commit: str) -> bool:
        options, file = self._options, self.ledger.file(commit)
        stored = file.get(case)
        if stored and strength(stored) == Strength.QUICK and not options.quick:
            return True
        if options.skip_existing_commits and file.exists and not file.is_unfinished:
            return False
        if stored is None:
            return True
        if options.skip_existing_commits or (
            stored.record and stored.record.run == options.resumes
        ):
            return False
        return not (options.skip_failed if stored.value is None else options.skip_successful)

    def prepare(self, commits: Sequence[str]) -> None:
        """Decides what is to be measured at these commits, oldest first, and builds them."""
        runnable = [case for case in self.cases if not case.missing_hardware(self._platform)]
        self.wanted = {case: [c for c in commits if self._is_wanted(case, c)] for case in runnable}
        self._arms: dict[str, Arm | None] = {}
        self._asked = commits
        self._commits = [c for c in commits if any(c in each for each in self.wanted.values())]
        for commit in reversed(self._commits):
            started = time.monotonic()
            if self._arm(commit) is None:
                cause = getattr(self.builder.env, "unbuilt", {}).get(commit)
                self.failures[commit][""] = f"{NO_BUILD}: {cause}" if cause else NO_BUILD
            self.ledger.file(commit).results.set_build_duration(time.monotonic() - started)
            for case in set(self.cases) - self.wanted.keys():
                self.ledger.put(case, commit, Result(math.nan), 0.0)

    def measure_alone(self, commit: str) -> ResultFile:
        """For a command that chooses one commit after another. Earlier ones serve as controls."""
        self.prepare([commit])
        self.measure(Progress(sum(map(weight, self.cases)), self._options.show_stderr), 1)
        return self.ledger.file(commit)

    def has_results(self, commits: Sequence[str]) -> bool:
        return any(self.ledger.file(commit).get(case) for commit in commits for case in self.wanted)

    def _arm(self, commit: str) -> Arm | None:
        if commit not in self._arms:
            self._arms[commit] = self.builder.arm(commit)
        return self._arms[commit]

    def _ownership(self) -> Ownership:
        return Suite.of(self._conf).ownership([arm for arm in self._arms.values() if arm])

    def _leave_what_cannot_be_added_to(self, sources: SuiteSources) -> None:
        """For `--append-samples`, which must not cost the samples that are stored."""
        for case, commits in self.wanted.items():
            for commit in list(commits):
                stored = self.ledger.comparable(sources, case, commit)
                record = stored.record if stored and strength(stored) > Strength.QUICK else None
                if not (record and record.suite):
                    continue
                is_outdated = case.is_noisy and record.method != METHOD
                if is_outdated or not sources.fingerprint(case).continues(record.suite):
                    commits.remove(commit)
                    self.not_appended.add((case, commit))

    def _plans(self) -> dict[Case, Plan]:
        root = Path(os.path.abspath(self._conf.benchmark_dir))
        recipe, flags = self.builder.recipe.fingerprint, Adapted.of(self._conf).pytest_args
        sources = SuiteSources(root, Path.cwd(), self._ownership(), recipe, flags)
        result = functools.cache(functools.partial(self.ledger.comparable, sources))
        planner = Planner(StoredHistory(self.ledger.relatives, result, self._arm), self._commits)
        if self._options.append_samples:
            self._leave_what_cannot_be_added_to(sources)
        plans = {}
        for case, commits in (item for item in self.wanted.items() if item[1]):
            arms = [arm for commit in commits if (arm := self._arms[commit])]
            operands = case.operands(self._benchmarks._all_benchmarks, self._platform)
            plan = Plan(case, arms, operands, suite=sources.fingerprint(case))
            if self.ledger.saves:
                plan = planner.with_nearest(plan, commits)
            if self._options.append_samples:
                plan = planner.with_own_results(plan)
            plans[case] = plan if self._options.quick else planner.with_control(plan, commits)
        # An anchor only serves comparisons with results that are stored much later or earlier.
        return planner.with_anchors(plans) if self.ledger.saves else plans

    def _save(self, commits: Iterable[str], finished: bool) -> None:
        for commit in commits:
            self.ledger.save(commit, finished and commit not in self.given_up)

    def measure(self, progress: Progress, commits: int) -> None:
        """Stores each family of cases as soon as it is done. `commits` counts for the progress."""
        plans = self._plans()
        progress.pass_over(commits * sum(weight(case) for case in self.cases if case not in plans))
        complete = (x for x in self._asked if x not in self._commits)
        self._save([x for x in complete if self.ledger.file(x).is_unfinished], finished=True)
        if not plans:
            return
        arms = [arm for commit in self._commits if (arm := self._arms[commit])]
        distinct, name = len({arm.build for arm in arms}), self.builder.env.name
        log.info(f"Measuring {len(arms)} commits, {distinct} distinct builds, in {name}")
        self._save(self._commits, finished=False)
        options = self._options
        settings = self._attributes, options.launch_method, options.quick
        with runners.opened(self._conf, self._platform, *settings) as runner:
            runner.timed_cases = max(1, sum(case.is_timed for case in plans))
            for task, family in runner.each(self._tasks(runner, plans)):
                if isinstance(family, GivenUp):
                    self._give_up(task, family.cause)
                    progress.pass_over(commits * sum(map(weight, task.cases)))
                    continue
                self._store(family)
                self._save(self._commits, finished=False)
                workers = runner.cluster.size if runner.cluster else None
                progress.advance(commits * sum(map(weight, family.results)), workers)
                for case, results in family.results.items():
                    progress.show(case, results)
        self._save(self._commits, finished=True)

    def say_what_was_kept(self) -> None:
        if self.kept:
            notify(
                f"Kept {counted(len(self.kept), 'stored result')} in the place of a failure, a "
                "skip or a weaker measurement. `asv rm` removes a result."
            )
        if self.not_appended:
            notify(
                f"Added nothing to {counted(len(self.not_appended), 'result')} of an earlier "
                "method or suite. To replace them, run without --append-samples."
            )

    def _tasks(self, runner: Runner, plans: Mapping[Case, Plan]) -> list[Task[Family]]:
        usual = 0 if self.builder.env.can_install_project() else UNPAIRED_BLOCKS
        seeks_causes = self.ledger.saves and not self._options.quick
        repository = Path(self._conf.repo).resolve()
        digest_of_data = functools.partial(
            inputs.digest_of_data,
            repository=repository if Path.cwd().is_relative_to(repository) else Path.cwd(),
            ownership=self._ownership(),
        )
        measurer = BatchMeasurer(
            self._run,
            deduplication.is_on(),
            int(self._attributes.get("rounds", usual)),
            self._conf.regressions_thresholds if seeks_causes else None,
            self._options.profile,
            digest_of_data,
        )
        batches = runner.batches(plans)
        tasks = [Task(functools.partial(measurer, [plans[x] for x in own]), own) for own in batches]
        if cluster := runner.cluster:  # A long task that came last would leave the others idle.
            tasks.sort(key=lambda x: (-cluster.last_seconds(x), -sum(map(weight, x.cases))))
        return tasks

    def _give_up(self, task: Task, cause: str) -> None:
        """Nothing is stored, since no commit is known to be at fault."""
        for case in task.cases:
            self.failures[self.wanted[case][-1]][case.name] = cause
            self.given_up.update(self.wanted[case])

    def _store(self, family: Family) -> None:
        found = family.results
        if any(x.value is None for results in found.values() for x in results.values()):
            safeguards.require_disk_space(Path(self._conf.results_dir))  # It is no commit's fault.
        for step in family.steps:
            causes = step.causes(Path(get_repo(self._conf)._path))
            found[step.case][step.b] = dataclasses.replace(found[step.case][step.b], causes=causes)
        for case, results in found.items():
            by_commit = {arm.commit: result for arm, result in results.items()}
            seconds = family.seconds[case] / len(self.wanted[case])
            for commit in self.wanted[case]:
                result = by_commit.get(commit) or Result(None, cause=self.failures[commit][""])
                if result.value is None and commit in by_commit:
                    self.failures[commit][case.name] = result.cause
                elif result.is_lost and not any(case.name in x for x in self.losses.values()):
                    self.losses[commit][case.name] = f"lost: {result.cause}"
                if not self.ledger.put(case, commit, result, seconds):
                    self.kept.add((case, commit))


def weight(case: Case) -> float:
    """A guess at a case's share of the time. What JAX alone runs is measured once for all."""
    return 3.0 if case.harness.get("compiled") or not case.harness else 1.0
