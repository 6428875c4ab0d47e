"""Keeps the dependencies that an environment's builds share from ever changing.

Installing a commit may replace any package, JAX included, and the builds made before it would then
run on the replacement. So each package is kept as it was first seen. What an install has replaced
goes into that commit's build, and the original is put back.
"""

import csv
import os
import shutil
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path, PurePath

from .prefixes import files_in, link_or_copy, normalized, recorded_files

FOLDER = "first-dependencies"


def _contents(distribution: metadata.Distribution) -> set[tuple[str, str]]:
    """Returns its version and the hash of each file of its wheel, which may differ in a version."""
    contents = {("", distribution.version)}
    for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()):
        path, digest, *_ = *row, "", ""
        if digest and not (path.startswith(os.pardir) or ".dist-info/" in path):
            contents.add((path, digest))
    return contents


def _link(names: Iterable[str], source: Path, target: Path) -> None:
    """Hard-links files, which is enough since an installer replaces and never rewrites them."""
    for name in (name for name in names if os.path.lexists(source / name)):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).unlink(missing_ok=True)
        link_or_copy(source / name, target / name)


class Dependencies:
    """The packages of the environment at `root`, except for the project itself."""

    def __init__(self, root: Path, packages: PurePath, project: str) -> None:
        self._root, self._packages, self._project = root, packages, normalized(project)
        self._folder = root / FOLDER

    def _in(self, prefix: Path) -> dict[str, metadata.Distribution]:
        by_name = {}
        for distribution in metadata.distributions(path=[str(prefix / self._packages)]):
            name = normalized(distribution.name or "") if distribution.read_text("RECORD") else ""
            if name not in ("", self._project):
                by_name[name] = distribution
        return by_name

    def _files(self, distribution: metadata.Distribution) -> Iterator[str]:
        """Yields its files in the environment, without the folders that virtualenv lists too."""
        for name in recorded_files(self._root, distribution):
            path = self._root / name
            if not name.startswith(os.pardir) and (path.is_symlink() or not path.is_dir()):
                yield name

    def keep_new_ones(self) -> None:
        for name, distribution in self._in(self._root).items():
            if not (self._folder / name).exists():
                partial = self._folder / ".partial"
                shutil.rmtree(partial, ignore_errors=True)
                _link(self._files(distribution), self._root, partial)
                partial.rename(self._folder / name)

    def changed(self) -> dict[str, metadata.Distribution | None]:
        """Returns for each changed package what is installed in its place, if anything."""
        now, replacements = self._in(self._root), {}
        for kept in self._folder.glob("[!.]*"):
            first, present = self._in(kept).get(kept.name), now.get(kept.name)
            if first and not (present and _contents(present) == _contents(first)):
                replacements[kept.name] = present
        return replacements

    def restore(self) -> bool:
        """Puts each package back as it was first seen. Returns whether any had changed."""
        changed = self.changed()
        for name, present in changed.items():
            if present:
                self._remove(present)
            # Its metadata come last, so that a kill in between leaves it changed.
            names = sorted(files_in(self._folder / name), key=lambda file: file.endswith("/RECORD"))
            _link(names, self._folder / name, self._root)
        return bool(changed)

    def _remove(self, distribution: metadata.Distribution) -> None:
        """Removes its files, and its empty folders, which would import as namespace packages."""
        names = sorted(self._files(distribution), key=lambda name: ".dist-info/" in name)
        for name in names:
            (self._root / name).unlink(missing_ok=True)
        parents = {parent for name in names for parent in PurePath(name).parents}
        inside = [self._root / parent for parent in parents if self._packages in parent.parents]
        for folder in sorted(inside, reverse=True):
            if folder.is_dir() and set(os.listdir(folder)) <= {"__pycache__"}:
                shutil.rmtree(folder)
