"""The commits that one stretch of a run has built, in one environment."""

from time import monotonic

from ..model.arms import Arm
from ..system.ownership import Ownership
from .building import Builder


class Builds:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._arms: dict[str, Arm | None] = {}
        self.seconds: dict[str, float] = {}
        self.recipe = builder.recipe.fingerprint
        self.can_install = bool(builder.env.can_install_project())

    def arm(self, commit: str) -> Arm | None:
        """Returns the commit's arm, or None if it does not build. It tries only once."""
        if commit not in self._arms:
            started = monotonic()
            self._arms[commit] = self._builder.arm(commit)
            self.seconds[commit] = monotonic() - started
        return self._arms[commit]

    def failure(self, commit: str) -> str:
        """Returns why the commit does not build, or "" if it does."""
        return "" if self.arm(commit) else self._builder.failure(commit)

    def ownership(self) -> Ownership:
        """Returns which files are the project's, to go by all that is built so far."""
        return self._builder.project.layout.ownership(list(filter(None, self._arms.values())))
