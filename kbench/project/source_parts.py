"""Cuts a module of the suite into parts, each with the names that make it matter to a case.

A part is left out of a case's fingerprint only if it is known not to matter: a comment, another
benchmark, a list of plain parameters, or a definition that nothing names. All else is kept, since
a needless change of fingerprint costs only a break in a graph.
"""

import ast
import dataclasses
import re
from collections.abc import Collection, Iterator

BENCHMARK = re.compile(r"(time|timeraw|mem|peakmem|track|test)_|test|(Time|Track|(Peak)?Mem)[A-Z]")
# What asv and pytest look up in a module, though no code names it.
LOOKED_UP = re.compile(
    r"(?i:setup|teardown)\w*|pytest\w+|__\w+__"
    r"|timer|number|repeat|sample_time|warmup_time|min_run_count|unit"
)
# These choose or describe cases, and change no value.
DESCRIPTIVE = frozenset(
    {"param_names", "skip_params", "pretty_name", "pretty_source", "timeout", "rounds"}
)
# The decorators that list a benchmark's cases, and those that only make a function known.
LISTS_CASES = re.compile(r"(.*\.)?(parametrize|parameterize|option\.(arg|.*range)\w*)\(")
REGISTERS = re.compile(r"(.*\.)?(fixture|register)(\((?!.*autouse).*\))?$")
# Calls that make a list of plain values from plain values.
PLAIN_CALLS = ("range", "list", "tuple", "sorted", "product", "param")

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclasses.dataclass(frozen=True)
class Part:
    """A statement, or the head of a class. It matters once some name of each `needs` is used."""

    text: str
    names: frozenset[str]  # All that it uses, and each string in it.
    imports: frozenset[str]  # Modules, and `module.name` for a name that may be one.
    needs: tuple[frozenset[str], ...] = ()
    is_a_benchmark: bool = False


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node


def _as_member(name: str) -> str:
    """Returns a form of the name that no local variable has, as many are called `params`."""
    return f"->{name}"


def _names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.alias(name=name):
                yield name
            case ast.arg(arg=name):  # It may name a fixture.
                yield name
            case ast.Attribute(attr=name, ctx=ast.Load()) | ast.Constant(value=str(name)):
                yield from (name, _as_member(name))


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            joint = "." if node.module else ""
            yield module
            yield from (f"{module}{joint}{alias.name}" for alias in node.names)


def _part(node: ast.AST, *needs: Collection[str], is_a_benchmark: bool = False) -> Part:
    names, imports = frozenset(_names(node)), frozenset(_imports(node))
    return Part(ast.unparse(node), names, imports, tuple(map(frozenset, needs)), is_a_benchmark)


def _assigned(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        return statement.targets
    return [statement.target] if isinstance(statement, ast.AnnAssign) else []


def _assigned_names(statement: ast.stmt) -> list[str]:
    """Returns none unless the statement does nothing but bind names."""
    targets = [
        name
        for target in _assigned(statement)
        for name in (target.elts if isinstance(target, ast.Tuple) else [target])
    ]
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    return names if len(names) == len(targets) else []


class _Module:
    def __init__(self, tree: ast.Module, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._plain_names: set[str] = set()
        for statement in tree.body:
            if _assigned_names(statement) and self._assigns_plain_values(statement):
                self._plain_names.update(_assigned_names(statement))

    def _is_plain(self, value: ast.AST) -> bool:
        """Whether a case's name states such a value in full, as it does not state a function."""
        match value:
            case ast.Name(id=name):
                return name in self._plain_names
            case ast.Call(func=function, args=arguments, keywords=keywords):
                is_known = ast.unparse(function).rpartition(".")[2] in PLAIN_CALLS
                return is_known and all(map(self._is_plain, [*arguments, *keywords]))
            case ast.Lambda():
                return False
        return all(map(self._is_plain, ast.iter_child_nodes(value)))

    def _assigns_plain_values(self, statement: ast.stmt) -> bool:
        value = getattr(statement, "value", None)
        return value is None or self._is_plain(value)

    def _is_optional(self, name: str, statement: ast.stmt) -> bool:
        """Whether a benchmark's attribute matters only to code that names it."""
        lists_plain_cases = name == "params" and self._assigns_plain_values(statement)
        return lists_plain_cases or name in DESCRIPTIVE or name in self._ignored

    def _drop_plain_cases(self, definition: Definition) -> None:
        def lists_plain_cases(decorator: ast.expr) -> bool:
            if not (isinstance(decorator, ast.Call) and LISTS_CASES.match(ast.unparse(decorator))):
                return False
            return all(map(self._is_plain, [*decorator.args, *decorator.keywords]))

        decorators = definition.decorator_list
        definition.decorator_list = [other for other in decorators if not lists_plain_cases(other)]

    def _of_a_class(self, definition: ast.ClassDef) -> Iterator[Part]:
        members, definition.body = definition.body, []
        names = [getattr(member, "name", "") for member in members]
        has_benchmarks = any(map(BENCHMARK.match, names))
        # A decorator or a metaclass may register it, for code that never names it.
        is_registered = (definition.decorator_list or definition.keywords) and not has_benchmarks
        of_the_class = [] if is_registered else [[definition.name]]
        yield _part(definition, *of_the_class, is_a_benchmark=has_benchmarks)
        values = (
            member.value
            for member in members
            if isinstance(member, ast.Assign | ast.AnnAssign) and member.value
        )
        named_in_its_body = {name for value in values for name in _names(value)}
        for member in members:
            needs = list(of_the_class)
            if isinstance(member, Definition):
                self._drop_plain_cases(member)
                if BENCHMARK.match(member.name) or member.name in self._ignored:
                    needs.append([member.name])
            bound = _assigned_names(member)
            if bound and all(self._is_optional(name, member) for name in bound):
                is_named_here = named_in_its_body.intersection(bound)
                needs.append(bound if is_named_here else list(map(_as_member, bound)))
            yield _part(member, *needs, is_a_benchmark=has_benchmarks)

    def _of_a_function(self, definition: Definition) -> Part:
        decorators = list(map(ast.unparse, definition.decorator_list))
        is_a_benchmark = bool(BENCHMARK.match(definition.name))
        registered = [text for text in decorators if REGISTERS.match(text)]
        if LOOKED_UP.fullmatch(definition.name):
            return _part(definition)
        if decorators and not (is_a_benchmark or registered):
            return _part(definition)
        # `name=` gives a fixture, or a google_benchmark case, another name.
        aliases = re.findall(r"\bname='(.*?)'", " ".join(registered))
        return _part(definition, [definition.name, *aliases], is_a_benchmark=is_a_benchmark)

    def _of_an_import(self, statement: ast.Import | ast.ImportFrom) -> Iterator[Part]:
        """A module of the suite is followed even if nothing uses it, since importing runs it."""
        yield Part("", frozenset(), frozenset(_imports(statement)))
        for alias in list(statement.names):
            statement.names = [alias]
            bound = alias.asname or alias.name.partition(".")[0]
            is_always_used = bound == "*" or LOOKED_UP.fullmatch(bound)
            yield _part(statement) if is_always_used else _part(statement, [bound])

    def _of_an_assignment(self, statement: ast.stmt) -> Part:
        match _assigned(statement):
            case [ast.Attribute(value=ast.Name(id=owner), attr=name)] if BENCHMARK.match(owner):
                optional = [[_as_member(name)]] if self._is_optional(name, statement) else []
                return _part(statement, [owner], *optional, is_a_benchmark=True)
        bound = _assigned_names(statement)
        if not bound or any(map(LOOKED_UP.fullmatch, bound)):
            return _part(statement)
        has_calls = any(isinstance(node, ast.Call) for node in ast.walk(statement))
        may_act = (has_calls or "params" in bound) and not self._assigns_plain_values(statement)
        return _part(statement) if may_act else _part(statement, bound)

    def parts(self, statement: ast.stmt) -> Iterator[Part]:
        if isinstance(statement, Definition):
            self._drop_plain_cases(statement)
        if isinstance(statement, ast.ClassDef):
            yield from self._of_a_class(statement)
        elif isinstance(statement, Definition):
            yield self._of_a_function(statement)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            yield from self._of_an_import(statement)
        else:
            yield self._of_an_assignment(statement)


def parts(source: bytes, ignored: Collection[str] = ()) -> list[Part]:
    """Returns a module's parts in order. `ignored` are members that change no measurement."""
    try:
        tree = _WithoutDocstrings().visit(ast.parse(source))
    except (SyntaxError, ValueError):  # It is for a newer Python than this one.
        return [Part(repr(source), frozenset(), frozenset())]
    module = _Module(tree, ignored)
    return [part for statement in tree.body for part in module.parts(statement)]
