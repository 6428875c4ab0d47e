"""The library's ops, found from their folders. Tests and docs read this and keep no list."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import jax

import kernellib
from kernellib.backends.explain import kernel_equations
from kernellib.backends.selection import Implementation

_ROOT = Path(__file__).parent


@dataclasses.dataclass(frozen=True)
class OpFolder:
    """A folder that has an `api.py`, and one module for each implementation."""

    package: str
    implementations: tuple[str, ...]
    functions: dict[str, Callable[..., Any]]  # The exported ones, by their names in kernellib.


def _exports() -> dict[str, Any]:
    return {
        prefix + name: getattr(module, name)
        for prefix, module in (("", kernellib), ("sparse.", kernellib.sparse))
        for name in vars(module)["__all__"]
    }


def _read(folder: Path) -> OpFolder:
    package = ".".join(folder.relative_to(_ROOT.parent).parts)
    implementations = (x for x in get_args(Implementation) if (folder / f"{x}.py").exists())
    functions = {
        name: value
        for name, value in _exports().items()
        if getattr(value, "__module__", "").startswith(f"{package}.")
        and not isinstance(value, type)
    }
    return OpFolder(package, tuple(implementations), functions)


OPS = {api.parent.name: _read(api.parent) for api in sorted(_ROOT.rglob("api.py"))}


def ops_called_by(function: Callable[..., Any], *args: Any) -> set[str]:
    """The keys in `OPS` of the ops that `function(*args)` calls. It is traced, and not run."""
    equations = kernel_equations(jax.make_jaxpr(function)(*args).jaxpr)
    packages = {equation.params["call"].op.package for equation in equations}
    return {name for name, op in OPS.items() if op.package in packages}


def implementations_for(function: Callable[..., Any], *args: Any) -> set[str]:
    """The implementations that every op in `function(*args)` has. One may still decline a call."""
    called = [OPS[name] for name in ops_called_by(function, *args)]
    return {x for x in get_args(Implementation) if all(x in op.implementations for op in called)}
