"""Identifies a compiled call by its lowered program, and by the Python that ran to make it."""

import contextlib
import os
import sys
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from types import CodeType

from ..system.digests import digest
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


def named_outside(entered: Collection[CodeType], packages: Path | None) -> frozenset[str]:
    """Returns the names and attributes that other code has used, such as the suite's."""
    others = (code for code in entered if not code.co_filename.startswith(f"{packages}{os.sep}"))
    return frozenset(name for code in others for name in code.co_names)


def _loaded_libraries(packages: Path) -> frozenset[str] | None:
    """Returns the build's loaded libraries, or None where the system does not say."""
    try:
        mapped = Path("/proc/self/maps").read_bytes()
    except OSError:
        return None
    # The system resolves any link in a path, so only its end is compared.
    names = (str(path.relative_to(packages)) for path in packages.rglob("*.so"))
    return frozenset(name for name in names if os.fsencode(f"{os.sep}{name}\n") in mapped)


def program(text: str, packages: Path | None) -> LoweredProgram | None:
    """Returns None for a program that calls back into Python, which could run any of the build."""
    text = text.replace(str(packages), "")
    if "callback" in text:
        return None
    return LoweredProgram(digest([text]), _loaded_libraries(packages) if packages else None)


def state_of_the_process() -> set[tuple[str, str]]:
    """Returns the settings through which one call's code can change the speed of another's."""
    jax = sys.modules.get("jax")
    settings = {
        **os.environ,
        **(jax.config.values if jax else {}),
        "cores": sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else [],
        "niceness": os.nice(0),
        "threads": threading.active_count(),
        "switch interval": sys.getswitchinterval(),
    }
    return {(name, repr(value)) for name, value in settings.items()}
