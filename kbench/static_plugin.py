"""The second plugin of asv.static.conf.json: its environments run the static series alone."""

import functools
import math
import os
from typing import Any

import asv.runner
from asv.benchmarks import Benchmarks

from .plugin import Original, wrap


def _discover_static(discover: Original, *args: Any) -> list[dict[str, Any]]:
    return [benchmark for benchmark in discover(*args) if "compiler" in benchmark]


def _run_case(run: Original, benchmark: Any, spawner: Any, *args: Any, **options: Any) -> Any:
    """The other compiler's cases would skip, but at a fork each."""
    if benchmark["compiler"] == (os.environ | spawner.env.env_vars).get("KBENCH_STATIC"):
        return run(benchmark, spawner, *args, **options)
    reason = "asv: skipped: its compiler is in another environment"
    return asv.runner.BenchmarkResult([math.nan], [None], [None], 0, reason, None)


@functools.cache
def setup() -> None:
    wrap(Benchmarks, "_disc_benchmarks", _discover_static)
    wrap(asv.runner, "_run_benchmark_single_param", _run_case)
