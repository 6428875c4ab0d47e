"""A digest of the Python that a compiled call can depend on.

Importing a library runs the top level of all its modules, so every case has run some of every op.
What cannot have had an effect is left out: docstrings, functions that were not entered, and plain
constants that nothing which ran has named. All else counts, wherever it is.
"""

import ast
import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..system.digests import digest
from ..worker.protocol import ExecutedCode

# A module that uses one of these can reach its constants without naming them.
INDIRECT = frozenset({"eval", "exec", "globals", "locals", "vars"})


class _Statement(NamedTuple):
    """At the top level of a module."""

    text: str
    names: frozenset[str]  # All that it could refer to.
    constants: frozenset[str] = frozenset()  # If set, binding these is all that it does.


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


def _without_idle_functions(source: bytes, entered: Collection[int]) -> Sequence[ast.AST]:
    named: set[str] = set()
    while True:
        module: ast.Module = _WhatRan(entered, named).visit(ast.parse(source))
        names = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
        if names <= named:
            return module.body
        named |= names


def _is_a_number(node: ast.expr) -> bool:
    """A power is none, since it could take any time and memory."""
    if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Pow):
        return _is_a_number(node.left) and _is_a_number(node.right)
    if isinstance(node, ast.UnaryOp):
        return _is_a_number(node.operand)
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def _is_plain(node: ast.expr | None) -> bool:
    """Returns whether evaluating it runs no code but the interpreter's."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return all(map(_is_plain, node.elts))
    if isinstance(node, ast.Dict):
        return all(map(_is_plain, [*node.keys, *node.values]))
    return node is not None and (isinstance(node, ast.Constant) or _is_a_number(node))


def _constants(statement: ast.AST) -> frozenset[str]:
    """Returns the names that it binds to plain values, if it does nothing else."""
    if not (isinstance(statement, ast.Assign) and _is_plain(statement.value)):
        return frozenset()
    names = set()
    for target in statement.targets:
        for part in target.elts if isinstance(target, ast.Tuple) else [target]:
            # Python itself reads a name such as `__all__`.
            if not isinstance(part, ast.Name) or part.id.startswith("__"):
                return frozenset()
            names.add(part.id)
    return frozenset(names)


def _names(statement: ast.AST) -> Iterator[str]:
    """A string counts too, since `getattr` takes one."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.alias) and node.asname:
            yield node.name
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


@functools.lru_cache(4096)
def _statements(source: bytes, entered: frozenset[int]) -> list[_Statement]:
    try:
        body = _without_idle_functions(source, entered)
    except SyntaxError:  # It is for a newer Python than this one.
        words = re.findall(r"\w+", source.decode(errors="replace"))
        return [_Statement(digest([source]), frozenset(words))]
    statements = [
        _Statement(ast.dump(node), frozenset(_names(node)), _constants(node)) for node in body
    ]
    if any(statement.names & INDIRECT for statement in statements):
        return [statement._replace(constants=frozenset()) for statement in statements]
    return statements


def _named(modules: Mapping[str, Sequence[_Statement]], outside: Collection[str]) -> set[str]:
    """Returns the names that the code which ran refers to, in any module."""
    named = set(outside)
    waiting = [statement for statements in modules.values() for statement in statements]
    while counting := [statement for statement in waiting if _counts(statement, named)]:
        waiting = [statement for statement in waiting if not _counts(statement, named)]
        named.update(*(statement.names for statement in counting))
    return named


def _counts(statement: _Statement, named: Collection[str]) -> bool:
    return not statement.constants or any(name in named for name in statement.constants)


def executed_code_digest(
    packages: Path, executed_code: ExecutedCode, named_outside: Collection[str] = ()
) -> str:
    """Returns a digest that two builds share only if using them ran the same Python."""
    modules = {
        name: _statements((packages / name).read_bytes(), entered)
        for name, entered in sorted(executed_code.items())
    }
    named = _named(modules, named_outside)
    return digest(
        (name, [statement.text for statement in statements if _counts(statement, named)])
        for name, statements in modules.items()
    )
