"""The files of a build, which never change."""

import functools
from collections.abc import Collection
from pathlib import Path

from ..model.arms import Arm
from ..system.digests import digest, installed_contents

LIBRARY, PYTHON = ".so", ".py"


@functools.lru_cache(256)
def brings_dependencies(arm: Arm) -> bool:
    """Whether a build has more than the project in it, as when its lock file replaced NumPy."""
    packages = arm.built_packages
    return packages is not None and len(list(packages.glob("*.dist-info"))) > 1


class InstalledFiles:
    """The names that its methods take are relative to the build's packages."""

    def __init__(self, build: Path, packages: Path) -> None:
        self._packages, self._within = packages, packages.relative_to(build)
        self._digests = dict(installed_contents(build))
        self.names = digest(self._digests)
        sources = (path for path in packages.rglob(f"*{PYTHON}") if path.is_file())
        self.sources = {
            str(path.relative_to(packages)): path.read_bytes() for path in sorted(sources)
        }
        self._may_load_another = functools.cache(self._calls_dlopen)
        self.but_python = functools.cache(self._but_python)

    def _calls_dlopen(self, name: str) -> bool:
        return b"dlopen" in (self._packages / name).read_bytes()

    def contents(self, names: Collection[str]) -> str:
        return digest((name, self._digests.get(str(self._within / name))) for name in sorted(names))

    def _but_python(self, loaded: frozenset[str] | None) -> str:
        """Returns a digest of the data files, which could be read unseen, and of some libraries.

        The `loaded` ones hold a call's handlers and all that those link to. The others count only
        if one of these could load them later, or if `loaded` is unknown.
        """
        all_count = loaded is None or any(map(self._may_load_another, loaded))
        used = {str(self._within / name) for name in loaded or ()}
        return digest(
            (name, content)
            for name, content in self._digests.items()
            if not name.endswith(PYTHON)
            if all_count or name in used or not name.endswith(LIBRARY)
        )


installed_files = functools.lru_cache(64)(InstalledFiles)
