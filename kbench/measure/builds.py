"""What is measured against what, and when two builds cannot differ in a case."""

import ast
import dataclasses
import functools
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import KbenchError

# What a case ran of a build: for each Python file, the first lines of the functions it entered.
Footprint = Mapping[str, frozenset[int]]


@dataclasses.dataclass(frozen=True, eq=False)
class Side:
    """One commit in one environment. Commits whose installed files are equal have one `build`."""

    title: str
    python: str
    variables: Mapping[str, str]
    commit: str = ""
    build: Path | None = None  # None: whatever the environment holds.
    withheld: tuple[str, ...] = ()  # Packages that may not be imported.

    @functools.cached_property
    def runtime(self) -> str:
        """Sides that differ in this share no interpreter and no result."""
        return digest([self.python, *sorted(self.variables.items())])

    def without_project(self) -> "Side":
        names = (path.name.partition(".")[0] for path in self.build.iterdir()) if self.build else ()
        withheld = tuple(sorted(filter(str.isidentifier, names)))
        return dataclasses.replace(self, build=None, withheld=withheld)


def sharing_is_on() -> bool:
    switch = os.environ.get("KBENCH_REMEASURE", "")
    if switch not in ("", "0", "1"):
        raise KbenchError(f"KBENCH_REMEASURE is {switch!r}; it must be 0 or 1")
    return switch != "1"


def digest(parts: Iterable[Any]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:20]


def _contents(build: Path, leave_out: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    for path in sorted(build.rglob("*")):
        name = path.relative_to(build)
        if path.is_file() and "__pycache__" not in name.parts and path.suffix not in leave_out:
            content = path.read_bytes()
            if name.parts[0].endswith(".dist-info"):
                if path.name in ("RECORD", "direct_url.json"):  # They say where the wheel was.
                    continue
                if path.name == "METADATA":  # The README follows its fields.
                    content = content.partition(b"\n\n")[0]
            yield str(name), hashlib.sha256(content).hexdigest()


def content_digest(build: Path) -> str:
    return digest(_contents(build))


@functools.lru_cache(256)
def all_but_python(build: Path, native: bool) -> str:
    """Any of these files can be read unseen. A shared library counts if `native` code is loaded."""
    return digest(_contents(build, [".py"] if native else [".py", ".so"]))


class _WhatRan(ast.NodeTransformer):
    """Drops docstrings, and all of a function that cannot have run but what defining it runs.

    One that the remaining code names stays: a thread, a hook or a callback may run it unseen.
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


def footprint_digest(build: Path, footprint: Footprint) -> str:
    """Equal for two builds only if importing and using them ran the same Python."""
    ran = ((name, _code_that_ran(build / name, lines)) for name, lines in sorted(footprint.items()))
    return digest(ran)
