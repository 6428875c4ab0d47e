"""The version under which a benchmark's results are stored, and a fingerprint of its code.

A suite states its versions in versions.toml. A class that is not listed there is versioned by its
fingerprint, so that its results are never compared across an edit.

A fingerprint covers the syntax tree of a class, and of every helper and constant of the suite that
it uses. It leaves out comments, docstrings and annotations, and is the same on every Python.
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

from .errors import ManifestError

FILE = "versions.toml"
FINGERPRINT_LENGTH = 12
_COSMETIC_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "simple", "ctx"}


def digest(value: object, length: int = FINGERPRINT_LENGTH) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:length]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _essence(node: Any, names: set[str]) -> Any:
    """A syntax tree as nested lists, without cosmetic fields. Adds the names used to `names`."""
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
    """Whether the module belongs to the suite. timing.METHOD_VERSION covers a suite's harness."""
    suite, *inner = module.split(".")
    return suite == importer.partition(".")[0] and inner[:1] != ["harness"]


def _collect(
    module: str, name: str, ignore: Callable[[str], bool], essences: dict[Any, Any]
) -> None:
    statement = _definitions(module).get(name)
    if statement is None or (module, name) in essences:
        return
    essences[module, name] = None
    if isinstance(statement, ast.ImportFrom):
        relative = "." * statement.level + (statement.module or "")
        source = importlib.util.resolve_name(relative, sys.modules[module].__package__)
        original = next(a.name for a in statement.names if (a.asname or a.name) == name)
        if (submodule := f"{source}.{original}") in sys.modules:
            for member in _definitions(submodule) if _is_followed(submodule, module) else ():
                _collect(submodule, member, ignore, essences)
        elif _is_followed(source, module):
            _collect(source, original, ignore, essences)
        return
    names: set[str] = set()
    parts: Any = statement
    if isinstance(statement, ast.ClassDef):
        members = [m for m in statement.body if not any(map(ignore, _bound_names(m)))]
        parts = [*statement.bases, *members]
    essences[module, name] = _essence(parts, names)
    for used in sorted(names):
        _collect(module, used, ignore, essences)


def fingerprint(cls: type, ignore: Callable[[str], bool] = lambda member: False) -> str:
    """A hash of a module-level class's code, without the members whose names `ignore` accepts."""
    if cls.__qualname__ not in _definitions(cls.__module__):
        raise TypeError(f"{cls.__qualname__} must be defined at the top level of its module")
    essences: dict[Any, Any] = {}
    _collect(cls.__module__, cls.__qualname__, ignore, essences)
    return digest(sorted(repr(essence) for essence in essences.values() if essence is not None))


def _is_entry(entry: Any) -> bool:
    stated = entry.get("version") if isinstance(entry, dict) else entry
    versions = stated.values() if isinstance(stated, dict) else [stated]
    return all(isinstance(version, str) and version for version in versions)


@functools.cache
def entries(package: str) -> dict[str, Any]:
    """The contents of a suite's versions.toml, which may be missing."""
    folders = getattr(sys.modules[package], "__path__", ())
    paths = [Path(folder, FILE) for folder in folders if Path(folder, FILE).exists()]
    try:
        document = tomllib.loads(paths[0].read_text("utf-8-sig")) if paths else {}
    except ValueError as error:
        raise ManifestError(f"{FILE}: {error}") from None
    for name, entry in document.items():
        if not _is_entry(entry):
            raise ManifestError(f'{FILE}: ["{name}"] needs a version in quotes, such as "2"')
    return document


def confirmed(cls: type, name: str, ignore: Callable[[str], bool]) -> str:
    """Returns the class's fingerprint, or "" if its version was stated for other code."""
    entry = entries(cls.__module__.partition(".")[0]).get(name)
    if entry is None:  # Its version follows from its code.
        return fingerprint(cls, ignore)
    stated = entry.get("code", "") if isinstance(entry, dict) else ""
    return stated if stated and stated == fingerprint(cls, ignore) else ""


def version(cls: type, name: str, ignore: Callable[[str], bool], series: str = "") -> str:
    """The version that versions.toml states for `name`, or else the fingerprint of `cls`.

    An entry has one version, or one for each series. In place of a name, a line of the form
    `"fingerprint" = "version"` states the version of whichever class has that fingerprint.
    """
    listed = entries(cls.__module__.partition(".")[0])
    entry = listed.get(name)
    stated = entry["version"] if isinstance(entry, dict) else entry
    if stated := stated.get(series) if isinstance(stated, dict) else stated:
        return str(stated)
    code = fingerprint(cls, ignore)
    return str(listed.get(f"{code} {series}") or listed.get(code, code))
