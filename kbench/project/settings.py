"""The environment variables that a command was started with, read once."""

import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path

from ..errors import KbenchError
from ..system import locks, privacy

SCHEDULER, WORKERS, WAIT = "KBENCH_SCHEDULER", "KBENCH_WORKERS", "KBENCH_WAIT"
DATA_CACHE = "KBENCH_DATA_CACHE"


@dataclasses.dataclass(frozen=True)
class Settings:
    """A wrong value is refused where it is used, so that it stops no other command."""

    variables: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def get(self, name: str) -> str:
        """Returns a variable's value, which is empty if it is not set."""
        return self.variables.get(name, "")

    def with_variables(self, variables: Mapping[str, str]) -> "Settings":
        return Settings({**self.variables, **variables})

    @property
    def deduplicate(self) -> bool:
        switch = self.get("KBENCH_REMEASURE")
        if switch not in ("", "0", "1"):
            raise KbenchError(f"KBENCH_REMEASURE is {switch!r}; it must be 0 or 1")
        return switch != "1"

    @property
    def lock(self) -> Path:
        return Path(self.get(locks.LOCK) or locks.DEFAULT_LOCK)

    @property
    def names_a_cluster(self) -> bool:
        return bool(self.get(SCHEDULER) or self.get(WORKERS))

    @property
    def prints_in_colour(self) -> bool:
        return sys.stdout.isatty() and not self.get("NO_COLOR")

    def loggable(self, text: str) -> str:
        """Returns the text without any secret that these variables hold."""
        return privacy.without_secrets(text, self.variables)

    def publishable(self, message: str) -> str:
        """Returns an error's message as a result file or a report may hold it."""
        return privacy.publishable(message, self.variables)
