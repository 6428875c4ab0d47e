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

from .prefixes import files_in, normalized, recorded_files

FOLDER = "first-dependencies"


def _contents(distribution: metadata.Distribution) -> set[tuple[str, ...]]:
    """The hashes of what came from its wheel. One version number can stand for several."""
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    return {("", distribution.version)} | {
        (path, digest)
        for path, digest, *_ in (row for row in rows if row[1:])
        if digest and not (path.startswith(os.pardir) or ".dist-info/" in path)
    }


def _link(names: Iterable[str], source: Path, target: Path) -> None:
    """An installer replaces files and does not rewrite them, so hard links are enough."""
    for name in (name for name in names if os.path.lexists(source / name)):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).unlink(missing_ok=True)
        os.link(source / name, target / name, follow_symlinks=False)


class Dependencies:
    """Of the environment at `root`. `project` is never one of them."""

    def __init__(self, root: Path, packages: PurePath, project: str) -> None:
        self._root, self._packages, self._project = root, packages, normalized(project)
        self._folder = root / FOLDER

    def _in(self, prefix: Path) -> dict[str, metadata.Distribution]:
        found = metadata.distributions(path=[str(prefix / self._packages)])
        named = {normalized(each.name or ""): each for each in found if each.read_text("RECORD")}
        return {name: each for name, each in named.items() if name not in ("", self._project)}

    def _files(self, distribution: metadata.Distribution) -> Iterator[str]:
        """virtualenv lists folders too."""
        inside = (
            x for x in recorded_files(self._root, distribution) if not x.startswith(os.pardir)
        )
        return (x for x in inside if (self._root / x).is_symlink() or not (self._root / x).is_dir())

    def keep_new_ones(self) -> None:
        for name, distribution in self._in(self._root).items():
            if not (self._folder / name).exists():
                shutil.rmtree(partial := self._folder / ".partial", ignore_errors=True)
                _link(self._files(distribution), self._root, partial)
                partial.rename(self._folder / name)

    def changed(self) -> dict[str, metadata.Distribution | None]:
        """What is installed in the place of each, if anything."""
        now, found = self._in(self._root), {}
        for kept in self._folder.glob("[!.]*"):
            first, present = self._in(kept).get(kept.name), now.get(kept.name)
            if first and not (present and _contents(present) == _contents(first)):
                found[kept.name] = present
        return found

    def restore(self) -> bool:
        """Returns whether any had changed."""
        for name, present in (changed := self.changed()).items():
            if present:
                self._remove(present)
            # Its metadata come last, so that a kill in between leaves it changed.
            names = sorted(files_in(self._folder / name), key=lambda x: x.endswith("/RECORD"))
            _link(names, self._folder / name, self._root)
        return bool(changed)

    def _remove(self, distribution: metadata.Distribution) -> None:
        """A folder that was left behind would import as a namespace package."""
        names = sorted(self._files(distribution), key=lambda x: ".dist-info/" in x)
        for name in names:
            (self._root / name).unlink(missing_ok=True)
        inside = (
            x for name in names for x in PurePath(name).parents if self._packages in x.parents
        )
        for folder in (self._root / x for x in sorted(set(inside), reverse=True)):
            if folder.is_dir() and set(os.listdir(folder)) <= {"__pycache__"}:
                shutil.rmtree(folder)
