"""Writes the files that asv's site reads, from sound results and with kbench's own steps."""

import functools
import html
import itertools
import logging
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import asv
from asv import util
from asv.benchmarks import Benchmarks
from asv.console import log
from asv.graph import GraphSet
from asv.plugins.regressions import Regressions
from asv.plugins.summarygrid import SummaryGrid
from asv.plugins.summarylist import SummaryList
from asv.publishing import OutputPublisher
from asv.repo import get_repo

from ...history import collecting, loading, series
from ...history.acceptance import Acceptance
from ...history.store.reading import Stored
from ...model.cases import Benchmark, is_baseline, plain
from ...project.project import Project
from . import pages, thumbnails
from .pages import View

ASVS_PAGES = Path(asv.__file__).with_name("www")


def _rank(benchmark: Benchmark, value: str) -> tuple[bool, bool]:
    """Returns a key that puts the tuned kernels first, since a graph opens on its first values."""
    platforms = benchmark.get("implementation_platforms", {})
    return is_baseline(benchmark, plain(value)), not platforms.get(plain(value))


def _shown(stored: Stored) -> list[Benchmark]:
    """Returns the benchmarks, cut to the parameter values that have something to plot."""
    seen: dict[str, set[tuple[str, ...]]] = {}
    for file in stored.files:
        for name, outcomes in file.outcomes.items():
            if plotted := {params for params, result in outcomes if result.number is not None}:
                seen.setdefault(name, set()).update(plotted)
    shown = []
    for name in sorted(seen):
        benchmark, axes = stored.benchmarks[name], []
        for values, used in zip(benchmark["params"], zip(*seen[name], strict=True), strict=True):
            axis = [value for value in values if value in used]
            axes.append(sorted(axis, key=functools.partial(_rank, benchmark)))
        shown.append(benchmark | {"params": axes})
    return shown


def _views(
    project: Project, stored: Stored, revisions: dict[str, int], tagged: set[str]
) -> Iterator[View]:
    """Yields each environment on each branch.

    A tagged commit that is on no branch shows on all of them, as in asv.
    """
    repo = get_repo(project.asv)
    branches = {
        repo.get_branch_name(branch): repo.get_branch_commits(branch) for branch in project.branches
    }
    on_no_branch = tagged.difference(*branches.values())
    measured = {}
    for file in stored.files:
        if file.commit in revisions:
            measured[file.commit] = series.Commit(
                revisions[file.commit], file.commit, file.date, ""
            )
    for branch, hashes in branches.items():
        shown = on_no_branch.union(hashes)
        commits = {hash_: commit for hash_, commit in measured.items() if hash_ in shown}
        acceptance = Acceptance(project, Path(repo._path), branch)
        parents = dict(itertools.pairwise(hashes))
        for environment in collecting.collect(project, stored, branch, commits, {}):
            if environment.series:
                yield View(environment, branch, acceptance, parents)


def _filters(views: list[View]) -> dict[str, list[str | None]]:
    """Returns the values of each label, in asv's order."""

    def asvs_order(value: str | None) -> str:
        return "[none]" if value is None else value

    keys = views[0].labels if views else {}  # Every view has the same ones.
    return {key: sorted({view.labels[key] for view in views}, key=asvs_order) for key in keys}


def _for_the_index(benchmark: Benchmark, views: list[View]) -> Benchmark:
    lines = (line for view in views for line in view.series_of(benchmark) if line)
    return benchmark | {
        "title": benchmark.get("pretty_name") or benchmark["name"],
        "description": series.description(benchmark),
        "breaks": sorted({commit.position for line in lines for commit in line.breaks()}),
        # asv's scripts take these, and the details of a machine, for HTML.
        **{key: html.escape(benchmark[key]) for key in benchmark.keys() & {"pretty_name", "code"}},
    }


def _write_data(project: Project, stored: Stored) -> None:
    repo, folder = get_repo(project.asv), project.html_dir
    benchmarks = Benchmarks(project.asv, _shown(stored))
    tags = repo.get_tags()
    dates = {file.commit: file.milliseconds for file in stored.files}
    dates |= {commit: repo.get_date_from_name(commit) for commit in tags.values()}
    revisions = repo.get_revisions(set(dates))
    views, graphs = list(_views(project, stored, revisions, set(tags.values()))), GraphSet()
    filters = _filters(views) | {"branch": list(map(repo.get_branch_name, project.branches))}
    publishers = sorted(util.iter_subclasses(OutputPublisher), key=lambda cls: cls.order)
    of_plugins = [cls for cls in publishers if cls not in (SummaryGrid, SummaryList, Regressions)]
    for view in views:
        pages.write_graphs(folder, view, benchmarks.values(), graphs if of_plugins else None)
        pages.write_list(folder, view, benchmarks.values())
    for name, benchmark in benchmarks.items():
        lines = [line for view in views for line in view.series_of(benchmark) if line]
        thumbnails.write(folder, name, lines)
    pages.write_regressions(project, views, benchmarks.values(), filters)
    with log.set_level(logging.WARNING):
        for publisher in of_plugins:
            publisher.publish(project.asv, repo, benchmarks, graphs, revisions)
    machines = {
        details["machine"]: details for details in map(util.load_json, stored.machine_files)
    }
    of_the_project = "project", "project_url", "show_commit_url", "hash_length"
    index = {
        **{key: getattr(project.asv, key) for key in of_the_project},
        "revision_to_hash": {number: commit for commit, number in revisions.items()},
        "revision_to_date": {number: dates[commit] for commit, number in revisions.items()},
        "params": filters,
        "graph_param_list": [view.labels for view in views],
        "benchmarks": {
            name: _for_the_index(benchmark, views) for name, benchmark in benchmarks.items()
        },
        "machines": {
            name: {html.escape(key): html.escape(str(value)) for key, value in details.items()}
            for name, details in machines.items()
        },
        "tags": {tag: revisions[commit] for tag, commit in tags.items()},
        "pages": [[page.name, page.button_label, page.description] for page in publishers],
    }
    util.write_json(str(folder / "index.json"), index, compact=True)
    info = {"asv-version": asv.__version__, "timestamp": round(1000 * time.time())}
    util.write_json(str(folder / "info.json"), info)


def build(project: Project, range_spec: str | None = None, pull: bool = True) -> Stored:
    """Writes asv's site, in a folder that `staged` gave, and returns the results that it shows."""
    if pull:
        project.repository().pull()
    project.repository(project.branches)
    stored, folder = loading.stored_results(project, range_spec), project.html_dir
    # File by file, since asv may be installed read-only, and its permissions are not to be copied.
    for source in filter(Path.is_file, ASVS_PAGES.rglob("*")):
        target = folder / source.relative_to(ASVS_PAGES)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    _write_data(project, stored)
    return stored
