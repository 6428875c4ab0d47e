"""What the workers of an asv suite need of the project and of the flags."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import KbenchError
from ..project.layout import Layout
from ..project.project import Project
from ..system import ignored
from .options import Options


@dataclasses.dataclass(frozen=True)
class Suite:
    """It travels to a cluster's workers, with its paths moved."""

    layout: Layout
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # asv's -a.
    launch_method: str | None = None
    quick: bool = False
    left_behind: tuple[Path, ...] = ()  # What a worker on another machine lacks.

    @classmethod
    def of(cls, project: Project, options: Options) -> "Suite":
        method = options.launch_method or project.launch_method
        return cls(project.layout, options.attributes, method, options.quick)

    def without_ignored_files(self) -> "Suite":
        """Returns the suite as a scheduler's workers get it."""
        allowed = [*self.layout.adapted.every_file, *self.layout.adapted.send_ignored]
        left_behind = ignored.among(self.layout.files(), allowed)
        if self.layout.root in left_behind:
            remedy = f"to send it to workers, {ignored.REMEDY}"
            raise KbenchError(f"git ignores {self.layout.root}; {remedy}")
        return dataclasses.replace(self, left_behind=tuple(left_behind))
