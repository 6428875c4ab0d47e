"""Sorts the stored results into series, by environment and in the order of a branch."""

import datetime
from collections.abc import Callable, Mapping
from pathlib import Path

from ..model.cases import Benchmark, case_name
from ..model.results import NO_BUILD, origin
from ..model.roofline import Counts, rate_unit
from ..project.project import Project
from ..stats import levels
from ..system import git
from .series import Commit, Environment, Point, Series
from .store.columns import Params
from .store.reading import Stored, StoredFile

# Labels that every environment's name has. Others are added where they tell two apart.
NAMING_LABELS = ("machine", "device", "device model", "jax")


def commits_of(repo: Path, branch: str) -> dict[str, Commit]:
    """Returns the first-parent history of a branch by hash, oldest first."""
    log = git.run(
        repo,
        *("rev-list", "--first-parent", "--reverse", "--no-commit-header", "--format=%H %ct %s"),
        *("--end-of-options", branch, "--"),
    )
    commits = {}
    for position, line in enumerate(log.split("\n")):
        hash_, seconds, subject = [*line.split(" ", 2), ""][:3]
        date = datetime.datetime.fromtimestamp(int(seconds), datetime.UTC)
        commits[hash_] = Commit(position, hash_, date, subject)
    return commits


def with_strays(commits: Mapping[str, Commit], stored: Stored) -> dict[str, Commit]:
    """Returns the commits, and after them by date all others that have results."""
    every = dict(commits)
    for file in sorted(stored.files, key=lambda file: file.milliseconds):
        every.setdefault(file.commit, Commit(len(every), file.commit, file.date, ""))
    return every


def _name(environments: list[Environment]) -> None:
    """Names each environment, with as many of its labels as tell it from the others."""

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


def _add_file(
    environment: Environment,
    file: StoredFile,
    stored: Stored,
    commits: Mapping[str, Commit],
    counts: Counts,
    threshold: Callable[[Benchmark, Params], float],
) -> None:
    commit = commits[file.commit]
    if environment.commits[-1:] != [commit]:
        environment.commits.append(commit)
    if file.is_unfinished:
        environment.unfinished.add(commit)
    for name, outcomes in file.outcomes.items():
        unit = rate_unit(name)
        for params, result in outcomes:
            if not (series := environment.series.get((name, params))):
                benchmark = stored.benchmarks[name]
                series = Series(benchmark, params, environment, threshold(benchmark, params))
                environment.series[name, params] = series
            count = counts.get((name, result.version or "", params[0])) if params else None
            if result.is_unbuilt:
                series.gaps.append(Point(commit, result, count, unit))
                environment.unbuilt[commit] = result.cause.removeprefix(NO_BUILD).lstrip(": ")
            else:
                series.points.append(Point(commit, result, count, unit))
            for other, again in result.bridges():
                if other in commits:
                    bridge = Point(commits[other], again)
                    series.bridges[bridge.commit, origin(again.record)] = bridge


def collect(
    project: Project, stored: Stored, branch: str, commits: Mapping[str, Commit], counts: Counts
) -> list[Environment]:
    """Returns the results of those commits, by environment, the latest measured first."""

    def threshold(benchmark: Benchmark, params: Params) -> float:
        name = f"{case_name(benchmark['name'], params)}@{branch}"
        return levels.threshold(project.thresholds, name, benchmark["unit"])

    keys = sorted({key for file in stored.files for key in file.labels})
    by_labels: dict[tuple[str | None, ...], Environment] = {}
    on_the_branch = [file for file in stored.files if file.commit in commits]
    for file in sorted(on_the_branch, key=lambda file: commits[file.commit]):
        labels = {key: file.labels.get(key) for key in keys}
        environment = by_labels.setdefault(tuple(labels.values()), Environment(labels))
        _add_file(environment, file, stored, commits, counts, threshold)

    environments = sorted(
        by_labels.values(), key=lambda environment: -environment.commits[-1].position
    )
    for environment in environments:
        environment.series = {
            key: series for key, series in environment.series.items() if series.points
        }
    _name(environments)
    return environments
