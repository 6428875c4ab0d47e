"""Writes the files that asv's site reads, from sound results and with kbench's own steps."""

import datetime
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
from asv.plugins.summarylist import SummaryList
from asv.publishing import OutputPublisher
from asv.repo import get_repo

from ...history import loading, series
from ...history.acceptance import Acceptance
from ...history.store.reading import Stored
from ...model.cases import Benchmark, is_baseline, plain
from ...project.project import Project
from . import pages
from .pages import View

ASVS_PAGES = Path(asv.__file__).with_name("www")


def _rank(benchmark: Benchmark, value: str) -> tuple[bool, bool]:
    """A graph opens on the first few values, which should be the tuned kernels."""
    platforms = benchmark.get("implementation_platforms", {})
    return is_baseline(benchmark, plain(value)), not platforms.get(plain(value))


def _shown(stored: Stored) -> list[Benchmark]:
    """The benchmarks and parameter values that have something to plot."""
    seen: dict[str, set[tuple[str, ...]]] = {}
    for file in stored.files:
        for name, params, result in stored.cases(file):
            if result.number is not None:
                seen.setdefault(name, set()).add(params)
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
    """A tagged commit that is on no branch shows on all of them, as in asv."""
    repo = get_repo(project.asv)
    branches = {repo.get_branch_name(x): repo.get_branch_commits(x) for x in project.branches}
    loose = tagged.difference(*branches.values())
    dates = {file.commit: file.asvs.date / 1000 for file in stored.files}
    for branch, hashes in branches.items():
        commits = {
            x: series.Commit(
                revisions[x], x, datetime.datetime.fromtimestamp(date, datetime.UTC), ""
            )
            for x in loose.union(hashes)
            if (date := dates.get(x)) is not None
        }
        acceptance = Acceptance(project, Path(repo._path), branch)
        parents = dict(itertools.pairwise(hashes))
        for each in series.collect(project, stored, branch, commits, {}):
            if each.series:
                yield View(each, branch, acceptance, parents)


def _filters(views: list[View]) -> dict[str, list[str | None]]:
    """The values of each label."""
    values = {
        key: {view.labels[key] for view in views} for each in views[:1] for key in each.labels
    }
    return {
        key: sorted(own, key=lambda x: "[none]" if x is None else x) for key, own in values.items()
    }


def _for_the_index(benchmark: Benchmark, views: list[View]) -> Benchmark:
    own = (x for view in views for x in view.series_of(benchmark) if x)
    return benchmark | {
        "title": benchmark.get("pretty_name") or benchmark["name"],
        "description": series.description(benchmark),
        "breaks": sorted({commit.position for each in own for commit in each.breaks()}),
        # asv's scripts take these, and the details of a machine, for HTML.
        **{key: html.escape(benchmark[key]) for key in benchmark.keys() & {"pretty_name", "code"}},
    }


def _write_data(project: Project, stored: Stored) -> None:
    repo, folder, benchmarks = (
        get_repo(project.asv),
        project.html_dir,
        Benchmarks(project.asv, _shown(stored)),
    )
    tags = repo.get_tags()
    dates = {file.commit: file.asvs.date for file in stored.files}
    dates |= {commit: repo.get_date_from_name(commit) for commit in tags.values()}
    revisions = repo.get_revisions(set(dates))
    views, graphs = list(_views(project, stored, revisions, set(tags.values()))), GraphSet()
    filters = _filters(views) | {"branch": list(map(repo.get_branch_name, project.branches))}
    for view in views:
        pages.write_graphs(folder, view, benchmarks.values(), graphs)
        pages.write_list(folder, view, benchmarks.values())
    pages.write_regressions(project, views, benchmarks.values(), filters)
    publishers = sorted(util.iter_subclasses(OutputPublisher), key=lambda cls: cls.order)
    with log.set_level(logging.WARNING):
        for publisher in (x for x in publishers if x not in (SummaryList, Regressions)):
            publisher.publish(project.asv, repo, benchmarks, graphs, revisions)
    machines = {x["machine"]: x for x in map(util.load_json, stored.machine_files)}
    of_the_project = "project", "project_url", "show_commit_url", "hash_length"
    index = {
        **{key: getattr(project.asv, key) for key in of_the_project},
        "revision_to_hash": {number: commit for commit, number in revisions.items()},
        "revision_to_date": {number: dates[commit] for commit, number in revisions.items()},
        "params": filters,
        "graph_param_list": [view.labels for view in views],
        "benchmarks": {name: _for_the_index(x, views) for name, x in benchmarks.items()},
        "machines": {
            name: {html.escape(key): html.escape(str(value)) for key, value in details.items()}
            for name, details in machines.items()
        },
        "tags": {tag: revisions[commit] for tag, commit in tags.items()},
        "pages": [[x.name, x.button_label, x.description] for x in publishers],
    }
    util.write_json(str(folder / "index.json"), index, compact=True)
    about = {"asv-version": asv.__version__, "timestamp": round(1000 * time.time())}
    util.write_json(str(folder / "info.json"), about)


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
