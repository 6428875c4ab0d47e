"""The stored results as series over the first branch's commits, for each environment."""

import dataclasses
import datetime
import itertools
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import history
from ..asv_bridge import steps
from ..asv_bridge.commands import repository
from ..asv_bridge.results import Benchmark, Case, Stored
from ..asv_bridge.steps import Reading
from ..measure.cases import case_name
from ..measure.records import NO_BUILD
from .counts import Count, Counts

# Labels that every environment's name has. Others are added where they tell two apart.
NAMING_LABELS = ("machine", "device", "device model", "jax")


@dataclasses.dataclass(frozen=True, order=True)
class Commit:
    position: int
    hash: str
    date: datetime.datetime
    subject: str

    @property
    def short(self) -> str:
        return self.hash[:8]


@dataclasses.dataclass(frozen=True)
class Point:
    commit: Commit
    case: Case
    count: Count | None

    @property
    def tflops(self) -> float | None:
        return self._per_second(self.count.flops / 1e12) if self.count else None

    @property
    def gbps(self) -> float | None:
        return self._per_second(self.count.bytes_moved / 1e9) if self.count else None

    @property
    def raw(self) -> float | None:
        """As it was measured: a control's scale is for comparing, and would falsify a rate."""
        record = self.case.record
        return record.raw if record and record.raw else self.case.value

    @property
    def run(self) -> int | None:
        return self.case.record.run if self.case.record else None

    def _per_second(self, work: float) -> float | None:
        seconds = self.raw
        return work / seconds if work and seconds and seconds > 0 else None


@dataclasses.dataclass
class Series:
    benchmark: Benchmark
    params: tuple[str, ...]
    labels: Mapping[str, str | None]
    threshold: float
    points: list[Point] = dataclasses.field(default_factory=list)
    # At commits that do not build, which say nothing of this series.
    gaps: list[Point] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.benchmark["name"]

    @property
    def title(self) -> str:
        return self.benchmark.get("pretty_name") or self.name

    @property
    def readable_params(self) -> dict[str, str]:
        return dict(zip(self.benchmark["param_names"], map(readable, self.params), strict=True))

    @property
    def address(self) -> str:
        """Of this series' graph on asv's site."""
        query = {key: "[none]" if value is None else value for key, value in self.labels.items()}
        names = (f"p-{name}" for name in self.benchmark["param_names"])
        query |= dict(zip(names, self.params, strict=True))
        return f"index.html#{urllib.parse.quote(self.name)}?{urllib.parse.urlencode(query)}"

    @property
    def is_limit(self) -> bool:
        return self.name.startswith("limits.")

    def _readings(self) -> tuple[list[Commit], list[Reading]]:
        points = [point for point in self.points if point.case.value is not None]
        return [x.commit for x in points], [(x.case.value or 0, x.case.record) for x in points]

    def breaks(self) -> list[Commit]:
        commits, readings = self._readings()
        return [commits[place] for place in steps.breaks(readings)]

    def steps(self) -> Iterator["Step"]:
        commits, readings = self._readings()
        for stretch in steps.stretches(readings, self.threshold):
            standing = steps.standing(stretch, readings, self.threshold)
            for (earlier, before), (later, after) in itertools.pairwise(stretch):
                undone = after > before and later[0] not in standing
                yield Step(self, commits[earlier[-1]], commits[later[0]], before, after, undone)


@dataclasses.dataclass(frozen=True)
class Step:
    series: Series
    last_before: Commit
    commit: Commit
    before: float
    after: float
    undone: bool

    @property
    def worse(self) -> bool:
        return self.after > self.before

    @property
    def factor(self) -> float:
        """At least 1, in either direction."""
        low, high = sorted((self.before, self.after))
        return high / low if low > 0 else float("inf")


@dataclasses.dataclass
class Environment:
    """A machine with one device, one JAX and one set of settings."""

    labels: dict[str, str | None]
    name: str = ""
    commits: set[Commit] = dataclasses.field(default_factory=set)
    unbuilt: dict[Commit, str] = dataclasses.field(
        default_factory=dict
    )  # With the cause, if known.
    series: dict[tuple[str, tuple[str, ...]], Series] = dataclasses.field(default_factory=dict)


def readable(param: str) -> str:
    """A parameter without its quotes, and a workload without the digest of its values."""
    text = param[1:-1] if param[:1] == param[-1:] == "'" else param
    return text.rpartition("@")[0] or text


def _commits(repo: Any, branch: str) -> dict[str, Commit]:
    log = history.git(
        Path(repo._path),
        *("rev-list", "--first-parent", "--reverse", "--no-commit-header", "--format=%H %ct %s"),
        *("--end-of-options", branch, "--"),
    )
    commits = {}
    for position, line in enumerate(log.split("\n")):
        hash_, seconds, subject = [*line.split(" ", 2), ""][:3]
        date = datetime.datetime.fromtimestamp(int(seconds), datetime.UTC)
        commits[hash_] = Commit(position, hash_, date, subject)
    return commits


def _name(environments: list[Environment]) -> None:
    def basic(environment: Environment) -> list[str | None]:
        return [environment.labels.get(key) for key in NAMING_LABELS]

    for environment in environments:
        labels = environment.labels
        alike = [other.labels for other in environments if basic(other) == basic(environment)]
        telling = [key for key in labels if any(other[key] != labels[key] for other in alike)]
        parts = [labels.get("machine"), labels.get("device model") or labels.get("device")]
        parts.append(labels.get("jax") and f"JAX {labels['jax']}")
        parts += [
            f"{key.removeprefix('env-')}={labels[key]}"
            for key in telling
            if labels[key] and key != "settings"
        ]
        environment.name = " · ".join(filter(None, parts))


def collect(conf: Any, stored: Stored, counts: Counts) -> tuple[list[Environment], list[str]]:
    """The environments, the latest measured first, and a line on whatever is left out."""
    repo = repository(conf)
    branch = repo.get_branch_name(conf.branches[0])
    commits = _commits(repo, branch)
    keys = sorted({key for results in stored.results for key in results.params})
    environments: dict[tuple[Any, ...], Environment] = {}
    on_branch = [results for results in stored.results if results.commit_hash in commits]
    for results in sorted(on_branch, key=lambda results: commits[results.commit_hash]):
        labels = {key: results.params.get(key) for key in keys}
        environment = environments.setdefault(tuple(labels.values()), Environment(labels))
        commit = commits[results.commit_hash]
        environment.commits.add(commit)
        for case in stored.cases(results):
            if (series := environment.series.get((case.benchmark, case.params))) is None:
                benchmark = stored.benchmarks[case.benchmark]
                name = f"{case_name(case.benchmark, case.params)}@{branch}"
                threshold = steps.threshold(conf.regressions_thresholds, name, benchmark["unit"])
                series = Series(benchmark, case.params, environment.labels, threshold)
                environment.series[case.benchmark, case.params] = series
            key = case.benchmark, results.benchmark_version[case.benchmark], *case.params[:1]
            point = Point(commit, case, counts.get(key))  # type: ignore[arg-type]
            (series.gaps if case.status == "unbuilt" else series.points).append(point)
            if case.status == "unbuilt":
                environment.unbuilt[commit] = case.cause.removeprefix(NO_BUILD).lstrip(": ")
    for each in environments.values():
        each.series = {key: series for key, series in each.series.items() if series.points}
    found = sorted(environments.values(), key=lambda each: -max(each.commits).position)
    _name(found)
    strays = {results.commit_hash[:8] for results in stored.results} - {
        results.commit_hash[:8] for results in on_branch
    }
    note = f"Left out the results of commits that are not on {branch}: {', '.join(sorted(strays))}"
    return found, [note] if strays else []
