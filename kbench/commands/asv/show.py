"""One benchmark in `asv show`, with its causes of failure and, with --details, its records."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

from asv_runner.console import color_print

from ...history.store import reading
from ...model.cases import case_name
from ...model.results import Record
from ...model.roofline import rate_unit


def _invert(view: Any, name: str) -> None:
    """Turns a limit's seconds into rates, in a shallow copy of its results."""

    def inverse(x: Any) -> Any:
        return list(map(inverse, x)) if isinstance(x, list) else x and float(f"{1 / x:.4g}")

    ends = {"ci_99_a": "ci_99_b", "ci_99_b": "ci_99_a", "q_25": "q_75", "q_75": "q_25"}
    view._results = {name: inverse(view._results[name])}
    view._samples = {name: inverse(view._samples[name])}
    view._stats[name] = view._stats[name] and [
        each and each | {new: inverse(each[old]) for new, old in ends.items() if old in each}
        for each in view._stats[name]
    ]


def _describe(replicates: int, record: Record) -> str:
    shared = "shared with other commits" if record.shared else "not shared"
    seen = "unknown" if record.resolution is None else f"{record.resolution:.1%}"
    return f"{shared}, replicates: {replicates}, smallest visible change: {seen}"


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
    view._results = {name: reading.values(results, name, params)}
    view._samples = {name: results.get_result_samples(name, params)}
    # asv would print a lost case, which has a cause, as failed.
    view._stats = {name: [stats if stats and "cause" not in stats else None for stats in every]}
    if rate := rate_unit(name):
        _invert(view, name)
    asvs(machine, view, benchmark | {"unit": rate or benchmark["unit"]}, show_details)
    for case, stats in zip(itertools.product(*params), every, strict=True):
        if show_details and (record := Record.of(stats)):
            color_print(f"  {case_name(name, case)}: {_describe(stats['repeat'], record)}")
        elif stats and "cause" in stats:
            color_print(f"  {case_name(name, case)}: {stats['cause']}")
