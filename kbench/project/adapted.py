"""The files that asv.conf.json names under "kbench", and how `kbench init` finds them."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import KbenchError
from ..model.adapters import ASKS_BY_NAME, GOOGLE, PYTEST
from ..system import ignored, ownership

KEY, PYTEST_ARGS, SETTINGS = "kbench", "pytest_args", "settings"
# What an environment needs for each. The package google-benchmark brings absl.
PACKAGES = {GOOGLE: ("greenlet", "absl-py"), PYTEST: ("greenlet", "pytest", "pytest-benchmark")}
KEYS = (*PACKAGES, PYTEST_ARGS, SETTINGS, ignored.KEY)
SIGNS = {
    GOOGLE: re.compile(r"(?ms)^\s*(import|from) google_benchmark\b.*\bregister\b"),
    PYTEST: re.compile(
        rf"\bdef test\w*\((?:[^()]*[,\s])?benchmark(_weave)?\s*[,:)]|{ASKS_BY_NAME.pattern}"
    ),
}
PYTEST_SETTINGS = (
    *("conftest.py", "pyproject.toml", "setup.cfg", "tox.ini"),
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
)


@dataclasses.dataclass(frozen=True)
class Adapted:
    home: Path  # The folder of asv.conf.json.
    files: Mapping[str, Sequence[Path]] = dataclasses.field(default_factory=dict)  # By adapter.
    pytest_args: Sequence[str] = ()
    send_ignored: Sequence[Path] = ()  # A cluster's workers get these, though git ignores them.

    @classmethod
    def of(cls, given: Any) -> "Adapted":
        """Reads the table under KEY. asv works in the folder of its configuration."""
        known = ", ".join(KEYS)
        if not isinstance(given, dict):
            raise KbenchError(f'"{KEY}" in asv.conf.json must be a table, with some of {known}')
        for key, value in given.items():
            if key not in KEYS:
                raise KbenchError(f'"{KEY}" in asv.conf.json has {key!r}; it takes {known}')
            if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
                raise KbenchError(f'"{key}" in asv.conf.json must be a list of strings')
        files = {key: _matching(key, given[key]) for key in PACKAGES if given.get(key)}
        sent = [path for pattern in given.get(ignored.KEY, ()) for path in _paths(pattern)]
        return cls(Path.cwd(), files, given.get(PYTEST_ARGS, ()), sent)

    @property
    def every_file(self) -> list[Path]:
        return [path for paths in self.files.values() for path in paths]

    @property
    def packages(self) -> list[str]:
        return sorted({name for adapter in self.files for name in PACKAGES[adapter]})

    def places(self, project: str) -> list[Path]:
        """Returns the files and folders that are these benchmarks', even if a wheel ships them."""
        files = set(self.every_file)
        places = {ownership.suite_place(file, self.home, project, files) for file in files}
        if files and (self.home / "tests").is_dir():  # Benchmarks elsewhere borrow its helpers.
            places.add(self.home / "tests")
        return sorted(places)

    def with_what_they_import(self) -> list[Path]:
        """Returns the top folder of each file, and pytest's settings above it."""
        paths = set[Path]()
        for file in self.every_file:
            above = Path(os.path.commonpath([file.parent, self.home]))
            top = above / file.relative_to(above).parts[0]
            paths.update(above.glob("*.py") if top == file else [top])
            paths.update(filter(Path.is_file, (above / name for name in PYTEST_SETTINGS)))
        return sorted(paths)


def _paths(pattern: str) -> list[Path]:
    """Returns what a path or a glob names. A wildcard does not match a hidden file."""
    names = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    return [Path(os.path.abspath(name)) for name in sorted(names)]


def _matching(key: str, patterns: Iterable[str]) -> list[Path]:
    files: dict[Path, None] = {}
    for pattern in patterns:
        paths = [path for path in _paths(pattern) if path.suffix == ".py"]
        if not paths:
            raise KbenchError(f'"{key}" in asv.conf.json has {pattern!r}, which is no Python file')
        files |= dict.fromkeys(paths)
    return list(files)


def recognised(paths: Iterable[Path]) -> dict[str, list[str]]:
    """Returns the entry for asv.conf.json that names the benchmark files among these."""
    texts = {path.as_posix(): path.read_text("utf-8", errors="replace") for path in paths}
    by_adapter = {
        key: [name for name in sorted(texts) if sign.search(texts[name])]
        for key, sign in SIGNS.items()
    }
    return {key: names for key, names in by_adapter.items() if names}
