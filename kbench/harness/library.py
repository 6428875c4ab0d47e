"""The library of the commit under test, which may lack a name or not import at all."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from types import ModuleType
from typing import Any

import jax

from .errors import MeasurementError, Skip

_packages: set[str] = set()


def _oldest_jax(package: str) -> str:
    """Returns the oldest JAX that the package allows."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires(package) or ():
            if match := re.fullmatch(r"jax\b[^;\w-][^;]*?(?<=>=)([\d.]+)[^;]*", requirement):
                return match[1]
    return "0"


@functools.cache
def imported(package: str) -> ModuleType | Exception:
    """On first use, so that a case that never asks is known to be the same at every commit."""
    oldest = _oldest_jax(package)
    if jax.__version_info__ < tuple(map(int, oldest.split("."))):
        return Skip(f"{package} needs JAX {oldest} or newer, and this is {jax.__version__}")
    try:
        return importlib.import_module(package)
    except Exception as error:  # Fails the library's cases, and leaves JAX's own to run.
        return error


def import_libraries() -> None:
    for package in _packages:
        imported(package)


def require(package: str) -> ModuleType:
    if isinstance(module := imported(package), Exception):
        raise module
    return module


class _Library:
    def __init__(self, module: Callable[[], ModuleType]) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        module = self._module()
        if not hasattr(module, name):
            raise Skip(f"this commit has no {module.__name__}.{name}")
        member = getattr(module, name)
        value = _Library(lambda: member) if isinstance(member, ModuleType) else member
        setattr(self, name, value)
        return value


def lazy_import(package: str) -> Any:
    """Stands for `import package`, at the commit under test.

    A name that the commit lacks skips the case, and so does the package's own `UnsupportedError`.
    """
    _packages.add(package)
    return _Library(functools.partial(require, package))


def newer_options(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Those that are neither None nor False. One that the commit lacks skips the case."""
    given = {
        name: value for name, value in options.items() if value is not None and value is not False
    }
    for name in given:
        if name not in inspect.signature(function).parameters:
            raise Skip(f"this commit's {function.__name__} has no {name}")
    return given


@contextlib.contextmanager
def skipping_unsupported() -> Iterator[None]:
    """Turns an implementation's refusal into a skip, and JAX's refusals into failures."""
    try:
        yield
    except Skip:
        raise
    except Exception as error:
        refusals = tuple(
            getattr(sys.modules.get(name), "UnsupportedError", ()) for name in _packages
        )
        if isinstance(error, refusals):
            raise Skip(str(error)) from error
        if isinstance(error, NotImplementedError):  # asv would take it for a skip.
            raise MeasurementError(f"not implemented: {error}") from error
        raise
