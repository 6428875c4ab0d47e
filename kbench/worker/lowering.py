"""Identifies a compiled call by its lowered program, and by the Python that ran to make it."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import CodeType

from .protocol import ExecutedCode, LoweredProgram


@contextlib.contextmanager
def entered_code() -> Iterator[set[CodeType]]:
    """Yields a set, which gains each function and module that this thread enters meanwhile."""
    entered: set[CodeType] = set()
    sys.settrace(lambda frame, *_: entered.add(frame.f_code))
    try:
        yield entered
    finally:
        sys.settrace(None)


def of_the_build(entered: Collection[CodeType], packages: Path | None) -> ExecutedCode:
    first_lines: dict[str, set[int]] = {}
    folder = f"{packages}{os.sep}"
    for code in entered:
        if not code.co_filename.startswith(folder):
            continue
        lines = first_lines.setdefault(code.co_filename.removeprefix(folder), set())
        if code.co_name != "<module>":
            lines.add(code.co_firstlineno)
    return {name: frozenset(lines) for name, lines in first_lines.items()}


def _may_have_loaded_native_code(packages: Path | None) -> bool:
    with contextlib.suppress(OSError):
        return os.fsencode(packages or "") in Path("/proc/self/maps").read_bytes()
    return True


def program(text: str, packages: Path | None) -> LoweredProgram | None:
    """Returns None for a program that calls back into Python, which could run any of the build."""
    text = text.replace(str(packages), "")
    if "callback" in text:
        return None
    digest = hashlib.sha256(text.encode()).hexdigest()
    return LoweredProgram(digest, _may_have_loaded_native_code(packages))
