"""Says which files of the working tree are the project's, and which are the suite's.

The project is what a commit's build installs, less any tests and benchmarks that it ships. All else
in the working tree is the suite's.
"""

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path, PurePath

NO_PACKAGES = ("__pycache__", "_virtualenv")
SUITE_FOLDER = re.compile(r"(\w+_)?(tests?|benchmarks)|bench|benches|benchmark|perf")
TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
# As it was imported, which in a worker is through a link.
KBENCH = Path(__file__).parents[1]


def module_name(path: PurePath) -> str:
    """Returns the last part of the name under which a file or a folder is imported."""
    return path.name.partition(".")[0]


def packages_in(site_packages: Path) -> set[str]:
    """Returns the top-level names that can be imported from the folder."""
    names = map(module_name, site_packages.iterdir())
    return {name for name in names if name.isidentifier() and name not in NO_PACKAGES}


def _holds_only_tests(folder: Path, benchmark_files: Collection[Path]) -> bool:
    for path in folder.rglob("*"):
        is_a_test = path in benchmark_files or TEST_FILE.fullmatch(path.name)
        has_content = path.is_file() and path.suffix != ".pyc" and path.stat().st_size
        if has_content and not is_a_test:
            return False
    return True


def suite_place(file: Path, home: Path, project: str, benchmark_files: Collection[Path]) -> Path:
    """Returns the outermost folder of tests or benchmarks that holds the file, or else the file.

    `home` is the folder of asv.conf.json, and `project` is the project's name there.
    """
    for folder in reversed(file.parents):
        if home.is_relative_to(folder) or folder.name == project.replace("-", "_"):
            continue
        if SUITE_FOLDER.fullmatch(folder.name) or _holds_only_tests(folder, benchmark_files):
            return folder
    return file


def _is_top_level(path: Path) -> bool:
    """Returns whether a module lies where a top-level one would, and not inside a package."""
    parent = path.parent
    if parent.name == "src" or not (parent / "__init__.py").exists():
        return True
    return (parent / "setup.py").exists() or (parent / "pyproject.toml").exists()


@dataclasses.dataclass(frozen=True)
class Ownership:
    """All paths are absolute."""

    project: str  # Its name in asv.conf.json.
    suite: tuple[Path, ...]  # Files and folders that are the suite's even if a build ships them.
    environments: tuple[Path, ...]  # They may lie in the working tree, and are neither's.
    builds: frozenset[Path] = frozenset()  # The site-packages of each build that is measured.

    @functools.cached_property
    def packages(self) -> set[str]:
        """The project's top-level names. One build may lack a package that another has."""
        return {self.project.replace("-", "_")}.union(*map(packages_in, self.builds))

    @functools.cached_property
    def _installations(self) -> tuple[str, ...]:
        prefixes, libraries = (sys.prefix, sys.base_prefix), ("lib", sys.platlibdir)
        of_python = [Path(prefix, library) for prefix in prefixes for library in libraries]
        return tuple(f"{folder}{os.sep}" for folder in (*self.environments, KBENCH, *of_python))

    def is_installed(self, path: Path | str) -> bool:
        """Returns whether the path belongs to an environment, to Python or to kbench."""
        return f"{path}{os.sep}".startswith(self._installations)

    def is_named_as_the_suites(self, path: Path) -> bool:
        return path.name == "conftest.py" or any(map(path.is_relative_to, self.suite))

    def is_the_projects(self, path: Path) -> bool:
        """Returns whether the path is a source of the project, which a commit has to supply."""
        if self.is_installed(path) or self.is_named_as_the_suites(path):
            return False
        return self.top_level_source(path) is not None

    def is_the_suites(self, path: Path) -> bool:
        """Returns whether a file or a folder of the working tree is the suite's."""
        return not (self.is_installed(path) or self.is_the_projects(path))

    def top_level_source(self, path: Path) -> Path | None:
        """Returns the source of the installed package or module that holds the path, if any."""
        for candidate in [*reversed(path.parents), path]:
            if module_name(candidate) in self.packages and self._is_a_source(candidate):
                return candidate
        return None

    def _is_a_source(self, path: Path) -> bool:
        """A checkout or a folder of examples may have a package's name too."""
        if not _is_top_level(path):
            return False
        if not path.is_dir():
            return path.suffix in (".py", ".so")
        if (path / "__init__.py").exists():
            return True
        # A namespace package is known by a file that a build has too.
        for build in self.builds:
            for installed in (build / path.name).rglob("*.*"):
                if (path.parent / installed.relative_to(build)).exists():
                    return True
        return False
