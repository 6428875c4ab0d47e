"""`asv publish`, with sound results, readable labels and steps that allow for noise."""

import html
import inspect
import itertools
import logging
import re
import shutil
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import asv.commands.publish
import asv.plugins.regressions
from asv import util
from asv.benchmarks import Benchmarks
from asv.commands.publish import Publish
from asv.config import Config
from asv.console import log
from asv.graph import Graph, GraphSet
from asv.repo import get_repo

from ..errors import KbenchError
from ..measure.cases import case_name
from . import results, steps
from .results import Benchmark, Stored
from .site_folder import staged
from .wrapping import Original, wrapped

LABEL_SCRIPT = Path(__file__).with_name("labels.js")
UNTUNED = ("'xla'", "'baseline'", "'ragged_dot'")


def _measured(stored: Stored) -> list[Benchmark]:
    """The benchmarks and parameter values that have something to plot."""
    seen: dict[str, set[tuple[str, ...]]] = {}
    for case in itertools.chain.from_iterable(map(stored.cases, stored.results)):
        if case.value is not None:
            seen.setdefault(case.benchmark, set()).add(case.params)
    shown = []
    for name in sorted(seen):
        benchmark, axes = stored.benchmarks[name], []
        for values, used in zip(benchmark["params"], zip(*seen[name], strict=True), strict=True):
            # A graph opens on the first few values, which should be the tuned kernels.
            axis = [value for value in values if value in used]
            axes.append(sorted(axis, key=UNTUNED.__contains__))
        shown.append(benchmark | {"params": axes})
    return shown


class _Steps:
    """Takes the place of asv's step detection, and notes the breaks."""

    def __init__(self, conf: Config, stored: Stored, benchmarks: Benchmarks) -> None:
        self._conf, self._benchmarks = conf, benchmarks
        revisions = get_repo(conf).get_revisions({each.commit_hash for each in stored.results})
        self._records: dict[Any, list[tuple[dict[str, str], Any]]] = {}
        for each in stored.results:
            for case in stored.cases(each):
                key = case.benchmark, case.params, revisions.get(each.commit_hash)
                self._records.setdefault(key, []).append((each.params, case.record))
        self._stretches: dict[str, list[list[Any]]] = {}
        self.breaks: dict[str, set[int]] = {}

    def _record(self, graph: Graph, params: tuple[str, ...], revision: int) -> Any:
        here = {key: x for key, x in graph.params.items() if key != "branch" and x is not None}
        found = self._records.get((graph.benchmark_name, params, revision), ())
        return next((record for labels, record in found if labels == here), None)

    def detect(self, _: Original, graphs: GraphSet, *args: Any, **options: Any) -> None:
        for _path, graph in graphs:
            benchmark, data = self._benchmarks[graph.benchmark_name], graph.get_data()
            by_case = self._stretches[graph.path] = []
            for index, params in enumerate(itertools.product(*benchmark["params"])):
                case = f"{case_name(graph.benchmark_name, params)}@{graph.params['branch']}"
                least = steps.threshold(self._conf.regressions_thresholds, case, benchmark["unit"])
                points = ((at, x if graph.scalar_series else x[index]) for at, x, _ in data)
                known = {at: x for at, x in points if not util.is_na(x)}
                readings = [(x, self._record(graph, params, at)) for at, x in known.items()]
                found, revisions = steps.stretches(readings, least), list(known)
                by_case.append([steps.as_asv_steps(x, revisions, readings) for x in found])
                breaks = (revisions[place] for place in steps.breaks(readings))
                self.breaks.setdefault(graph.benchmark_name, set()).update(breaks)
            graph._steps = [stretches[-1] if stretches else [] for stretches in by_case]

    def each_stretch(
        self, series: Original, self_: Any, graph: Graph, benchmark: Any
    ) -> Iterator[Any]:
        """The regressions are sought between the breaks."""
        latest = graph._steps
        for stretch in itertools.zip_longest(*self._stretches[graph.path], fillvalue=[]):
            graph._steps = stretch
            yield from series(self_, graph, benchmark)
        graph._steps = latest


def _publish(conf: Config, stored: Stored, pull: bool) -> dict[str, set[int]]:
    """asv's own publishing, on what we have read. Returns the breaks' revisions by benchmark."""
    benchmarks = Benchmarks(conf, _measured(stored))
    found = _Steps(conf, stored, benchmarks)
    no_pool = SimpleNamespace(**dict.fromkeys(("close", "join", "terminate"), lambda: None))
    with (
        wrapped(
            (asv.commands.publish, "iter_results", lambda *_: iter(stored.results)),
            (asv.plugins.regressions, "iter_results", lambda *_: iter(stored.results)),
            (asv.commands.publish, "iter_machine_files", lambda *_: iter(stored.machine_files)),
            (Benchmarks, "load", lambda *_: benchmarks),
            (GraphSet, "detect_steps", found.detect),
            (asv.plugins.regressions._GraphDataFilter, "get_graph_data", found.each_stretch),
            (util, "get_multiprocessing_pool", lambda *_: no_pool),  # For asv's own step detection.
            # The site's script replaces backslashes, and asv means to but does not.
            (util, "sanitize_filename", lambda sanitize, name: sanitize(name.replace("\\", "_"))),
        ),
        log.set_level(logging.WARNING),
    ):
        inspect.unwrap(Publish.run)(conf, pull=pull)
    return found.breaks


def _description(benchmark: Benchmark) -> str:
    """The class's docstring and the method's, which the harness keeps in the source."""
    docstrings = re.findall(r'"""(.*?)"""', benchmark.get("pretty_source", ""), re.DOTALL)
    return " ".join(" ".join(docstrings).split())


def _finish_index(folder: Path, breaks: dict[str, set[int]]) -> None:
    index = util.load_json(str(folder / "index.json"))
    for name, benchmark in index["benchmarks"].items():
        benchmark["title"] = benchmark.get("pretty_name") or name
        benchmark["description"] = _description(benchmark)
        benchmark["breaks"] = sorted(breaks.get(name, ()))
        # asv's scripts take these, and the details of a machine, for HTML.
        for key in benchmark.keys() & {"pretty_name", "code"}:
            benchmark[key] = html.escape(benchmark[key])
    for name, details in index["machines"].items():
        index["machines"][name] = {html.escape(k): html.escape(str(v)) for k, v in details.items()}
    util.write_json(str(folder / "index.json"), index, compact=True)
    # The site asks for each benchmark in each environment, measured there or not.
    for params, name in itertools.product(index["graph_param_list"], index["benchmarks"]):
        if not (path := folder / f"{Graph.get_file_path(params, name)}.json").exists():
            util.write_json(str(path), [], compact=True)


def _quote_graph_addresses(folder: Path) -> None:
    """A label may hold # or %, and the regressions page uses these paths as they are."""
    listed = util.load_json(str(folder / "regressions.json"))
    for regression in listed["regressions"]:
        regression[1] = urllib.parse.quote(regression[1])
    util.write_json(str(folder / "regressions.json"), listed, compact=True)


def _insert(page: Path, markup: str, before: str) -> None:
    head, tail = page.read_text("utf-8").split(before, 1)
    page.write_text(f"{head}{markup}\n{before}{tail}", "utf-8")


def link_to_report(report: Path) -> None:
    item = f'<li id="nav-li-report"><a href="{report.name}">Report</a></li>'
    _insert(report.with_name("index.html"), item, before='<li id="nav-li-graphdisplay">')


def _require_commits_on_a_branch(conf: Config, stored: Stored) -> None:
    """After a rebase, asv would replace a good site with an empty one."""
    repo, measured = get_repo(conf), {each.commit_hash for each in stored.results}
    if all(measured.isdisjoint(repo.get_branch_commits(branch)) for branch in conf.branches):
        names = " or ".join(map(repo.get_branch_name, conf.branches))
        raise KbenchError(f"no result is of a commit on {names}; run `kbench run`")


def build(conf: Config, range_spec: str | list[str] | None = None, pull: bool = True) -> Stored:
    """Writes asv's site, in a folder that `staged` gave, and returns the results that it shows."""
    commits = range_spec
    if isinstance(range_spec, str):
        commits = get_repo(conf).get_hashes_from_range(range_spec)
    stored = results.load(conf, commits)
    for problem in stored.problems:
        log.warning(problem)
    if not stored.results:
        where = f" for {range_spec}" if range_spec else ""
        raise KbenchError(f"there are no results{where} in {conf.results_dir}")
    _require_commits_on_a_branch(conf, stored)
    breaks = _publish(conf, stored, pull)
    folder = Path(conf.html_dir)
    _finish_index(folder, breaks)
    _quote_graph_addresses(folder)
    shutil.copyfile(LABEL_SCRIPT, folder / LABEL_SCRIPT.name)
    _insert(folder / "index.html", f'<script src="{LABEL_SCRIPT.name}"></script>', "</head>")
    return stored


def publish(_: Callable[..., Any], conf: Config, *args: Any, **kwargs: Any) -> None:
    """What the plugin puts in the place of `asv publish`."""
    with staged(conf):
        build(conf, *args, **kwargs)
