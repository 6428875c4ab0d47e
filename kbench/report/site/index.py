"""Writes the files that asv's site reads, from sound results and with kbench's own steps."""

import datetime
import functools
import html
import itertools
import logging
import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import asv
from asv import util
from asv.benchmarks import Benchmarks
from asv.config import Config
from asv.console import log
from asv.graph import GraphSet
from asv.plugins.regressions import Regressions
from asv.plugins.summarylist import SummaryList
from asv.publishing import OutputPublisher
from asv.repo import get_repo

from ...commands.asv.options import require_branches
from ...errors import KbenchError
from ...history import regressions, series
from ...history.acceptance import Acceptance
from ...history.store import reading
from ...history.store.reading import Benchmark, Stored
from ...model.cases import is_baseline, plain
from ...system import git
from ..progress import notify
from . import pages as site_pages
from .pages import View

ASVS_PAGES = Path(asv.__file__).with_name("www")


def repository(conf: Config, branches: Sequence[str | None]) -> Any:
    """It has to have these branches."""
    try:
        repo = get_repo(conf)
    except util.UserError:
        raise KbenchError(f"{Path(conf.repo).resolve()} is not a git repository") from None
    require_branches(repo, branches)
    return repo


def first_branch(conf: Config) -> tuple[Path, str]:
    """The repository, and the branch that the report follows."""
    repo = repository(conf, conf.branches[:1])
    return Path(repo._path), repo.get_branch_name(conf.branches[0])


def _rank(benchmark: Benchmark, value: str) -> tuple[bool, bool]:
    """A graph opens on the first few values, which should be the tuned kernels."""
    platforms = benchmark.get("implementation_platforms", {})
    return is_baseline(benchmark, plain(value)), not platforms.get(plain(value))


def _shown(stored: Stored) -> list[Benchmark]:
    """The benchmarks and parameter values that have something to plot."""
    seen: dict[str, set[tuple[str, ...]]] = {}
    for case in itertools.chain.from_iterable(cases for _, cases in stored.measured):
        if case.value is not None:
            seen.setdefault(case.benchmark, set()).add(case.params)
    shown = []
    for name in sorted(seen):
        benchmark, axes = stored.benchmarks[name], []
        for values, used in zip(benchmark["params"], zip(*seen[name], strict=True), strict=True):
            axis = [value for value in values if value in used]
            axes.append(sorted(axis, key=functools.partial(_rank, benchmark)))
        shown.append(benchmark | {"params": axes})
    return shown


def _views(
    conf: Config, stored: Stored, revisions: dict[str, int], tagged: set[str]
) -> Iterator[View]:
    """A tagged commit that is on no branch shows on all of them, as in asv."""
    repo = get_repo(conf)
    branches = {repo.get_branch_name(x): repo.get_branch_commits(x) for x in conf.branches}
    loose = tagged.difference(*branches.values())
    dates = {x.commit_hash: x.date / 1000 for x in stored.results}
    for branch, hashes in branches.items():
        commits = {
            x: series.Commit(
                revisions[x], x, datetime.datetime.fromtimestamp(date, datetime.UTC), ""
            )
            for x in loose.union(hashes)
            if (date := dates.get(x)) is not None
        }
        acceptance = Acceptance(conf, Path(repo._path), branch)
        parents = dict(itertools.pairwise(hashes))
        for each in series.collect(conf, stored, branch, commits, {}):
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


def _write_data(conf: Config, stored: Stored) -> None:
    repo, folder, benchmarks = get_repo(conf), Path(conf.html_dir), Benchmarks(conf, _shown(stored))
    tags = repo.get_tags()
    dates = {x.commit_hash: x.date for x in stored.results}
    dates |= {commit: repo.get_date_from_name(commit) for commit in tags.values()}
    revisions = repo.get_revisions(set(dates))
    views, graphs = list(_views(conf, stored, revisions, set(tags.values()))), GraphSet()
    filters = _filters(views) | {"branch": list(map(repo.get_branch_name, conf.branches))}
    for view in views:
        site_pages.write_graphs(folder, view, benchmarks.values(), graphs)
        site_pages.write_list(folder, view, benchmarks.values())
    site_pages.write_regressions(conf, views, benchmarks.values(), filters)
    publishers = sorted(util.iter_subclasses(OutputPublisher), key=lambda cls: cls.order)
    with log.set_level(logging.WARNING):
        for publisher in (x for x in publishers if x not in (SummaryList, Regressions)):
            publisher.publish(conf, repo, benchmarks, graphs, revisions)
    machines = {x["machine"]: x for x in map(util.load_json, stored.machine_files)}
    of_the_project = "project", "project_url", "show_commit_url", "hash_length"
    index = {
        **{key: getattr(conf, key) for key in of_the_project},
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


def _require_commits_on_a_branch(conf: Config, stored: Stored) -> None:
    """After a rebase, asv would replace a good site with an empty one."""
    repo, measured = get_repo(conf), {each.commit_hash for each in stored.results}
    histories = (repository(conf, [x]).get_branch_commits(x) for x in conf.branches)
    if all(map(measured.isdisjoint, histories)):
        names = " or ".join(map(repo.get_branch_name, conf.branches))
        raise KbenchError(f"no result is of a commit on {names}; run `kbench run`")


def stored_results(conf: Config, range_spec: str | None = None) -> Stored:
    commits = set(git.commits(first_branch(conf)[0], range_spec, notify)) if range_spec else None
    stored = reading.load(conf, commits)
    for problem in stored.problems:
        log.warning(problem)
    for pattern, names in stored.withheld.items():
        log.warning(f"{pattern} holds the value of {', '.join(names)}, which is left out")
    if stored.withheld:
        log.warning(
            "If one is a secret, replace it. If it is harmless, add its name to "
            '"kbench": {"settings": [...]} in asv.conf.json'
        )
    if not stored.results:
        where = f" for {range_spec}" if range_spec else ""
        raise KbenchError(f"there are no results{where} in {conf.results_dir}")
    _require_commits_on_a_branch(conf, stored)
    return stored


def verdict(conf: Config, only: Collection[str] | None = None) -> regressions.Verdict:
    """On what began at those commits, or at any."""
    found, left_out = regressions.judge(conf, stored_results(conf), *first_branch(conf), only=only)
    for line in left_out:
        notify(line)
    return found


def build(conf: Config, range_spec: str | None = None, pull: bool = True) -> Stored:
    """Writes asv's site, in a folder that `staged` gave, and returns the results that it shows."""
    if pull:
        repository(conf, []).pull()
    require_branches(get_repo(conf), conf.branches)
    stored, folder = stored_results(conf, range_spec), Path(conf.html_dir)
    # File by file, since asv may be installed read-only, and its permissions are not to be copied.
    for source in filter(Path.is_file, ASVS_PAGES.rglob("*")):
        target = folder / source.relative_to(ASVS_PAGES)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    _write_data(conf, stored)
    return stored
