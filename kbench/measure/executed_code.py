"""Digests that show when two builds cannot differ in a case, so one measurement serves both."""

import ast
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..system.digests import digest, installed_contents
from ..worker.protocol import ExecutedCode


@functools.lru_cache(256)
def all_but_python(build: Path, native: bool) -> str:
    """Of the files that could be read unseen. Shared libraries count only if one is loaded."""
    return digest(installed_contents(build, [".py"] if native else [".py", ".so"]))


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
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        if first_line in self._entered or node.name in self._named:
            return self.generic_visit(node)
        calls = [part for part in ast.walk(node.args) if isinstance(part, ast.Call)]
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
    """Returns a digest that two builds share only if using them ran the same Python."""
    ran = (
        (name, _code_that_ran(packages / name, lines))
        for name, lines in sorted(executed_code.items())
    )
    return digest(ran)
