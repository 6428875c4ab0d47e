"""The files that an ordinary case reads, as a process that times nothing has seen."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from ..model.arms import Arm
from ..model.cases import Case
from ..system.ownership import Ownership
from ..system.prefixes import CHECKOUT
from .deduplication import digest, file_digest
from .runner import Runner

DIGITS = 10
# Code has a finer fingerprint of its own. The others are read by pytest, and hold the version.
NOT_DATA = "*.py", "*.pyc", "*.so", "pyproject.toml", "setup.cfg", "tox.ini", "*.*-info/*"


def read_by(runner: Runner, case: Case, arm: Arm) -> list[Path] | None:
    """Runs the case once. Returns the files and folders that it read, or None if it did not run."""
    with contextlib.closing(runner.start(arm, 0, [case])) as child:
        reply = child.ask(case.timeout, "inputs", case.benchmark, case.index)
        child.ask(case.timeout, "tear_down")
    return reply.value if reply.ok else None


def reach_the_checkout(paths: Sequence[Path], arm: Arm) -> bool:
    """Whether commits that install the same files may still differ in such a case."""
    if not arm.prefix:
        return False
    return any(path.is_relative_to(arm.prefix.path / CHECKOUT) for path in paths)


def may_be_data(path: Path, repository: Path) -> bool:
    """Hidden files are caches and local settings, and may hold a secret."""
    if not path.is_relative_to(repository) or any(map(path.match, NOT_DATA)):
        return False
    return not any(part.startswith(".") for part in path.relative_to(repository).parts)


def digest_of_data(paths: Sequence[Path], repository: Path, ownership: Ownership) -> str:
    """Returns a digest of those that are the suite's data, or "" if none is."""
    files = {path for path in paths if may_be_data(path, repository) and path.is_file()}
    data = sorted(filter(ownership.is_the_suites, files))
    return digest(map(file_digest, data))[:DIGITS] if data else ""
