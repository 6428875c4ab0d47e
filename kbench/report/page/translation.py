"""Turns a few plain Python functions into JavaScript, so that the page's rules are written once.

The page compares any two commits, which is too many pairs to work out beforehand. Only what those
functions use is known here, and anything else is an error. Names become camelCase.
"""

import ast
import inspect
import json
import re
from collections.abc import Sequence
from typing import Any

from ... import units
from ...stats import estimates

OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Mod: "%", ast.Pow: "**"},
    **{ast.Eq: "===", ast.Lt: "<", ast.GtE: ">=", ast.Is: "==", ast.And: "&&", ast.Or: "||"},
}
NAMES = {
    "abs": "Math.abs",
    "max": "Math.max",
    "math.sqrt": "Math.sqrt",
    "math.isinf": "(value => Math.abs(value) === Infinity)",
    "new": "next",  # JavaScript reserves it.
    "strip": "trim",
}


def _name(name: str) -> str:
    if name in NAMES or name.isupper():
        return NAMES.get(name, name)
    return re.sub(r"_(.)", lambda letter: letter[1].upper(), name)


def _listed(nodes: Sequence[ast.expr]) -> str:
    return ", ".join(map(_expression, nodes))


def _expression(node: ast.AST) -> str:
    match node:
        case ast.Constant(value):
            return json.dumps(value)
        case ast.Name(name):
            return _name(name)
        case ast.Attribute() if ast.unparse(node) in NAMES:
            return NAMES[ast.unparse(node)]
        case ast.Attribute(owner, name):
            return f"{_expression(owner)}.{_name(name)}"
        case ast.Tuple(items):
            return f"[{_listed(items)}]"
        case ast.Starred(items):
            return f"...{_expression(items)}"
        case ast.Call(function, arguments, []):
            return f"{_expression(function)}({_listed(arguments)})"
        case ast.Compare(item, [ast.NotIn()], [collection]):
            return f"!{_expression(collection)}.includes({_expression(item)})"
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            return f"({_expression(left)} {OPERATORS[type(operator)]} {_expression(right)})"
        case ast.BoolOp(joint, operands):
            return "({})".format(f" {OPERATORS[type(joint)]} ".join(map(_expression, operands)))
        case ast.IfExp(test, then, otherwise):
            return f"({_expression(test)} ? {_expression(then)} : {_expression(otherwise)})"
        case ast.ListComp(item, [ast.comprehension(variable, collection, [])]):
            return f"{_expression(collection)}.map({_expression(variable)} => {_expression(item)})"
        case ast.JoinedStr(parts):
            return f"[{_listed(parts)}].join('')"
        case ast.FormattedValue(inner, -1, None):
            return _expression(inner)
    raise NotImplementedError(f"the page cannot run `{ast.unparse(node)}`")


def _statement(node: ast.stmt) -> str:
    match node:
        case ast.Expr(ast.Constant()):  # A docstring.
            return ""
        case ast.Assign([target], value):
            return f"const {_expression(target)} = {_expression(value)};"
        case ast.Return(ast.expr() as value):
            return f"return {_expression(value)};"
        case ast.If(test, body, []):
            return f"if ({_expression(test)}) {_block(body)}"
        case ast.For(target, collection, body, []):
            return f"for (const {_expression(target)} of {_expression(collection)}) {_block(body)}"
        case ast.FunctionDef(name, arguments, body):
            # A missing argument is undefined, which serves as None and as False.
            parameters = [_name(parameter.arg) for parameter in arguments.args]
            if arguments.vararg:
                parameters.append(f"...{_name(arguments.vararg.arg)}")
            return f"function {_name(name)}({', '.join(parameters)}) {_block(body)}"
    raise NotImplementedError(f"the page cannot run `{ast.unparse(node)}`")


def _block(body: Sequence[ast.stmt]) -> str:
    return f"{{ {' '.join(map(_statement, body))} }}"


def shared_rules() -> str:
    """Returns the script that rounds a figure and finds a ratio's error, as Python does."""
    functions: list[Any] = [*units.FOR_THE_PAGE, *estimates.FOR_THE_PAGE]
    definitions = (ast.parse(inspect.getsource(function)).body[0] for function in functions)
    return "\n".join([f"const SCALES = {json.dumps(units.SCALES)};", *map(_statement, definitions)])
