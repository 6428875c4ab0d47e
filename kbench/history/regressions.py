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
        return {each.case.name for each in self.series}


@dataclasses.dataclass
class Verdict:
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
        return (x for each in self.environments for _, x in sorted(each.series.items()))

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [x for each in self.series for x in steps.of(each) if self._is_wanted(x.commit)]

    @functools.cached_property
    def slowdowns(self) -> list[Entry]:
        ours = (step for step in self.steps if step.series.is_the_projects)
        return by_commit(filter(self.acceptance.is_open, ours))

    def other_changes(self, environment: Environment) -> list[Entry]:
        """Better, undone or accepted."""
        own = (x for x in self.steps if x.series.environment is environment)
        ours = (step for step in own if step.series.is_the_projects)
        return by_commit(itertools.filterfalse(self.acceptance.is_open, ours))

    def has_machine_moved(self, part: Part) -> bool:
        place = part.environment, part.last_before, part.steps[0].commit
        limits = (step for step in self.steps if step.series.is_limit)
        return any((x.series.environment, x.last_before, x.commit) == place for x in limits)

    @functools.cached_property
    def outages(self) -> list[Outage]:
        found: dict[tuple[Commit, str], list[Series]] = {}
        for each in self.series:
            status, points = next(itertools.groupby(each.points[::-1], lambda x: x.result.status))
            if status and not each.is_quotient:
                since = list(points)[-1].commit
                if self._is_wanted(since) and not self.acceptance.covers(each, since):
                    found.setdefault((since, status), []).append(each)
        return [Outage(x[1], x[0], found[x]) for x in sorted(found, reverse=True)]

    @functools.cached_property
    def broken(self) -> dict[Commit, list[Environment]]:
        """The environments whose newest commit does not build."""
        found: dict[Commit, list[Environment]] = {}
        for each in self.environments:
            if (last := each.commits[-1]) in each.unbuilt and self._is_wanted(last):
                found.setdefault(last, []).append(each)
        return found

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
        found: dict[tuple[str, Commit], list[Series]] = {}
        for _, series in sorted(environment.series.items()):
            for commit, kind in self._doubts_of(series, newest) if series.is_the_projects else ():
                # A series that is still missing at the newest commit leaves that one unjudged.
                is_wanted = self._is_wanted(commit) or kind == doubts.MISSING
                if is_wanted and not self.acceptance.covers(series, commit):
                    found.setdefault((kind, commit), []).append(series)
        yield from (Doubt(*key, environment, series) for key, series in found.items())

    @functools.cached_property
    def doubts(self) -> list[Doubt]:
        """The newest comes first."""
        found: list[Doubt] = []
        for environment in self.environments:
            if newest := self.newest(environment):
                found += self._doubts_in(environment, newest)
        return sorted(found, key=lambda x: (-x.commit.position, doubts.KINDS.index(x.kind)))

    @functools.cached_property
    def compared(self) -> list[Series]:
        """The project's series whose result at the newest commit has an earlier one to go by."""
        newest = {environment: self.newest(environment) for environment in self.environments}
        return [
            series
            for series in self.series
            if series.is_the_projects and (commit := newest[series.environment])
            if doubts.is_compared_at(series, commit)
        ]

    @functools.cached_property
    def suite(self) -> list[Case]:
        """The project's cases that some environment has the hardware for."""
        devices = {each.labels.get("device") or "cpu" for each in self.environments}
        cases = (case for about in self.benchmarks.values() for case in Case.all_of(about))
        return [
            case
            for case in cases
            if not (case.is_baseline or is_limit(case) or is_quotient(case.about))
            if not all(map(case.missing_hardware, devices))
        ]

    @property
    def never_run(self) -> list[str]:
        """The benchmarks that have no result in any environment."""
        return sorted({case.benchmark for case in self.suite} - {x.name for x in self.series})

    @property
    def is_judged(self) -> bool:
        return bool(self.compared) and not (self.doubts or self.damaged or self.unmeasured)

    @property
    def status(self) -> Status:
        return Status.of(self.is_bad, self.is_judged)

    def visible_changes(self) -> list[float]:
        """For each time at the last commit, the smallest slowdown that would have been listed.

        It is 0 for one that runs the same program as at the commit before.
        """
        found = []
        for series in (each for each in self.compared if each.is_timed):
            newest = self.newest(series.environment)
            place = max(i for i, point in enumerate(series.readings) if point.commit == newest)
            now = series.readings[place].result.record
            earlier = (point.result.record for point in reversed(series.readings[:place]))
            before = next((x for x in earlier if origin(x) == origin(now)), None)
            if before and now and before.group == now.group:
                found.append(0.0)
            elif before and now and now.is_paired and now.resolution is not None:
                found.append(max(now.resolution, series.threshold))
        return found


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
    if only and wanted and not any(wanted[-1] in each.commits for each in environments):
        verdict.unmeasured = wanted[-1]
    strays = sorted({file.commit[:8] for file in stored.files if file.commit not in commits})
    note = f"Left out the results of commits that are not on {branch}: {', '.join(strays)}"
    return verdict, [*acceptance.problems, *([note] if strays else [])]
