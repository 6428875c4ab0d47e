"""Every workload of workloads.toml, for tools that need them without asv."""

import importlib
import pkgutil
from pathlib import Path

from kbench.harness import Workload, manifest, suite

from . import kernels

MANIFEST = manifest.path_in(__package__)


def workload_types() -> dict[str, type[Workload]]:
    """The description of each op, by its name in the manifest."""
    names = [info.name for info in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")]
    modules = map(importlib.import_module, [*names, f"{__package__}.sparse"])
    return {
        value.op: value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Workload) and hasattr(value, "op")
    }


def load(use: str | None = "kernel", path: Path = MANIFEST) -> list[Workload]:
    """The workloads with that `use` (None: all of them). Raises ManifestError for a mistake."""
    return suite.workloads(workload_types(), path, use)


def by_parameter(use: str) -> dict[str, Workload]:
    """For a benchmark over every op: its workloads, by their values on asv's parameter axis."""
    return {workload.qualified_parameter: workload for workload in load(use)}


load()  # asv imports this module too, so a misspelt op stops a run and is not left out.
