"""Identifies a test's parameter values, alike in every process and in every checkout."""

import enum
import functools
import hashlib
import inspect
import os
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

SIMPLE = (str, bytes, int, float, complex, type(None))
# Objects may refer to each other in a ring, or to half of a library.
DEEPEST_OBJECT, DEEPEST = 3, 12


def _name(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{value.__qualname__}"


def _array(value: Any) -> str:
    """The `repr` of a large array leaves most of it out."""
    try:
        array = value.__array__()
    except Exception:  # Such as a key of JAX's, or a tensor on a GPU.
        return repr(value)
    data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return f"{array.dtype} {array.shape} {hashlib.sha256(data).hexdigest()}"


def _parts(value: Any) -> list[Any] | None:
    """Returns what a container or a function is made of, or None for any other value."""
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.isfunction(value) and "<" in value.__qualname__:  # Its name does not tell it apart.
        code = value.__code__
        enclosed = inspect.getclosurevars(value).nonlocals
        return [code.co_code, code.co_names, code.co_consts, value.__defaults__, enclosed]
    return None


def _described(value: Any, depth: int = 0, objects_above: int = 0) -> str:
    kind = type(value).__qualname__
    if isinstance(value, str | PurePath):
        return repr(value).replace(os.getcwd(), ".")
    if isinstance(value, (*SIMPLE, enum.Enum)):
        return repr(value)
    if depth > DEEPEST or objects_above > DEEPEST_OBJECT:
        return kind
    parts = _parts(value)
    if parts is not None:
        texts = [_described(part, depth + 1, objects_above) for part in parts]
        if isinstance(value, set | frozenset):  # Its order depends on the process's hash seed.
            texts.sort()
        return f"{kind}({', '.join(texts)})"
    if inspect.ismodule(value):
        return value.__name__
    if inspect.iscode(value):
        return f"{value.co_code!r} {_described(value.co_consts, depth + 1)}"
    if isinstance(getattr(value, "__qualname__", None), str):
        return _name(value)
    if hasattr(value, "__array__"):
        return _array(value)
    if getattr(value, "__dict__", None):
        return f"{kind}({_described(vars(value), depth + 1, objects_above + 1)})"
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _described_or_typed(value: Any) -> str:
    """A value that raises when it is looked at must not keep the suite from being listed."""
    try:
        return _described(value)
    except Exception:
        return _name(type(value))


def digest(values: Mapping[str, Any], case_id: str) -> str:
    """Returns a short digest of the values, or empty text if the id already states them."""
    if all(isinstance(value, SIMPLE) for value in values.values()):
        stated = "-".join(map(str, values.values()))
        if sorted(stated.split("-")) == sorted(case_id.split("-")):
            return ""
    text = repr({name: _described_or_typed(values[name]) for name in sorted(values)})
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
