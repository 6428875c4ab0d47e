"""Reads the shapes and the work of a suite's workloads, which takes importing JAX."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..model.roofline import Count, Facts


def _name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[2]}.{cls.__name__}"


def _counts(cls: Any) -> Iterator[Count]:
    for parameter, workload in cls.workloads.items():
        facts = int(workload.flops()), int(workload.bytes_moved()), workload.arithmetic
        for series in ("time_to_completion", "time_on_device"):
            version = getattr(cls, series).version
            yield Count(f"{_name(cls)}.{series}", version, repr(parameter), *facts)


def of_suite(folder: Path) -> Facts:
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
