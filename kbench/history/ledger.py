"""The result files of one environment, as one run reads and writes them."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asv.environment import Environment as AsvEnvironment
from asv.repo import get_repo

from ..measure.options import Options
from ..measure.planning import StoredHistory
from ..model.cases import Case
from ..model.results import ANOTHER_SUITE, Record, Result
from ..project.fingerprints import SuiteSources
from ..project.log import notify
from ..project.project import Project
from ..system import git
from .store.writing import ResultFile


class Ledger(StoredHistory):
    def __init__(
        self, project: Project, env: AsvEnvironment, machine: Mapping[str, Any], options: Options
    ) -> None:
        self._repo, self._options = get_repo(project.asv), options
        self._folder = project.results_dir / machine["machine"]
        self._open = functools.partial(ResultFile, project, machine, env)
        self._date = functools.cache(self._repo.get_date)
        self._files: dict[str, ResultFile] = {}
        can_name_its_commit = env.can_install_project() or options.set_commit_hash
        self.saves = bool(can_name_its_commit) and not options.dry_run

    def file(self, commit: str) -> ResultFile:
        if commit not in self._files:
            self._files[commit] = self._open(commit)
            if problem := self._files[commit].problem:
                notify(problem)
        return self._files[commit]

    def forget(self) -> None:
        """Frees the files that have been read. They are saved, and are read again if needed."""
        self._files.clear()

    def put(self, case: Case, commit: str, result: Result, seconds: float) -> bool:
        """Returns whether the result was taken. A stronger one that is stored stays."""
        file = self.file(commit)
        if self.saves and file.has_better_than(case, result):
            return False
        file.put(case, result, self._options.began, seconds)
        return True

    def save(self, commit: str, is_finished: bool) -> None:
        if not self.saves:
            return
        file = self.file(commit)
        if self._options.quick and file.exists:  # It neither finishes nor spoils a full run.
            is_finished = not file.is_unfinished or (is_finished and file.is_all_quick)
        file.save(self._date(commit), is_finished)

    def relatives(self, commit: str) -> tuple[list[str], list[str]]:
        path = Path(self._repo._path)
        ancestors = git.run(path, "rev-list", "--first-parent", commit).split()[1:]
        later = git.run(path, "rev-list", "--reverse", "--ancestry-path", "--all", f"^{commit}")
        names = [*(path.name for path in self._folder.glob("*.json")), *self._files]
        stored = {name[:8] for name in names}
        descendants = [other for other in later.split() if other[:8] in stored]
        return [other for other in ancestors if other[:8] in stored], descendants

    def comparable(self, sources: SuiteSources, case: Case, commit: str) -> Result | None:
        file = self.file(commit)
        if other := file.of_another_version(case):
            return Result(other.value, record=Record(0, "", suite=ANOTHER_SUITE))
        stored = file.get(case)
        if not stored or stored.number is None:
            return None
        started_at = file.results.started_at.get(case.benchmark) or 0
        record = stored.record or Record(started_at, "", method=1)
        if not record.suite:
            is_unedited = sources.is_unedited_since(case, commit, record.run)
            suite = sources.fingerprint(case) if is_unedited else ANOTHER_SUITE
            record = dataclasses.replace(record, suite=suite)
        return dataclasses.replace(stored, record=record)
