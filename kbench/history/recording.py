"""Says what a run has yet to measure in one environment, and stores what it finds."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..measure.events import Abandoned, Built, Event, Measured, Planned
from ..measure.options import Options
from ..measure.plans import Order, Plan
from ..model.cases import Case
from ..model.results import Result, Strength, strength
from ..project.project import Project
from ..project.selection import Selection
from ..system import safeguards
from .ledger import Ledger

# By commit and by the name of a case, the cause. A commit that does not build has one for "".
Troubles = dict[str, dict[str, str]]


def _is_worth_saving(event: Event) -> bool:
    """Results that cost nothing to find again wait for the next ones."""
    if isinstance(event, Measured):
        every = (result for results in event.results.values() for result in results.values())
        return any(event.measured.values()) or any(result.value is None for result in every)
    return isinstance(event, Planned)


class Recording:
    def __init__(
        self,
        ledger: Ledger,
        project: Project,
        benchmarks: Selection,
        platform: str,
        options: Options,
    ) -> None:
        self.ledger, self._project, self._options = ledger, project, options
        self._benchmarks, self._platform = benchmarks, platform
        self.cases = benchmarks.cases()
        self.runnable = [case for case in self.cases if not case.missing_hardware(platform)]
        self.failures: Troubles = collections.defaultdict(dict)
        self.losses: Troubles = collections.defaultdict(dict)
        self.given_up: set[str] = set()  # Commits that lack the results of a task.
        self.kept = 0  # Stored results that were the stronger ones.
        self.not_appended = 0

    def _is_wanted(self, case: Case, commit: str) -> bool:
        options, file = self._options, self.ledger.file(commit)
        stored = file.get(case)
        if stored and strength(stored) == Strength.QUICK and not options.quick:
            return True
        if options.skip_existing_commits:
            is_complete = file.exists and not file.is_unfinished
            return stored is None and not is_complete
        is_this_runs = file.results.started_at.get(case.benchmark) == options.began
        if options.resumes and is_this_runs and not file.is_unfinished:
            return False  # Its skips, failures and carried results are done too.
        if stored is None:
            return True
        if options.resumes and stored.record and stored.record.run == options.began:
            return False
        return not (options.skip_failed if stored.value is None else options.skip_successful)

    def order(self, commits: Sequence[str]) -> Order:
        """Returns what is to be measured at these commits, which come oldest first."""
        wanted = {
            case: [commit for commit in commits if self._is_wanted(case, commit)]
            for case in self.runnable
        }
        lacking = set().union(*wanted.values())
        for commit in commits:
            if commit not in lacking and self.ledger.file(commit).is_unfinished:
                self.ledger.save(commit, is_finished=True)
        return Order(
            commits=[commit for commit in commits if commit in lacking],
            wanted=wanted,
            benchmarks=self._benchmarks.of_the_suite,
            platform=self._platform,
            options=self._options,
            is_stored=self.ledger.saves,
        )

    def has_results(self, commits: Sequence[str]) -> bool:
        return any(
            self.ledger.file(commit).get(case) for commit in commits for case in self.runnable
        )

    def store(self, order: Order, events: Iterable[Event]) -> Iterator[Event]:
        """Stores each event, and passes it on. The files are marked unfinished until the end."""
        plans: Mapping[Case, Plan] = {}
        for event in events:
            if isinstance(event, Built):
                self._note_build(event)
            elif isinstance(event, Planned):
                plans = event.plans
                planned = sum(len(plan.commits) for plan in plans.values())
                self.not_appended += sum(map(len, order.wanted.values())) - planned
            elif isinstance(event, Measured):
                self._put_family(event, plans)
            elif isinstance(event, Abandoned):
                self._give_up(event, plans)
            if plans and _is_worth_saving(event):
                self._save(order.commits, is_finished=False)
            yield event
        if plans:
            self._save(order.commits, is_finished=True)

    def _save(self, commits: Iterable[str], is_finished: bool) -> None:
        for commit in commits:
            self.ledger.save(commit, is_finished and commit not in self.given_up)

    def _note_build(self, built: Built) -> None:
        if built.failure:
            self.failures[built.commit][""] = built.failure
        self.ledger.file(built.commit).results.set_build_duration(built.seconds)
        for case in set(self.cases).difference(self.runnable):
            self.ledger.put(case, built.commit, Result(math.nan), 0.0)

    def _give_up(self, abandoned: Abandoned, plans: Mapping[Case, Plan]) -> None:
        """Nothing is stored, since no commit is known to be at fault."""
        for case in abandoned.cases:
            commits = plans[case].commits
            self.failures[commits[-1]][case.name] = abandoned.cause
            self.given_up.update(commits)

    def _put_family(self, family: Measured, plans: Mapping[Case, Plan]) -> None:
        every = (result for results in family.results.values() for result in results.values())
        if any(result.value is None for result in every):
            safeguards.require_disk_space(self._project.results_dir)  # It is no commit's fault.
        for case, results in family.results.items():
            by_commit = {arm.commit: result for arm, result in results.items()}
            commits = plans[case].commits
            for commit in commits:
                if result := by_commit.get(commit):
                    self._note_trouble(case, commit, result)
                else:
                    result = Result(None, cause=self.failures[commit][""])
                if not self.ledger.put(case, commit, result, family.seconds[case] / len(commits)):
                    self.kept += 1

    def _note_trouble(self, case: Case, commit: str, result: Result) -> None:
        if result.value is None:
            self.failures[commit][case.name] = result.cause
        elif result.is_lost and not any(case.name in lost for lost in self.losses.values()):
            self.losses[commit][case.name] = f"lost: {result.cause}"
