"""Fingerprints of what a benchmark does, for asv's `version`.

asv hashes a benchmark's own text: a comment ends its history, and a changed helper does not.
A fingerprint covers the syntax of a class and of every helper and constant of the suite that it
names, but no comment, docstring or annotation. It is the same on every Python version.
"""

import ast
import functools
import hashlib
import importlib.util
import inspect
import sys
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_COSMETIC_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "simple", "ctx"}


def digest(value: object, length: int = 12) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:length]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _essence(node: Any, names: set[str]) -> Any:
    """A node as nested lists. Adds the names that it reads to `names`."""
    if isinstance(node, list):
        return [_essence(item, names) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Name):
        names.add(node.id)
    fields = [
        (field, _essence(value, names))
        for field, value in ast.iter_fields(node)
        if field not in _COSMETIC_FIELDS and value is not None and value != []
    ]
    return [type(node).__name__, fields]


def syntax(source: str) -> Any:
    return _essence(ast.parse(source), set())


def _bound_names(statement: ast.stmt) -> Iterator[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.AnnAssign(target=ast.Name(id=name)):
            yield name
        case ast.Assign(targets=targets):
            nodes = (node for target in targets for node in ast.walk(target))
            yield from (node.id for node in nodes if isinstance(node, ast.Name))
        case ast.ImportFrom(names=aliases):
            yield from (alias.asname or alias.name for alias in aliases)


@functools.cache
def _definitions(module: str) -> dict[str, ast.stmt]:
    tree = ast.parse(inspect.getsource(sys.modules[module]) + "\n")
    return {name: statement for statement in tree.body for name in _bound_names(statement)}


def _is_followed(module: str, importer: str) -> bool:
    """The suite's own are. A harness is left out: timing.METHOD_VERSION stands for it."""
    suite, *inner = module.split(".")
    return suite == importer.partition(".")[0] and inner[:1] != ["harness"]


def _collect(module: str, name: str, ignore: Callable[[str], bool], found: dict[Any, Any]) -> None:
    statement = _definitions(module).get(name)
    if statement is None or (module, name) in found:
        return
    found[module, name] = None
    if isinstance(statement, ast.ImportFrom):
        relative = "." * statement.level + (statement.module or "")
        source = importlib.util.resolve_name(relative, sys.modules[module].__package__)
        original = next(a.name for a in statement.names if (a.asname or a.name) == name)
        if (submodule := f"{source}.{original}") in sys.modules:
            for member in _definitions(submodule) if _is_followed(submodule, module) else ():
                _collect(submodule, member, ignore, found)
        elif _is_followed(source, module):
            _collect(source, original, ignore, found)
        return
    names: set[str] = set()
    parts: Any = statement
    if isinstance(statement, ast.ClassDef):
        members = [m for m in statement.body if not any(map(ignore, _bound_names(m)))]
        parts = [*statement.bases, *members]
    found[module, name] = _essence(parts, names)
    for used in sorted(names):
        _collect(module, used, ignore, found)


@functools.cache
def _refactorings(package: str) -> dict[str, str]:
    """From the suite's versions.toml: fingerprints that go on under an earlier one."""
    folders = getattr(sys.modules[package], "__path__", ())
    paths = [path for folder in folders if (path := Path(folder, "versions.toml")).exists()]
    return tomllib.loads(paths[0].read_text("utf-8")) if paths else {}


def fingerprint(
    cls: type, ignore: Callable[[str], bool] = lambda member: False, series: str = ""
) -> str:
    """Of a module-level class, without the members whose names `ignore` accepts."""
    if cls.__qualname__ not in _definitions(cls.__module__):
        raise TypeError(f"{cls.__qualname__} must be defined at the top level of its module")
    found: dict[Any, Any] = {}
    _collect(cls.__module__, cls.__qualname__, ignore, found)
    own = digest(sorted(repr(essence) for essence in found.values() if essence is not None))
    earlier = _refactorings(cls.__module__.partition(".")[0])
    return earlier.get(f"{own} {series}") or earlier.get(own, own)
