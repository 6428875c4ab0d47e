"""Every workload of workloads.toml, for tools that need them without asv."""

import importlib
import pkgutil
from pathlib import Path

from kbench.harness import Workload, manifest
from kbench.harness.errors import ManifestError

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
    types = workload_types()
    sections = {op: file for file in manifest.files(path) for op in manifest.read(file)}
    if not sections:
        raise ManifestError(f"{path.name}: there are no workloads in it")
    for op, file in sections.items():
        if op not in types:
            raise ManifestError(f"{file.name}: {manifest.unknown('op', op, types)}")
    every = [entry for op in sections for entry in manifest.entries(types[op], path)]
    return [workload for workload in every if use in (None, workload.use)]


def by_parameter(use: str) -> dict[str, Workload]:
    """For a benchmark over every op: its workloads, by their values on asv's parameter axis."""
    return {workload.qualified_parameter: workload for workload in load(use)}


load()  # asv imports this module too, so a misspelt op stops a run and is not left out.
