"""Notes the files that a benchmark opens.

An audit hook slows down `id` and other hot calls, and cannot be removed. So only a process that
times nothing may watch.
"""

import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .imports import module_files

WRITING = os.O_WRONLY | os.O_RDWR
# Audit events that write a file without opening it, and which of their arguments names it.
OTHER_WRITES = {"os.rename": 1, "os.link": 1, "os.symlink": 1, "sqlite3.connect": 0}
# A file's time comes from a coarse clock.
CLOCK_TICK_SECONDS = 0.01
TEMPORARY = ("tempfile.mkstemp", "tempfile.mkdtemp")


def _absolute(path: Any) -> str | None:
    """Returns None for a descriptor."""
    is_a_path = isinstance(path, str | bytes | os.PathLike)
    return os.path.abspath(os.fsdecode(path)) if is_a_path else None


class OpenedFiles:
    """Sees every file and folder that Python opens in this process from now on."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._replaced: set[str] = set()  # Not a log, which is only appended to.
        self._temporary: set[str] = set()
        self.by_the_importer: set[str] = set()
        self.by_others: set[str] = set()
        self._old_modules = set(sys.modules)
        self._started = time.time()
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir", *OTHER_WRITES, *TEMPORARY):
            return
        path = _absolute(arguments[OTHER_WRITES.get(event, 0)])
        if path is None:
            return
        if event in TEMPORARY:
            self._temporary.add(path)
        elif event in OTHER_WRITES:
            self._replaced.add(path)
        elif event == "open" and arguments[2] & WRITING:
            self._written.add(path)
            if not arguments[2] & os.O_APPEND:
                self._replaced.add(path)
        else:
            self._read.add(path)
            is_importing = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
            (self.by_the_importer if is_importing else self.by_others).add(path)

    def new_modules(self) -> list[str]:
        """Returns the files of the modules that have been imported since it began."""
        files = module_files()
        return [files[name] for name in files.keys() - self._old_modules]

    def outside(self, folders: Iterable[Path]) -> list[Path]:
        """Returns what was read or imported, but for Python's own files and these folders'."""
        known = [*folders, *map(Path, (*self._temporary, sys.base_prefix, "/dev", "/proc", "/sys"))]
        known += [folder.resolve() for folder in known]
        names = {*self.by_others, *self.new_modules()} - self._written
        paths = {Path(name).resolve() for name in names}
        return sorted(path for path in paths if not any(map(path.is_relative_to, known)))

    def at_fixed_paths(self, own_folders: Iterable[Path]) -> list[Path]:
        """Returns the files that it has left where another process would put its own.

        A file that it only read counts if that is new, since native code or a child has written it.
        """
        of_the_system = map(Path, ("/dev/fd", "/dev/stdout", "/dev/stderr", "/proc", "/sys"))
        private = [*own_folders, *map(Path, self._temporary), *of_the_system]
        files = []
        for name in sorted(self._replaced | self._read):
            path = Path(name)
            if "__pycache__" in path.parts or not path.is_file():
                continue
            is_new = path.stat().st_mtime >= self._started - CLOCK_TICK_SECONDS
            is_written = is_new or name in self._replaced
            if is_written and not any(map(path.is_relative_to, private)):
                files.append(path)
        return files

    def inputs(self) -> list[Path]:
        """Returns what was only read. A file that the benchmark wrote is its output."""
        return sorted(map(Path, self._read - self._written))
