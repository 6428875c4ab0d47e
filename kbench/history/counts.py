"""The shapes of today's workloads, and their FLOP and byte counts with the version of each.

A process of its own reads them, as the suite imports JAX and may belong to another checkout.
"""

import contextlib
import dataclasses
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import KbenchError
from ..model.cases import cause_in
from ..system.processes import Server

TIMEOUT_SECONDS = 300


@dataclasses.dataclass(frozen=True)
class Count:
    benchmark: str
    version: str
    workload: str  # The repr of its parameter, which changes with any of its values.
    flops: int
    bytes_moved: int
    dtype: str


# By benchmark, version and workload: a result of any other cannot find a count.
Counts = dict[tuple[str, str, str], Count]
# By class and workload.
Shapes = dict[tuple[str, str], str]


class Facts(NamedTuple):
    counts: Counts
    shapes: Shapes


def _name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[2]}.{cls.__name__}"


def _counts(cls: Any) -> Iterator[Count]:
    for parameter, workload in cls.workloads.items():
        facts = int(workload.flops()), int(workload.bytes_moved()), workload.arithmetic
        for series in ("time_to_completion", "time_on_device"):
            version = getattr(cls, series).version
            yield Count(f"{_name(cls)}.{series}", version, repr(parameter), *facts)


def _of_suite(folder: Path) -> Facts:
    suite = importlib.import_module("kbench.harness.suite")
    package = suite.bind(folder)
    counts = (count for cls in suite.kernel_benchmarks(package) for count in _counts(cls))
    shapes = {
        (_name(cls), repr(parameter)): ", ".join(
            f"{spec.dtype}{list(spec.shape)}" for spec in workload.arguments()
        )
        for cls in suite.classes(package, object)
        if isinstance(workloads := getattr(cls, "workloads", None), dict)
        for parameter, workload in workloads.items()
        if isinstance(workload, suite.Workload)
    }
    return Facts({(x.benchmark, x.version, x.workload): x for x in counts}, shapes)


def read(benchmark_dir: Path) -> Facts:
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
    with contextlib.closing(Server(sys.executable, variables)) as server:
        reply = server.ask(TIMEOUT_SECONDS, "call", _of_suite, benchmark_dir.resolve())
    if not reply.ok:
        raise KbenchError(f"the suite does not import: {cause_in(reply.value)}")
    return reply.value
