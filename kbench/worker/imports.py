"""Takes the project from the commit's build and the suite from the working tree, and checks that.

pytest, scripts and PYTHONPATH all put the working tree on the path, and a wheel may ship tests. So
the order of the path cannot be trusted. The finders of the folders concerned are replaced instead,
since pytest's import hook and namespace packages ask those finders directly.
"""

import functools
import os
import sys
from collections.abc import Callable
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec
from multiprocessing import spawn
from pathlib import Path
from types import ModuleType
from typing import Any

from ..model.arms import Arm
from ..model.endings import Refusal
from ..system.ownership import Ownership, module_name

LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)

# Given a folder, a module's name and what the folder has under that name, returns what to import.
Choose = Callable[[Path, str, ModuleSpec | None], ModuleSpec | None]


class _ChoosingFinder(FileFinder):
    def __init__(self, folder: str, choose: Choose) -> None:
        super().__init__(folder, *LOADERS)
        self._choose = choose

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        return self._choose(Path(self.path), fullname, super().find_spec(fullname, target))


class _CalledOnArrival:
    """Calls the function in the process that unpickles this."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, ()


def _find_in(folder: Path, name: str) -> ModuleSpec | None:
    return FileFinder(str(folder), *LOADERS).find_spec(name)


def _place_of(spec: ModuleSpec) -> Path:
    """Returns a package's folder, or a module's file."""
    folders = list(spec.submodule_search_locations or ())
    return Path(os.path.abspath(folders[0] if folders else str(spec.origin)))


def module_files() -> dict[str, str]:
    """Returns the file of each loaded module, by the module's name."""
    files = {}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            # A plain `getattr` would wake a lazy module.
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str):
                files[name] = os.path.abspath(file)
    return files


class Imports:
    """`build` is this process's site-packages, which holds the commit's build."""

    def __init__(self, ownership: Ownership, build: Path) -> None:
        self._ownership, self._build = ownership, build
        # The working tree's source of each installed package that has part of the suite in it.
        self._sources: dict[str, Path] = {}
        for place in ownership.suite:
            source = ownership.top_level_source(place) or place
            if module_name(source) in ownership.packages:
                self._sources[module_name(source)] = source
        self._mixed_packages = tuple(str(build / name) for name in self._sources)

    @classmethod
    def of(cls, arm: Arm, ownership: Ownership) -> "Imports | None":
        """Returns None for an existing environment, whose user has chosen what it imports."""
        build = arm.prefix.site_packages if arm.prefix else arm.build
        return cls(ownership, build) if build else None

    def steer(self, built_packages: Path) -> None:
        """From now on, an import that would find the wrong copy of a module gets the right one."""
        if self._finder_for not in sys.path_hooks:
            self._steer_this_process()
        self._steer_children(built_packages)

    def _steer_this_process(self) -> None:
        sys.path_hooks.insert(0, self._finder_for)
        sys.path_importer_cache.clear()
        # A child of `multiprocessing` is sent this process's path, so it is sent the steering too.
        usual_data = spawn.get_preparation_data
        holds_the_project = functools.cache(self._holds_the_project)

        def preparation_data(name: str) -> dict[str, Any]:
            data = usual_data(name)
            if any(map(holds_the_project, data["sys_path"])):
                data["kbench"] = _CalledOnArrival(self._steer_this_process)
            return data

        spawn.get_preparation_data = preparation_data

    def _finder_for(self, entry: str) -> FileFinder:
        """Other folders keep Python's own finder, so that their imports take no longer."""
        folder = os.path.abspath(entry)
        if os.path.isdir(folder):
            is_above_them = self._sources and folder == str(self._build)
            if is_above_them or folder.startswith(self._mixed_packages):
                return _ChoosingFinder(folder, self._suite_from_the_tree)
            if not self._ownership.is_installed(folder):
                return _ChoosingFinder(folder, self._project_from_the_build)
        raise ImportError("the folder needs no steering")

    def _suite_from_the_tree(
        self, folder: Path, name: str, spec: ModuleSpec | None
    ) -> ModuleSpec | None:
        source = self._source_of(folder / name.rpartition(".")[2])
        in_the_tree = _find_in(source.parent, name) if source else None
        if in_the_tree and self._ownership.is_named_as_the_suites(_place_of(in_the_tree)):
            return in_the_tree
        return spec

    def _project_from_the_build(
        self, _: Path, name: str, spec: ModuleSpec | None
    ) -> ModuleSpec | None:
        if not (spec and self._ownership.is_the_projects(_place_of(spec))):
            return spec
        place = _place_of(spec)
        source = self._ownership.top_level_source(place) or place
        installed = self._build / place.relative_to(source.parent)
        return _find_in(installed.parent, name)

    def _source_of(self, installed: Path) -> Path | None:
        """Returns the working tree's path for one of the build, if its package has any suite."""
        relative = installed.relative_to(self._build)
        source = self._sources.get(module_name(Path(relative.parts[0])))
        return source.parent / relative if source else None

    def _holds_the_project(self, folder: str) -> bool:
        path = Path(os.path.abspath(folder))
        if self._ownership.is_installed(path) or not path.is_dir():
            return False
        return any(map(self._ownership.is_the_projects, path.iterdir()))

    def _steer_children(self, built_packages: Path) -> None:
        """Makes a Python that the benchmark starts prefer the build to the project's sources."""
        entries = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
        if self._holds_the_project(os.getcwd()):
            # `python -m` and `python -c` would put this folder before all others.
            os.environ["PYTHONSAFEPATH"] = "1"
            entries.append(os.getcwd())
        for position, entry in enumerate(entries):
            if self._holds_the_project(entry):
                entries.insert(position, str(built_packages))
                os.environ["PYTHONPATH"] = os.pathsep.join(entries)
                return

    def check(self) -> None:
        """Fails the request if any loaded module has come from the wrong place."""
        for name, file in module_files().items():
            if fault := self._fault(file):
                raise Refusal("failed", f"ImportError: {name} is {fault}")

    def _fault(self, file: str) -> str | None:
        """Returns what is wrong with having loaded this file, if anything is."""
        if file.startswith(self._mixed_packages):
            source = self._source_of(Path(file))
            if source and self._ownership.is_named_as_the_suites(source):
                return "part of the suite, but came from the commit's build, not the working tree"
        elif not self._ownership.is_installed(file) and self._ownership.is_the_projects(Path(file)):
            return "part of the project, but came from the working tree, not the commit's build"
        return None
