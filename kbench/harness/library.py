"""The kernellib of the commit under test, which may lack an op or not import at all."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from .errors import MeasurementError, Skip

OLDEST_JAX = (0, 10, 2)


@functools.cache
def imported() -> ModuleType | Exception:
    """On first use, so that a case that never asks is known to be the same at every commit."""
    if jax.__version_info__ < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        return Skip(f"kernellib needs JAX {oldest} or newer, and this is {jax.__version__}")
    try:
        import kernellib
    except Exception as error:  # Fails kernellib's cases, and leaves JAX's own to run.
        return error
    environment = os.environ.get("ASV_ENV_DIR")
    found = Path(kernellib.__file__).resolve()
    if environment and not found.is_relative_to(Path(environment).resolve()):
        return MeasurementError(f"kernellib came from {found}, not from the commit under test")
    return kernellib


def require_kernellib() -> ModuleType:
    if isinstance(found := imported(), Exception):
        raise found
    return found


class _Library:
    """Stands for `import kernellib as kl`. A name that the commit lacks skips the case."""

    def __init__(self, module: Callable[[], ModuleType]) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        module = self._module()
        if not hasattr(module, name):
            raise Skip(f"this commit has no {module.__name__}.{name}")
        found = getattr(module, name)
        value = _Library(lambda: found) if isinstance(found, ModuleType) else found
        setattr(self, name, value)
        return value


kl: Any = _Library(require_kernellib)


def newer_options(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Those that are neither None nor False. One that the commit lacks skips the case."""
    given = {name: x for name, x in options.items() if x is not None and x is not False}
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
    except NotImplementedError as error:  # asv would take it for a skip.
        raise MeasurementError(f"not implemented: {error}") from error
    except ValueError as error:
        if isinstance(error, getattr(sys.modules.get("kernellib"), "UnsupportedError", ())):
            raise Skip(str(error)) from error
        raise
