"""Keeps commits apart where a benchmark keeps a file at a path that all of them share.

Under asv one commit runs at a time, so such a file is always its own. Here a second commit's worker
is refused while the first lives, and the engine then takes the case one process at a time.
"""

from collections.abc import Collection, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..model.arms import Arm
from ..model.cases import Case
from ..system.labels import HAS_NEIGHBOURS
from .children import Process


def commit_of(arm: Arm) -> Hashable:
    """Returns a key that is equal for the arms that may share what a benchmark has written."""
    return arm.runtime, arm.prefix or arm.commit


def _writer(case: Case) -> str:
    """An adapted case keeps its fixtures between turns. An ordinary one keeps only its imports."""
    return case.name if case.is_adapted else case.benchmark.rpartition(".")[0]


class _Worker(NamedTuple):
    commit: Hashable
    cases: Sequence[Case]
    child: Process


class FixedPaths:
    def __init__(self) -> None:
        self._of_cases: dict[str, set[Path]] = {}
        self._of_caches: dict[str, set[Path]] = {}  # By the key of the `setup_cache`.
        self._last_written_by: dict[Path, Hashable] = {}
        self._workers: list[_Worker] = []

    def note_worker(self, arm: Arm, cases: Sequence[Case], child: Process) -> None:
        self._workers = [worker for worker in self._workers if not worker.child.connection.closed]
        self._workers.append(_Worker(commit_of(arm), cases, child))

    def note_case(self, case: Case, paths: Collection[Path]) -> None:
        self._of_cases[_writer(case)] = set(paths)

    def note_cache(self, arm: Arm, key: str, paths: Collection[Path]) -> None:
        self._of_caches.setdefault(key, set()).update(paths)
        self._last_written_by |= dict.fromkeys(self._of_caches[key], (commit_of(arm), key))

    def is_overwritten(self, arm: Arm, key: str) -> bool:
        """Returns whether another `setup_cache` has replaced a file of this commit's."""
        writers = (self._last_written_by[path] for path in self._of_caches.get(key, ()))
        return any(writer != (commit_of(arm), key) for writer in writers)

    def _cases_of_other_commits(self, arm: Arm) -> list[Case]:
        living = (worker for worker in self._workers if not worker.child.connection.closed)
        others = (worker for worker in living if worker.commit != commit_of(arm))
        return [case for worker in others for case in worker.cases]

    def must_be_watched(self, arm: Arm, case: Case) -> bool:
        """Returns whether the case is about to run in company, and what it writes is unknown."""
        if case.harness or _writer(case) in self._of_cases:
            return False
        return case in self._cases_of_other_commits(arm)

    def _paths(self, cases: Sequence[Case]) -> set[Path]:
        paths: set[Path] = set()
        for case in cases:
            paths.update(self._of_cases.get(_writer(case), ()))
            paths.update(self._of_caches.get(case.about.get("setup_cache_key", ""), ()))
        return paths

    def objection(self, arm: Arm, cases: Sequence[Case]) -> str | None:
        """Returns why a worker for the cases cannot start now, or None if it can."""
        contested, rivals = self._paths(cases), "the other workers of this host"
        if not arm.variables.get(HAS_NEIGHBOURS):
            contested &= self._paths(self._cases_of_other_commits(arm))
            rivals = "other commits"
        if not contested:
            return None
        return (
            f"UsageError: it keeps {min(contested).name} at a fixed path, where {rivals} would "
            "overwrite it; use a temporary folder"
        )
