"""What is open in the stored results: slowdowns, failures, lost cases and doubts."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping

from ..model.cases import Benchmark, Case, is_quotient
from ..model.results import origin
from ..model.roofline import Counts
from ..model.verdicts import Status
from ..project.project import Project
from . import doubts, steps
from .acceptance import Acceptance
from .doubts import Doubt
from .entries import Entry, Part, by_commit
from .series import Commit, Environment, Series, collect, commits_of, is_limit
from .steps import Step
from .store.reading import Stored


@dataclasses.dataclass(frozen=True)
class Outage:
    """The series that have failed, or been lost, ever since one commit."""

    status: str
    commit: Commit
    series: list[Series]

    @property
    def cases(self) -> set[str]:
        return {series.case.name for series in self.series}


def _onset_of_last_status(series: Series) -> Commit:
    """Returns the commit from which every point of a series has the status of its last."""
    status = series.points[-1].result.status
    alike = itertools.takewhile(lambda point: point.result.status == status, series.points[::-1])
    return list(alike)[-1].commit


def _visible_change(series: Series, commit: Commit | None) -> float | None:
    """Returns the smallest slowdown that would be listed at a commit, or None if it is unknown.

    It is 0 where the commit runs the same program as the one before.
    """
    place = max(place for place, point in enumerate(series.readings) if point.commit == commit)
    now = series.readings[place].result.record
    earlier = (point.result.record for point in reversed(series.readings[:place]))
    before = next((record for record in earlier if origin(record) == origin(now)), None)
    if not (before and now):
        return None
    if before.group == now.group:
        return 0.0
    if now.is_paired and now.resolution is not None:
        return max(now.resolution, series.threshold)
    return None


@dataclasses.dataclass
class Verdict:
    """What the stored results of one branch say. Each part is worked out when first asked for."""

    environments: list[Environment]
    acceptance: Acceptance
    only: Collection[str] | None = None  # If set, what began at other commits is not open.
    benchmarks: Mapping[str, Benchmark] = dataclasses.field(default_factory=dict)  # The suite's.
    damaged: Collection[str] = ()  # The result files that could not be read.
    unmeasured: Commit | None = None  # The newest commit of `only`, if it has no result at all.

    def _is_wanted(self, commit: Commit) -> bool:
        return self.only is None or commit.hash in self.only

    @property
    def series(self) -> Iterator[Series]:
        for environment in self.environments:
            yield from environment.in_order()

    @functools.cached_property
    def steps(self) -> list[Step]:
        every = (step for series in self.series for step in steps.of(series))
        return [step for step in every if self._is_wanted(step.commit)]

    @functools.cached_property
    def slowdowns(self) -> list[Entry]:
        ours = (step for step in self.steps if step.series.is_the_projects)
        return by_commit(filter(self.acceptance.is_open, ours))

    def other_changes(self, environment: Environment) -> list[Entry]:
        """Returns the steps there that are improvements, or have been undone or accepted."""
        there = (step for step in self.steps if step.series.environment is environment)
        ours = (step for step in there if step.series.is_the_projects)
        return by_commit(step for step in ours if not self.acceptance.is_open(step))

    def has_machine_moved(self, part: Part) -> bool:
        """Returns whether one of the machine's limits has a step between the same commits."""
        place = part.environment, part.last_before, part.steps[0].commit
        limits = (step for step in self.steps if step.series.is_limit)
        return any(
            (step.series.environment, step.last_before, step.commit) == place for step in limits
        )

    @functools.cached_property
    def outages(self) -> list[Outage]:
        """The cases that have failed or been lost ever since some commit, newest commit first."""
        by_onset: dict[tuple[Commit, str], list[Series]] = {}
        for series in self.series:
            status = series.points[-1].result.status
            if not status or series.is_quotient:
                continue
            since = _onset_of_last_status(series)
            if self._is_wanted(since) and not self.acceptance.covers(series, since):
                by_onset.setdefault((since, status), []).append(series)
        return [
            Outage(status, since, by_onset[since, status])
            for since, status in sorted(by_onset, reverse=True)
        ]

    @functools.cached_property
    def broken(self) -> dict[Commit, list[Environment]]:
        """The environments whose newest commit does not build."""
        by_newest: dict[Commit, list[Environment]] = {}
        for environment in self.environments:
            newest = environment.commits[-1]
            if newest in environment.unbuilt and self._is_wanted(newest):
                by_newest.setdefault(newest, []).append(environment)
        return by_newest

    @property
    def is_bad(self) -> bool:
        return bool(self.slowdowns or self.outages or self.broken)

    def newest(self, environment: Environment) -> Commit | None:
        """Returns the last commit with results there that the verdict is about."""
        return next(filter(self._is_wanted, reversed(environment.commits)), None)

    def _doubts_of(self, series: Series, newest: Commit) -> Iterator[tuple[Commit, str]]:
        yield from doubts.unjudged_commits(series)
        if missing := doubts.first_missing(series, newest):
            yield missing, doubts.MISSING

    def _doubts_in(self, environment: Environment, newest: Commit) -> Iterator[Doubt]:
        if newest in environment.unfinished:
            yield Doubt(doubts.UNFINISHED, newest, environment)
        unjudged: dict[tuple[str, Commit], list[Series]] = {}
        for series in environment.in_order():
            if not series.is_the_projects:
                continue
            for commit, kind in self._doubts_of(series, newest):
                # A series that is still missing at the newest commit leaves that one unjudged.
                is_wanted = self._is_wanted(commit) or kind == doubts.MISSING
                if is_wanted and not self.acceptance.covers(series, commit):
                    unjudged.setdefault((kind, commit), []).append(series)
        for (kind, commit), affected in unjudged.items():
            yield Doubt(kind, commit, environment, affected)

    @functools.cached_property
    def doubts(self) -> list[Doubt]:
        """What is not judged, the newest commit first."""

        def order(doubt: Doubt) -> tuple[int, int]:
            return -doubt.commit.position, doubts.KINDS.index(doubt.kind)

        every: list[Doubt] = []
        for environment in self.environments:
            if newest := self.newest(environment):
                every += self._doubts_in(environment, newest)
        return sorted(every, key=order)

    @functools.cached_property
    def compared(self) -> list[Series]:
        """The project's series whose result at the newest commit has an earlier one to go by."""
        compared = []
        for environment in self.environments:
            if newest := self.newest(environment):
                ours = (series for series in environment.in_order() if series.is_the_projects)
                compared += [series for series in ours if doubts.is_compared_at(series, newest)]
        return compared

    @functools.cached_property
    def suite(self) -> list[Case]:
        """The project's cases that some environment has the hardware for."""
        devices = {environment.labels.get("device") or "cpu" for environment in self.environments}
        cases = (case for benchmark in self.benchmarks.values() for case in Case.all_of(benchmark))
        return [
            case
            for case in cases
            if not (case.is_baseline or is_limit(case) or is_quotient(case.about))
            if not all(map(case.missing_hardware, devices))
        ]

    @property
    def never_run(self) -> list[str]:
        """The benchmarks that have no result in any environment."""
        return sorted(
            {case.benchmark for case in self.suite} - {series.name for series in self.series}
        )

    @property
    def is_judged(self) -> bool:
        return bool(self.compared) and not (self.doubts or self.damaged or self.unmeasured)

    @property
    def status(self) -> Status:
        return Status.of(self.is_bad, self.is_judged)

    def visible_changes(self) -> list[float]:
        """Returns for each time at the last commit the smallest slowdown that would be listed."""
        timed = (series for series in self.compared if series.is_timed)
        changes = (_visible_change(series, self.newest(series.environment)) for series in timed)
        return [change for change in changes if change is not None]


def judge(
    project: Project,
    stored: Stored,
    known: Counts | None = None,
    only: Collection[str] | None = None,
) -> tuple[Verdict, list[str]]:
    """Returns the verdict on the first branch, and a line on whatever is left out."""
    branch, repo = project.first_branch(), project.checkout
    commits, acceptance = commits_of(repo, branch), Acceptance(project, repo, branch)
    environments = collect(project, stored, branch, commits, known or {})
    wanted = [commit for commit in commits.values() if only is None or commit.hash in only]
    short_hashes = {commit.short for commit in wanted}
    damaged = [name for name, commit in stored.damaged.items() if commit in short_hashes]
    verdict = Verdict(environments, acceptance, only, stored.benchmarks, damaged)
    if (
        only
        and wanted
        and not any(wanted[-1] in environment.commits for environment in environments)
    ):
        verdict.unmeasured = wanted[-1]
    strays = sorted({file.commit[:8] for file in stored.files if file.commit not in commits})
    note = f"Left out the results of commits that are not on {branch}: {', '.join(strays)}"
    return verdict, [*acceptance.problems, *([note] if strays else [])]
