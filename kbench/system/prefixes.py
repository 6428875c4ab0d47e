"""Gives each commit a whole Python environment, in which only the dependencies are shared.

asv installs one commit at a time into one environment. Here that environment is split in two: the
files that dependencies own, and the rest, which is the build. A commit's own environment is hard
links to its build, and symbolic links to the dependencies.
"""

import csv
import dataclasses
import importlib
import json
import os
import re
import shutil
import site
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib import metadata
from multiprocessing import spawn
from pathlib import Path, PurePath

# asv's name for the commit's source tree, which lies in the environment.
CHECKOUT = "project"


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """Some file systems, such as BeeGFS before 7.4, refuse a hard link across folders."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def join_library_folders(pure: Path, native: Path) -> None:
    """Gives an environment one site-packages, as `venv` does by linking lib64 to lib.

    On Fedora, RHEL and SUSE, virtualenv keeps packages that have compiled code apart, under lib64.
    """
    if pure.resolve() == native.resolve():
        return
    lib, lib64 = pure.parents[1], native.parents[1]
    if lib64.exists():
        shutil.copytree(lib64, lib, symlinks=True, copy_function=os.replace, dirs_exist_ok=True)
        shutil.rmtree(lib64)
    lib64.symlink_to(lib.name)


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def recorded_files(prefix: Path, distribution: metadata.Distribution) -> set[str]:
    """Returns the files that a distribution has installed, relative to the prefix."""
    packages = os.path.relpath(str(distribution.locate_file("")), prefix)
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    return {os.path.normpath(os.path.join(packages, row[0])) for row in rows if row}


def dependency_files(prefix: Path, packages: PurePath, others: Iterable[str]) -> set[str]:
    """Returns what pip, uv or conda has installed there, but for the packages in `others`."""
    left_out = set(map(normalized, others))
    shared: set[str] = set()
    of_the_others: set[str] = set()
    for distribution in metadata.distributions(path=[str(prefix / packages)]):
        if normalized(distribution.name or "") in left_out:
            of_the_others |= recorded_files(prefix, distribution)
        else:
            shared |= recorded_files(prefix, distribution)
    for path in prefix.glob("conda-meta/*.json"):
        shared.update(json.loads(path.read_bytes()).get("files", ()))
    return shared - of_the_others


def files_in(folder: Path, passed_over: Collection[str] = ()) -> Iterator[str]:
    """Yields files and links, relative to the folder. It skips the paths in `passed_over`."""
    for parent, folders, files in os.walk(folder):
        relative = os.path.relpath(parent, folder)
        for name in [*folders, *files]:
            path = os.path.normpath(os.path.join(relative, name))
            if name not in folders or os.path.islink(os.path.join(parent, name)):
                yield from () if path in passed_over else [path]
            elif path in passed_over:
                folders.remove(name)


@dataclasses.dataclass(frozen=True)
class Prefix:
    """One commit's environment, or one that has the dependencies alone."""

    path: Path
    shared: Path  # asv's environment.
    packages: PurePath  # Where site-packages is in each of them.
    project: str  # The distribution that is never taken from asv's environment.

    @property
    def site_packages(self) -> Path:
        return self.path / self.packages

    def bare(self) -> "Prefix":
        # As long as a commit's path, since the size of the variables moves the stack.
        return dataclasses.replace(self, path=self.path.with_name("0" * len(self.path.name)))

    def moved(self, text: str) -> str:
        return text.replace(str(self.shared), str(self.path))

    def assemble(self, build: Path | None) -> None:
        """Makes all but the checkout anew, from the dependencies as they are now."""
        for old in self.path.glob("*"):
            if old.name == CHECKOUT:
                continue
            if old.is_dir() and not old.is_symlink():
                shutil.rmtree(old)
            else:
                old.unlink()
        self.site_packages.mkdir(parents=True)
        (self.path / "bin").mkdir()
        for name in files_in(build) if build else ():
            self._take(Path(build or "", name), self.path / name, link_or_copy)
        self._lend_dependencies()
        self._add_interpreter()

    def _take(self, source: Path, target: Path, link: Callable[[Path, Path], None]) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            target.symlink_to(self.moved(os.readlink(source)))
        elif target.parent == self.path / "bin" and is_a_script(source):
            shared, here = map(os.fsencode, (self.shared, self.path))
            target.write_bytes(source.read_bytes().replace(shared, here))
            shutil.copymode(source, target)
        else:
            link(source, target)

    def _lend_dependencies(self) -> None:
        """Links to the dependencies. A folder is linked whole, unless a build has files in it."""
        held = [package.name for package in metadata.distributions(path=[str(self.site_packages)])]
        names = {normalized(name) for name in (self.project, *held)}
        installed = metadata.distributions(path=[str(self.shared / self.packages)])
        mixed = {
            str(folder)
            for package in installed
            if normalized(package.name or "") in names
            for name in recorded_files(self.shared, package)
            for folder in PurePath(name).parents
        }
        mixed |= {os.path.relpath(folder, self.path) for folder, *_ in os.walk(self.path)}
        lent = set()
        for name in dependency_files(self.shared, self.packages, names):
            parts = name.split(os.sep)
            places = (os.sep.join(parts[:count]) for count in range(1, len(parts) + 1))
            lent.add(next((place for place in places if place not in mixed), name))
        for name in lent:
            source, target = self.shared / name, self.path / name
            is_needed = "__pycache__" not in name and not name.startswith(os.pardir)
            if is_needed and os.path.lexists(source) and not os.path.lexists(target):
                self._take(source, target, os.symlink)

    def _add_interpreter(self) -> None:
        """Links to Python, which takes this folder for its prefix once it has a pyvenv.cfg."""
        for source in (*self.shared.glob("bin/python*"), *self.shared.glob("pyvenv.cfg")):
            target = self.path / source.relative_to(self.shared)
            if not os.path.lexists(target):
                target.symlink_to(source)
        settings = self.path / "pyvenv.cfg"
        if not settings.exists():  # A conda environment has none.
            lines = f"home = {self.shared / 'bin'}\ninclude-system-site-packages = false\n"
            settings.write_text(lines, "utf-8")

    def enter(self) -> None:
        """Moves this process here from the bare environment, as if it had started here."""
        old, new = sys.prefix, str(self.path)
        if old == new:
            return
        known = {path.name for path in self.bare().site_packages.glob("*.pth")}
        sys.prefix = sys.exec_prefix = new
        sys.executable = sys.executable.replace(old, new)
        sys.path[:] = [folder.replace(old, new) for folder in sys.path]
        site.PREFIXES[:] = [folder.replace(old, new) for folder in site.PREFIXES]
        spawn.set_executable(sys.executable)
        importlib.reload(sysconfig)
        for path in sorted(self.site_packages.glob("*.pth")):
            if path.name not in known:
                site.addpackage(str(self.site_packages), path.name, None)


def is_a_script(path: Path) -> bool:
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return file.read(2) == b"#!"
