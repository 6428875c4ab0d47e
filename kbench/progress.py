"""What a `kbench run` has finished: shown as it goes, and kept on disk until the run ends."""

import json
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .safeguards import write_atomically

NO_BUILD = "does not build"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"


def failures(results: Any) -> list[str]:
    """A line for each benchmark that failed in one of asv's result sets."""
    lines = []
    for name, code in results.errcode.items():
        if code:
            output = results.stderr.get(name) or ""
            causes = re.findall(r"^(?:[\w.]+\.)?(\w*Error: .*|asv: .*timed out.*)", output, re.M)
            lines.append(f"{name}: {causes[-1] if causes else f'exit status {code}'}")
    return lines


class Progress:
    """A commit is finished when its results are stored for every environment."""

    def __init__(
        self,
        journal: Path,
        commits: Sequence[str],
        environments: Sequence[str],
        notify: Callable[[str], None],
    ) -> None:
        self._journal, self._notify = journal, notify
        self.commits, self._environments = list(commits), set(environments)
        # commit -> environment -> its problems
        self._stored: dict[str, dict[str, list[str]]] = {}
        try:
            self._stored = json.loads(journal.read_text())
        except (OSError, ValueError):
            journal.parent.mkdir(parents=True, exist_ok=True)
        self._finished_at: list[float] = []
        self._started_at = time.monotonic()

    def remaining(self) -> list[str]:
        return [c for c in self.commits if not self._environments <= set(self._stored.get(c, ()))]

    def problems(self) -> dict[str, list[str]]:
        found = {
            commit: sorted(
                {line for lines in self._stored.get(commit, {}).values() for line in lines}
            )
            for commit in self.commits
        }
        return {commit: lines for commit, lines in found.items() if lines}

    def record(self, commit: str, environment: str, problems: list[str]) -> None:
        self._stored.setdefault(commit, {})[environment] = problems
        text = json.dumps(self._stored)
        write_atomically(lambda path: Path(path).write_text(text), self._journal)
        remaining = self.remaining()
        if commit in remaining:
            return
        if NO_BUILD not in problems:
            self._finished_at.append(time.monotonic())
        message = f"Finished {len(self.commits) - len(remaining)} of {len(self.commits)} commits"
        if remaining and self._finished_at:
            message += f"; about {_duration(len(remaining) * self._seconds_a_commit())} left"
        self._notify(message)

    def _seconds_a_commit(self) -> float:
        # The first commit also pays for the set-up, so it counts only while it is alone.
        first, *later = self._finished_at
        return (later[-1] - first) / len(later) if later else first - self._started_at

    def close(self) -> None:
        self._journal.unlink(missing_ok=True)
