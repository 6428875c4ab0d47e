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


def _shapes(workload: Any) -> str:
    names = dict(enumerate(workload.argument_names(), 1))
    return ", ".join(
        f"{names.get(number, f'argument {number}')}: {spec.dtype}{list(spec.shape)}"
        for number, spec in enumerate(workload.arguments(), 1)
    )


def of_suite(folder: Path) -> Facts:
    suite = importlib.import_module("kbench.harness.suite")
    package = suite.bind(folder)
    counts = {
        (count.benchmark, count.version, count.workload): count
        for cls in suite.kernel_benchmarks(package)
        for count in _counts(cls)
    }
    shapes = {}
    for cls in suite.classes(package, object):
        workloads = getattr(cls, "workloads", None)
        if not isinstance(workloads, dict):
            continue
        for parameter, workload in workloads.items():
            if isinstance(workload, suite.Workload):
                shapes[_name(cls), repr(parameter)] = _shapes(workload)
    return Facts(counts, shapes)
