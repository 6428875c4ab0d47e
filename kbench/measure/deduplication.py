"""Digests that show when two builds cannot differ in a case, so one measurement serves both."""

import ast
import functools
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import KbenchError
from ..system.prefixes import files_in

# The metadata that come from a wheel. An installer adds more, with paths and times in them.
OF_THE_WHEEL = ("METADATA", "WHEEL", "entry_points.txt")

# What a case ran of a build: for each Python file, the first lines of the functions it entered.
ExecutedCode = Mapping[str, frozenset[int]]


def is_on() -> bool:
    switch = os.environ.get("KBENCH_REMEASURE", "")
    if switch not in ("", "0", "1"):
        raise KbenchError(f"KBENCH_REMEASURE is {switch!r}; it must be 0 or 1")
    return switch != "1"


def digest(parts: Iterable[Any]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:20]


@functools.lru_cache(4096)
def _digest_of_contents(path: Path, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digest(path: Path) -> str:
    """Many cases may read one large file, so it is read again only when it has changed."""
    return _digest_of_contents(path, path.stat().st_ctime_ns)


def _contents(build: Path, leave_out: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    for name in sorted(files_in(build)):
        path = build / name
        is_metadata = path.parent.suffix == ".dist-info"
        if "__pycache__" in name or path.suffix in leave_out:
            continue
        if is_metadata and path.name not in OF_THE_WHEEL:
            continue
        content = os.fsencode(os.readlink(path)) if path.is_symlink() else path.read_bytes()
        if is_metadata and path.name == "METADATA":  # The README follows its fields.
            content = content.partition(b"\n\n")[0]
        yield name, hashlib.sha256(content).hexdigest()


def content_digest(build: Path) -> str:
    return digest(_contents(build))


@functools.lru_cache(256)
def all_but_python(build: Path, native: bool) -> str:
    """Of the files that could be read unseen. Shared libraries count only if one is loaded."""
    return digest(_contents(build, [".py"] if native else [".py", ".so"]))


@functools.lru_cache(256)
def brings_dependencies(packages: Path) -> bool:
    """Whether a build has more than the project in it, as when its lock file replaced NumPy."""
    return len(list(packages.glob("*.dist-info"))) > 1


class _WhatRan(ast.NodeTransformer):
    """Drops docstrings, and the functions that cannot have run.

    Their decorators and default arguments stay, since defining them ran those. So does a function
    that the remaining code names: a thread, a hook or a callback may have run it unseen.
    """

    def __init__(self, entered: Collection[int], named: Collection[str]) -> None:
        self._entered, self._named = entered, named

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        if first_line in self._entered or node.name in self._named:
            return self.generic_visit(node)
        calls = [each for each in ast.walk(node.args) if isinstance(each, ast.Call)]
        return [*node.decorator_list, *calls]


@functools.lru_cache(4096)
def _code_that_ran(path: Path, entered: frozenset[int]) -> str:
    source = path.read_bytes()
    named: set[str] = set()
    while True:
        try:
            tree = _WhatRan(entered, named).visit(ast.parse(source))
        except SyntaxError:  # It is for a newer Python than this one.
            return digest([source])
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        if names <= named:
            return digest([ast.dump(tree)])
        named |= names


def executed_code_digest(packages: Path, executed_code: ExecutedCode) -> str:
    """Equal for two builds only if importing and using them ran the same Python."""
    ran = ((name, _code_that_ran(packages / name, x)) for name, x in sorted(executed_code.items()))
    return digest(ran)
