"""Where a project keeps its suite."""

import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path

from ..model.arms import Arm
from ..system.ownership import Ownership
from .adapted import Adapted


@dataclasses.dataclass(frozen=True)
class Layout:
    """All paths are absolute."""

    project: str
    root: Path  # asv's `benchmark_dir`.
    cache_folder: Path  # For `setup_cache`.
    adapted: Adapted

    @property
    def footprint_folder(self) -> Path:
        return self.cache_folder.with_name("footprints")

    @functools.cached_property
    def places(self) -> tuple[Path, ...]:
        """The files and folders that are the suite's, even if a wheel ships them."""
        return self.root, *self.adapted.places(self.project)

    def ownership(self, arms: Collection[Arm]) -> Ownership:
        """Returns which files are the suite's, and which those arms' commits have to supply."""
        folders = (arm.built_packages for arm in arms)  # An old one may have been pruned.
        builds = frozenset(folder for folder in folders if folder and folder.exists())
        environments = {folder for arm in arms for folder in arm.environments}
        return Ownership(self.project, self.places, (self.cache_folder, *environments), builds)

    def files(self) -> list[Path]:
        """Returns the files and folders that a worker on another machine needs."""
        named = {*self.places, *self.adapted.with_what_they_import(), *self.adapted.send_ignored}
        return sorted(path for path in named if named.isdisjoint(path.parents))
