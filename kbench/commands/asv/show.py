"""One benchmark in `asv show`, with its causes of failure and, with --details, its records."""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from asv.config import Config
from asv.results import Results
from asv_runner.console import color_print

from ...history.store import columns, withholding
from ...model.cases import case_name
from ...model.results import SHARED_FOR, Record, Result
from ...model.roofline import rate_unit
from ...project.project import Project
from ...project.selection import with_exact_names


def _invert(view: Any, name: str) -> None:
    """Turns a limit's seconds into rates, in a shallow copy of its results."""

    def inverse(value: Any) -> Any:
        return (
            list(map(inverse, value))
            if isinstance(value, list)
            else value and float(f"{1 / value:.4g}")
        )

    ends = {"ci_99_a": "ci_99_b", "ci_99_b": "ci_99_a", "q_25": "q_75", "q_75": "q_25"}
    view._results = {name: inverse(view._results[name])}
    view._samples = {name: inverse(view._samples[name])}
    view._stats[name] = view._stats[name] and [
        stats and stats | {new: inverse(stats[old]) for new, old in ends.items() if old in stats}
        for stats in view._stats[name]
    ]


def _describe(replicates: int | None, record: Record) -> str:
    shared = "shared with other commits" if record.shared else "not shared"
    if record.shared and record.shared_for in SHARED_FOR:
        shared += f" since {SHARED_FOR[record.shared_for]}"
    seen = "unknown" if record.resolution is None else f"{record.resolution:.1%}"
    return f"{shared}, replicates: {replicates}, smallest visible change: {seen}"


def by_exact_names(asvs: Callable[..., None], bench: Sequence[str] | None, **flags: Any) -> None:
    asvs(bench=with_exact_names(bench or ()), **flags)


def without_secrets(
    asvs: Callable[..., Iterator[tuple[str, Results]]],
    config: Config,
    machines: Sequence[str],
    env_names: Collection[str] | None,
    commit: str | None = None,
) -> Iterator[tuple[str, Results]]:
    """Yields the files that asv would show. An environment has its name of today."""
    for machine, results in asvs(config, machines, None, commit):
        withholding.withhold(results, Project.of(config))
        if env_names is None or results.env_name in env_names:
            yield machine, results


def print_benchmark(
    asvs: Callable[..., None],
    machine: str,
    results: Any,
    benchmark: Any,
    show_details: bool = False,
) -> None:
    name, params, view = benchmark["name"], benchmark["params"], copy.copy(results)
    every = results.get_result_stats(name, params)
    view._benchmark_params = {name: params}
    stored = columns.read(results, name)
    # asv would take a case that is newer than the file for a failure.
    cases = {case: stored.get(case, Result(math.nan)) for case in itertools.product(*params)}
    view._results = {name: [result.value for result in cases.values()]}
    view._samples = {name: results.get_result_samples(name, params)}
    # asv would print a lost case, which has a cause, as failed.
    view._stats = {name: [stats if stats and "cause" not in stats else None for stats in every]}
    if rate := rate_unit(name):
        _invert(view, name)
    asvs(machine, view, benchmark | {"unit": rate or benchmark["unit"]}, show_details)
    for case, result in cases.items():
        if show_details and result.record and result.spread:
            color_print(
                f"  {case_name(name, case)}: {_describe(result.spread.repeat, result.record)}"
            )
        elif result.cause:
            color_print(f"  {case_name(name, case)}: {result.cause}")
