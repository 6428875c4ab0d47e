"""What is open in the stored results: slowdowns, wrong results, failures, losses and doubts."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping

from ..model.cases import Benchmark, Case, is_quotient
from ..model.results import origin
from ..model.roofline import Counts
from ..model.verdicts import Status
from ..project.project import Project
from ..stats.design import HISTORY
from ..stats.estimates import of_stored
from . import doubts, outages, steps
from .acceptance import Acceptance
from .collecting import collect, commits_of
from .doubts import Doubt
from .entries import Entry, Part, by_commit
from .outages import Outage
from .series import Commit, Environment, Series, is_limit
from .steps import Step
from .store.reading import Stored


def _visible_change(series: Series, commit: Commit | None) -> float | None:
    """Returns the smallest slowdown that would be listed at a commit, or None if it is unknown.

    It is 0 where the commit runs the same program as the one before.
    """
    place = max(place for place, point in enumerate(series.readings) if point.commit == commit)
    now = series.readings[place].result
    earlier = (point.result for point in reversed(series.readings[:place]))
    before = next((old for old in earlier if origin(old.record) == origin(now.record)), None)
    if not (before and before.record and now.record):
        return None
    if before.record.group == now.record.group:
        return 0.0
    if not (now.record.is_paired and before.number and now.number):
        return None
    estimate = of_stored(before.number, before.record, now.number, now.record)
    return HISTORY.smallest_listed(estimate, series.threshold)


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
    def _every_outage(self) -> list[Outage]:
        ours = (series for series in self.series if not series.is_quotient)
        every = outages.of(ours, self.acceptance)
        return [outage for outage in every if self._is_wanted(outage.commit)]

    @property
    def outages(self) -> list[Outage]:
        """The cases that have been wrong, failed or been lost ever since some commit."""
        return [outage for outage in self._every_outage if outage.is_open]

    @property
    def wrong_results(self) -> list[Outage]:
        """Those that nobody has accepted, mended or not: whoever has such a commit should know."""
        wrong = (outage for outage in self._every_outage if outage.outcome == "wrong")
        return [outage for outage in wrong if not outage.is_accepted]

    @property
    def listed_outages(self) -> list[Outage]:
        """The wrong results, and then the other outages that are open."""
        return list(dict.fromkeys([*self.wrong_results, *self.outages]))

    @property
    def past_outages(self) -> list[Outage]:
        """All the others."""
        listed = set(self.listed_outages)
        return [outage for outage in self._every_outage if outage not in listed]

    @functools.cached_property
    def marks(self) -> dict[Commit, str]:
        """The worst outcome at each commit that gave a wrong result, or does not build."""
        unbuilt = (commit for environment in self.environments for commit in environment.unbuilt)
        points = (point for series in self.series for point in series.points)
        wrong = (point.commit for point in points if point.result.outcome == "wrong")
        return dict.fromkeys(unbuilt, "unbuilt") | dict.fromkeys(wrong, "wrong")

    @functools.cached_property
    def unbuilt(self) -> dict[Commit, list[Environment]]:
        """Where each commit does not build, the newest commit first."""
        by_commit: dict[Commit, list[Environment]] = {}
        for environment in self.environments:
            for commit in filter(self._is_wanted, environment.unbuilt):
                by_commit.setdefault(commit, []).append(environment)
        return dict(sorted(by_commit.items(), reverse=True))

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

    @functools.cached_property
    def newest_of_all(self) -> Commit | None:
        return max(filter(None, map(self.newest, self.environments)), default=None)

    def age(self, commit: Commit) -> int:
        """Returns how many commits lie after that one, up to the newest that has results."""
        return (self.newest_of_all or commit).position - commit.position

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

    def compared_at(self, commit: Commit | None) -> list[Series]:
        """Returns those of the environments whose newest commit that is."""
        there = [each for each in self.environments if self.newest(each) == commit]
        return [series for series in self.compared if series.environment in there]

    def cases_ended_at(self, commit: Commit | None) -> set[str]:
        """Returns the project's cases that have no value there, and a reason for that."""
        ours = (series for series in self.series if series.is_the_projects)
        return {
            series.case.name
            for series in ours
            if any(point.commit == commit and point.result.status for point in series.points)
        }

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
        timed = (series for series in self.compared_at(self.newest_of_all) if series.is_timed)
        changes = (_visible_change(series, self.newest_of_all) for series in timed)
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
