"""The slowdowns, failures and lost cases that users have accepted."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import KbenchError
from ..project.project import Project
from ..system import git, safeguards
from ..units import one_line
from .series import Commit, Series
from .steps import Step

# Like asv's own paths, it is relative to the configuration's folder.
FILE = Path("asv.accepted.toml")
HEADING = "# Written by `kbench accept`. Delete a case or an entry to have it listed again.\n"


def _read() -> tuple[str, list[dict[str, Any]]]:
    """Returns the file's text and its entries, which it has checked."""
    try:
        text = FILE.read_text("utf-8-sig") if FILE.exists() else HEADING
        document = tomllib.loads(text)
    except ValueError as error:
        raise KbenchError(f"cannot read {FILE}: {error}") from None
    entries = document.get("accepted", [])
    are_tables = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
    has_other_keys = len(document) > (1 if entries else 0)
    if has_other_keys or not are_tables:
        raise KbenchError(f"{FILE} may hold only tables that begin with [[accepted]]")
    for number, entry in enumerate(entries, 1):
        commit, cases = entry.get("commit"), entry.get("cases")
        if not (isinstance(commit, str) and re.fullmatch("[0-9a-fA-F]{7,64}", commit)):
            raise KbenchError(f"{FILE}: entry {number} needs `commit`, a hash in quotes")
        if not (isinstance(cases, list) and all(isinstance(case, str) for case in cases)):
            raise KbenchError(f"{FILE}: entry {number} needs `cases`, a list of names in quotes")
    return text, entries


def record(commit: Commit, remarks: Mapping[str, str]) -> None:
    """Appends an entry for those cases, each with a remark for whoever reviews the file."""
    lines = [
        f"[[accepted]]  # {one_line(commit.subject)}",
        f'commit = "{commit.hash}"',
        "cases = [",
    ]
    for name, remark in remarks.items():
        lines.append(f"    {json.dumps(name, ensure_ascii=False)},  # {one_line(remark)}")
    safeguards.write_text(FILE, "\n".join([_read()[0].rstrip("\n"), "", *lines, "]", ""]))


class Acceptance:
    """Which steps users have accepted, in FILE or in asv's `regressions_first_commits`.

    An entry covers its own commit alone. asv's setting covers every commit up to the one it names.
    """

    def __init__(self, project: Project, repo: Path, branch: str) -> None:
        self.problems: list[str] = []
        self._commits: dict[str, list[str]] = {}
        for entry in _read()[1]:
            for case in entry["cases"]:
                self._commits.setdefault(case, []).append(entry["commit"].lower())
        self._branch = branch
        # A pattern for cases, with the commits that it covers, or None for all.
        self._rules: list[tuple[re.Pattern[str], set[str] | None]] = []
        for regex, revision in project.asv.regressions_first_commits.items():
            try:
                pattern = re.compile(regex)
                self._rules.append((pattern, revision and self._ancestors(repo, revision)))
            except re.error as error:
                raise KbenchError(f"cannot read regressions_first_commits: {error}") from None
            except KbenchError as error:
                self.problems.append(
                    f"regressions_first_commits: {error}, so that line accepts nothing"
                )

    @staticmethod
    def _ancestors(repo: Path, revision: str) -> set[str]:
        return set(git.run(repo, "rev-list", git.resolve(repo, revision), "--").split())

    def covers(self, series: Series, commit: Commit) -> bool:
        name = series.case.name
        return commit.hash.startswith(tuple(self._commits.get(name, ()))) or any(
            pattern.match(f"{name}@{self._branch}") and (past is None or commit.hash in past)
            for pattern, past in self._rules
        )

    def is_open(self, step: Step) -> bool:
        return step.is_slower and not (step.is_undone or self.covers(step.series, step.commit))
