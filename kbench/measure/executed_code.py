"""Digests of the Python that a case can depend on, one module at a time.

A module is its top-level statements, and the bodies of its functions and methods. No digest has
comments or docstrings. There are three, from the narrowest:

- `reached` has the statements that do more than bind names, the bindings that something uses, and
  the bodies that can have run.
- `executed` has the other bindings too, unless making them runs no code.
- `whole` has every body too.
"""

import ast
import functools
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from ..system.digests import digest
from ..worker.protocol import EVERY_NAME, ModuleUse

# With one of these, a module can reach its bindings without naming them.
INDIRECT = frozenset({"eval", "exec", "globals", "locals", "vars"})
# With one of these, making a binding can call native code unseen.
FOREIGN = frozenset({"ctypes", "cffi"})

Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Code(NamedTuple):
    digest: str
    names: frozenset[str]  # Of the variables that it uses.


class _Statement(NamedTuple):
    """At the top level, without the bodies of its functions."""

    code: _Code
    lines: range = range(0)
    binds: frozenset[str] = frozenset()  # If set, binding these is its purpose.
    is_inert: bool = False  # It runs no code but the interpreter's.


class _Module(NamedTuple):
    statements: list[_Statement]
    bodies: list[tuple[str, _Code]]  # With their functions' qualified names.
    words: frozenset[str]  # Its variables, attributes, imports and strings.


def _code(*nodes: ast.AST) -> _Code:
    parts = (part for node in nodes for part in ast.walk(node))
    variables = (part for part in parts if isinstance(part, ast.Name))
    names = frozenset(name.id for name in variables if not isinstance(name.ctx, ast.Store))
    return _Code(digest(map(ast.dump, nodes)), names)


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node


def _take_bodies(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, _Code]]:
    """Yields the bodies of the outermost functions, and removes them from the tree."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            yield prefix + child.name, _code(*child.body)
            child.body = []
        elif isinstance(child, ast.ClassDef):
            yield from _take_bodies(child, f"{prefix}{child.name}.")
        else:
            yield from _take_bodies(child, prefix)


def _is_a_number(node: ast.expr) -> bool:
    """A power is none, since it could take any time and memory."""
    if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Pow):
        return _is_a_number(node.left) and _is_a_number(node.right)
    if isinstance(node, ast.UnaryOp):
        return _is_a_number(node.operand)
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def _is_a_literal(node: ast.expr | None) -> bool:
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return all(map(_is_a_literal, node.elts))
    if isinstance(node, ast.Dict):
        return all(map(_is_a_literal, [*node.keys, *node.values]))
    return node is not None and (isinstance(node, ast.Constant) or _is_a_number(node))


def _is_inert(statement: ast.stmt) -> bool:
    if isinstance(statement, Function):
        has_calls = any(isinstance(node, ast.Call) for node in ast.walk(statement))
        return not (statement.decorator_list or has_calls)
    return isinstance(statement, ast.Assign) and _is_a_literal(statement.value)


def _assigned(targets: Collection[ast.expr]) -> list[str]:
    """Returns the names, or nothing if it also stores into an attribute or an item."""
    parts = [node for target in targets for node in getattr(target, "elts", [target])]
    names = [node.id for node in parts if isinstance(node, ast.Name)]
    return names if len(names) == len(parts) else []


def _bound(statement: ast.stmt) -> frozenset[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            names = [name]
        case ast.Assign(targets=targets):
            names = _assigned(targets)
        case ast.AnnAssign(target=target):
            names = _assigned([target])
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            names = [alias.asname or alias.name.partition(".")[0] for alias in aliases]
        case _:
            names = []
    # Python itself reads a name such as `__all__`.
    is_special = any(name == "*" or name.startswith("__") for name in names)
    return frozenset(() if is_special else names)


def _statement(node: ast.stmt) -> _Statement:
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
    lines = range(first, (node.end_lineno or first) + 1)
    return _Statement(_code(node), lines, _bound(node), _is_inert(node))


def _words(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=word, ctx=ast.Load()) | ast.Attribute(attr=word):
                yield word
            case ast.alias(name=word) | ast.ImportFrom(module=str(word)):
                yield word
            case ast.Constant(value=str(word)):
                yield word


@functools.lru_cache(4096)
def _parsed(source: bytes) -> _Module:
    try:
        tree = _WithoutDocstrings().visit(ast.parse(source))
    except (SyntaxError, ValueError):  # It may be for a newer Python than this one.
        words = frozenset(re.findall(r"\w+", source.decode(errors="replace")))
        return _Module([_Statement(_Code(digest([source]), words))], [], words)
    words = frozenset(_words(tree))
    bodies = list(_take_bodies(tree))
    return _Module(list(map(_statement, tree.body)), bodies, words)


def words_in(source: bytes) -> frozenset[str]:
    """Returns every name by which the module could reach a binding of another."""
    return _parsed(source).words


def _counting(module: _Module, use: ModuleUse, counts: Callable[[_Statement], bool]) -> list[str]:
    """Returns the digests of the statements that `counts` accepts, and of all that is used.

    A function that such code names counts as entered, since a hook may run it at any time.
    """
    known = {name for name, _ in module.bodies}
    # Code can be renamed, and then there is no telling which function it was.
    has_a_stranger = any("<" not in name for name in use.entered - known)
    from_outside = use.read | {name.partition(".")[0] for name in use.entered}
    named: frozenset[str] = frozenset()
    while True:
        is_all_used = EVERY_NAME in use.read or has_a_stranger or not named.isdisjoint(INDIRECT)
        used = named | from_outside
        counted = [
            statement.code
            for statement in module.statements
            if is_all_used or not statement.binds or statement.binds & used or counts(statement)
        ]
        counted += [
            body
            for name, body in module.bodies
            if has_a_stranger or name in use.entered or name.rpartition(".")[2] in named
        ]
        names = frozenset[str]().union(*(code.names for code in counted))
        if names <= named:
            return [code.digest for code in counted]
        named |= names


@functools.lru_cache(1 << 16)
def executed(source: bytes, use: ModuleUse) -> str:
    module = _parsed(source)
    lists_its_names = any("dir" in statement.code.names for statement in module.statements)
    return digest(
        _counting(module, use, lambda statement: lists_its_names or not statement.is_inert)
    )


@functools.lru_cache(1 << 16)
def reached(source: bytes, use: ModuleUse, calling_lines: frozenset[int]) -> str:
    """Returns "" if nothing counts. `calling_lines` called a function of the build on import."""
    module = _parsed(source)
    if module.words & FOREIGN:
        return executed(source, use)
    counted = _counting(module, use, lambda statement: bool(calling_lines & {*statement.lines}))
    return digest(counted) if counted else ""


def whole(source: bytes, read: frozenset[str]) -> str:
    functions = frozenset(name for name, _ in _parsed(source).bodies)
    return executed(source, ModuleUse(functions, read))
