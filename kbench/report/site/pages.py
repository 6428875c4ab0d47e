"""The data of asv's graphs, list view, regressions page and feed, in the forms that asv defines."""

import dataclasses
import datetime
import html
import itertools
import statistics
import urllib.parse
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from asv import feed, util
from asv.graph import Graph, GraphSet

from ...history.acceptance import Acceptance
from ...history.series import Environment, Series
from ...history.steps import Step, between
from ...model.cases import Benchmark, case_name
from ...project.project import Project
from ...stats.change_points import Level
from ...units import quantity
from ..entries import OUTCOMES


@dataclasses.dataclass(frozen=True)
class View:
    """One environment on one branch. A commit's position is asv's number for it, its revision."""

    environment: Environment
    branch: str
    acceptance: Acceptance
    parents: Mapping[str, str]

    @property
    def labels(self) -> dict[str, str | None]:
        return self.environment.labels | {"branch": self.branch}

    @property
    def folder_labels(self) -> dict[str, str | None]:
        """Its labels without backslashes, as the site's script puts them in a path."""
        return {
            key.replace("\\", "_"): value and value.replace("\\", "_")
            for key, value in self.labels.items()
        }

    def path(self, name: str) -> str:
        return f"{Graph.get_file_path(self.folder_labels, name)}.json"

    def series_of(self, benchmark: Benchmark) -> list[Series | None]:
        """Returns the series, or None, for each combination of a benchmark's parameters."""
        every = itertools.product(*benchmark["params"])
        return [self.environment.series.get((benchmark["name"], params)) for params in every]

    def revisions(self, step: Step) -> list[int | None]:
        """Returns the revisions before and after a step. The first is None for a single commit."""
        is_single = self.parents.get(step.commit.hash) == step.last_before.hash
        return [None if is_single else step.last_before.position, step.commit.position]


def write_graphs(
    folder: Path, view: View, benchmarks: Collection[Benchmark], graphs: GraphSet | None
) -> None:
    """Writes each benchmark's graph, even if empty, since the site asks for them all.

    They are also kept in `graphs`, if that is given.
    """
    for benchmark in benchmarks:
        name, lines = benchmark["name"], view.series_of(benchmark)
        if not any(lines):
            util.write_json(str(folder / view.path(name)), [], compact=True)
            continue
        points = ([*line.points, *line.gaps] if line else () for line in lines)
        values = [
            {point.commit.position: point.result.number for point in of_a_line}
            for of_a_line in points
        ]
        labels = view.folder_labels
        graph = Graph(name, labels) if graphs is None else graphs.get_graph(name, labels)
        for revision in set().union(*values):
            row = [line.get(revision) for line in values]
            graph.add_data_point(revision, row if benchmark["params"] else row[0])
        graph.save(str(folder))


def _latest(view: View, series: Series) -> dict[str, Any]:
    if not series.stretches:
        return {}
    *earlier, level = series.stretches[-1]
    points = [series.readings[place] for place in level.places]
    row = {
        "last_rev": points[-1].commit.position,
        "last_value": level.value,
        "last_err": statistics.median(
            abs((point.result.number or 0) - level.value) for point in points
        ),
    }
    if not earlier:
        return row
    step = between(series, earlier[-1], level)
    return row | {"prev_value": step.before, "change_rev": view.revisions(step)}


def _list_row(view: View, series: Series | None, title: str) -> dict[str, Any]:
    """Returns a row of the list view. Its title says so if the last value is an old one."""
    row: dict[str, Any] = dict.fromkeys(
        ("last_rev", "last_value", "last_err", "prev_value", "change_rev")
    )
    newest = view.environment.commits[-1]
    if series:
        row |= _latest(view, series)
        last = max([*series.points, *series.gaps], key=lambda point: point.commit)
        if last.commit == newest and (outcome := last.result.outcome):
            title += f": {OUTCOMES[outcome]} at {newest.short}"
            row |= dict.fromkeys(("last_value", "prev_value"))
        elif last.commit != newest and series.measured:
            title += f": not measured since {series.measured[-1].commit.short}"
    return row | {"pretty_name": title}


def write_list(folder: Path, view: View, benchmarks: Collection[Benchmark]) -> None:
    rows = []
    for benchmark in benchmarks:
        if not any(view.series_of(benchmark)):
            continue
        cases = zip(itertools.product(*benchmark["params"]), view.series_of(benchmark), strict=True)
        for index, (params, series) in enumerate(cases):
            title = case_name(benchmark.get("pretty_name") or benchmark["name"], params)
            place = {"name": benchmark["name"], "idx": index if params else None}
            rows.append(place | _list_row(view, series, title))
    util.write_json(str(folder / view.path("summary")), rows, compact=True)


def _open_steps(
    view: View, series: Series, stretch: Sequence[Level]
) -> Iterator[tuple[Step, float]]:
    """Yields each open step, with the best value since.

    A limit is not the project's, and a quotient's step repeats another.
    """
    for index, pair in enumerate(itertools.pairwise(stretch), 1):
        step = between(series, *pair)
        if view.acceptance.is_open(step) and not (
            series.is_quotient or series.is_limit or step.is_repeated
        ):
            yield step, min(level.value for level in stretch[index:])


def _feed_entry(
    project: Project, view: View, step: Step, labels: Mapping[str, Any]
) -> feed.FeedEntry:
    since = "" if view.revisions(step)[0] is None else step.last_before.hash
    query = {**labels, **{f"p-{name}": value for name, value in step.case.params.items()}}
    query["commits"] = "-".join(filter(None, [since, step.commit.hash]))
    link = f"index.html#{step.case.benchmark}?{urllib.parse.urlencode(query)}"
    before, after = (quantity(amount, step.case.unit) for amount in (step.before, step.after))
    size = f"{(step.ratio or 1) - 1:.2%}" if step.before else f"{before} to {after}"
    address = html.escape(project.asv.show_commit_url + step.commit.hash)
    commit = f'<a href="{address}">{step.commit.short}</a>'
    where = f"after {since[:8]}, up to {commit}" if since else f"in commit {commit}"
    content = f'<a href="{html.escape(link)}">{html.escape(size)} regression</a> {where}.<br>'
    content += html.escape(f"New value: {after}, old value: {before}.")
    run = next(point.run for point in step.series.readings if point.commit == step.commit)
    updated = datetime.datetime.fromtimestamp(run / 1000, datetime.UTC) if run else step.commit.date
    # A feed reader knows an entry again by the last two.
    identity = [step.case.name, since, step.commit.hash], step.commit.date.astimezone()
    return feed.FeedEntry(f"{size} {step.case.name}", updated, link, content, *identity)


def _regressed_stretches(
    view: View, benchmark: Benchmark
) -> Iterator[tuple[int, Series, Sequence[Level], list[tuple[Step, float]]]]:
    """Yields each stretch that has open steps: its case's index, its series, itself and those."""
    for index, series in enumerate(view.series_of(benchmark)):
        if series is None:
            continue
        for stretch in series.stretches:
            if steps := list(_open_steps(view, series, stretch)):
                yield index, series, stretch, steps


def write_regressions(
    project: Project,
    views: Sequence[View],
    benchmarks: Collection[Benchmark],
    filters: Mapping[str, Sequence[str | None]],
) -> None:
    """Writes the data of asv's page of regressions, and its feed."""
    varying = {key for key, values in filters.items() if sum(map(bool, values)) > 1}
    rows, entries = [], []
    for view, benchmark in itertools.product(views, benchmarks):
        labels = {key: value for key, value in view.labels.items() if key in varying}
        path = urllib.parse.quote(view.path(benchmark["name"]))  # A label may hold # or %.
        for index, series, stretch, steps in _regressed_stretches(view, benchmark):
            case_index = index if series.params else None
            last, best_ever = stretch[-1].value, min(level.value for level in stretch)
            jumps = [[*view.revisions(step), step.before, best] for step, best in steps]
            rows.append([series.case.name, path, labels, case_index, last, best_ever, jumps])
            entries += [_feed_entry(project, view, step, labels) for step, _ in steps]
    folder = project.html_dir
    util.write_json(str(folder / "regressions.json"), {"regressions": rows}, compact=True)
    feed.write_atom(
        str(folder / "regressions.xml"),
        sorted(entries, key=lambda entry: entry.updated, reverse=True),
        title=f"{project.name} performance regressions",
        author="Airspeed Velocity",
        address=f"{project.name}.asv",
    )
