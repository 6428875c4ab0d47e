"""Loads a suite by its folder, for the tools that need its workloads without asv."""

import importlib
import importlib.machinery
import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any

from . import manifest
from .errors import ManifestError
from .kernel_benchmark import KernelBenchmark
from .workload import Workload


def nearest() -> Path:
    """asv's usual folder here or above, or else the installed one."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / manifest.USUAL_SUITE / manifest.NAME).is_file():
            return folder / manifest.USUAL_SUITE
    try:
        return manifest.path_in().parent
    except ModuleNotFoundError:
        raise ManifestError(f"there is no {manifest.USUAL_SUITE}/{manifest.NAME} here") from None


def bind(folder: Path) -> str:
    """Gives the folder's name to its package, as asv does, and returns that name."""
    name, folder = folder.name, folder.resolve()
    if name not in sys.modules:
        spec = importlib.machinery.PathFinder.find_spec(name, [str(folder.parent)])
        if spec is None:
            raise ManifestError(f"there is no folder {folder}")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        if spec.loader:
            spec.loader.exec_module(module)
    return name


def classes(package: str, base: type) -> list[Any]:
    """Returns the subclasses of `base` that a module defines, or a package and its modules."""
    top = importlib.import_module(package)
    below = pkgutil.walk_packages(getattr(top, "__path__", ()), f"{package}.")
    modules = [top, *(importlib.import_module(entry.name) for entry in below)]
    return [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, base)
        if value.__module__ == module.__name__
    ]


def kernel_benchmarks(package: str) -> list[type[KernelBenchmark]]:
    return [cls for cls in classes(package, KernelBenchmark) if hasattr(cls, "workloads")]


def workload_types(package: str) -> dict[str, type[Workload]]:
    """The description of each op, by its name in the manifest."""
    return {cls.op: cls for cls in classes(package, Workload) if hasattr(cls, "op")}


def workloads(types: dict[str, type[Workload]], path: Path, use: str | None) -> list[Workload]:
    """The workloads with that `use` (None: all of them). Raises ManifestError for a mistake."""
    sections = {op: file for file in manifest.files(path) for op in manifest.read(file)}
    if not sections:
        raise ManifestError(f"{path.name}: there are no workloads in it")
    for op, file in sections.items():
        if op not in types:
            raise ManifestError(f"{file.name}: {manifest.unknown('op', op, types)}")
    every = [entry for op in sections for entry in manifest.entries(types[op], path)]
    return [workload for workload in every if use in (None, workload.use)]
