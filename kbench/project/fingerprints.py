"""Finds the suite's code and data that a case uses, so that a result can record them."""

import contextlib
import dataclasses
import fnmatch
import functools
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from ..errors import KbenchError
from ..model.cases import Case
from ..model.results import Fingerprint
from ..system import git
from ..system.digests import digest, file_digest
from ..system.ownership import KBENCH, Ownership
from . import suite_data
from .project import Project
from .source_parts import Part, parts

# Code that uses one of these may reach a definition without naming it.
INDIRECT = frozenset({"eval", "exec", "getattr", "globals", "locals", "vars"})
# A harness benchmark's parameters and version already stand for these.
STATED_ELSEWHERE = ("workloads.toml", "versions.toml")
MODULE_NAME = re.compile(r"\.*[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")


@dataclasses.dataclass(frozen=True)
class _Reached:
    """What one benchmark can reach."""

    code: str  # A digest.
    modules: list[Path]
    data: list[Path]


def _names_file(text: str, file: PurePath) -> bool:
    """Whether a string could be the file's name, its folder's, its ending or a pattern for it."""
    name = text.rstrip("/").rpartition("/")[2]
    is_its_ending = "." in name[:-1] and file.name.endswith(name)
    is_a_pattern = "*" in name and "." in name and fnmatch.fnmatchcase(file.name, name)
    return name in file.parts or is_its_ending or is_a_pattern


class SuiteSources:
    """The working tree's suite. `root` is asv's `benchmark_dir`, and `home` its own folder."""

    def __init__(
        self,
        root: Path,
        home: Path,
        ownership: Ownership,
        recipe: str = "",
        pytest_args: Sequence[str] = (),
    ) -> None:
        self._root, self._home, self._ownership, self._recipe = root, home, ownership, recipe
        self._pytest_args = pytest_args
        self._parts = functools.cache(lambda path, ignored: parts(path.read_bytes(), ignored))
        self._imported = functools.cache(self._find_imported)
        self._reached: dict[str, _Reached] = {}
        self._changed_since = functools.cache(self._find_changed_since)

    @classmethod
    def of(cls, project: Project, ownership: Ownership, recipe: str) -> "SuiteSources":
        layout = project.layout
        return cls(layout.root, project.home, ownership, recipe, layout.adapted.pytest_args)

    def _is_ours(self, path: Path) -> bool:
        ownership = self._ownership
        if ownership.is_named_as_the_suites(path):
            return True
        # With no build to go by, the project's own modules could pass for the suite's.
        is_kbench = path.is_relative_to(self._home / KBENCH.name)
        return bool(ownership.builds) and ownership.is_the_suites(path) and not is_kbench

    def _find_imported(self, name: str, importer: Path) -> list[Path]:
        """Returns the suite's files that importing `name` may run: a module and its packages."""
        words = name.lstrip(".").split(".") if name.strip(".") else []
        if levels := len(name) - len(name.lstrip(".")):
            folders = list(importer.parents[levels - 1 : levels])
        else:
            above = (parent for parent in importer.parents if parent.is_relative_to(self._home))
            folders = [importer.parent, *above, self._root.parent, self._home]
        candidates = []
        for folder, count in itertools.product(dict.fromkeys(folders), range(len(words))):
            module = folder.joinpath(*words[: count + 1])
            candidates += [module / "__init__.py", module.with_name(f"{module.name}.py")]
        return [path for path in candidates if os.path.isfile(path) and self._is_ours(path)]

    def _surrounding(self, file: Path, names: Collection[str]) -> list[Path]:
        """Returns the file, and those of these names in the folders above, which run before it."""
        tops = self._home, self._root
        above = (parent for parent in file.parents if any(map(parent.is_relative_to, tops)))
        candidates = (folder / name for folder in above for name in names)
        return [file, *(path for path in candidates if path.is_file() and self._is_ours(path))]

    def _start(self, case: Case) -> tuple[list[Path], list[str]]:
        """Returns the files that define a benchmark, and its name there if that is known."""
        if adapter := case.about.get("adapter"):
            file = Path(os.path.abspath(self._home / adapter[1]))
            return self._surrounding(file, ["conftest.py", "__init__.py"]), adapter[2].split(".")
        words = case.benchmark.split(".")
        for count in reversed(range(len(words))):
            module = self._root.joinpath(*words[:count])
            for file in (module.with_name(f"{module.name}.py"), module / "__init__.py"):
                if file.is_relative_to(self._root) and file.is_file():
                    return self._surrounding(file, ["__init__.py"]), words[count:]
        return sorted(self._root.rglob("*.py")), []

    @functools.cached_property
    def _files(self) -> dict[Path, PurePath]:
        """Each file in the suite's folders that is not hidden, with its path in its folder."""
        files: dict[Path, PurePath] = {}
        for place in self._ownership.suite:
            for folder, inner, names in os.walk(place):
                inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
                for name in names:
                    path = Path(folder, name)
                    is_visible = not name.startswith(".") and name not in STATED_ELSEWHERE
                    if is_visible and path.is_file() and not self._ownership.is_installed(path):
                        files[path] = path.relative_to(place)
        return files

    @functools.cached_property
    def _other_files(self) -> list[Path]:
        """The repository's files, outside asv's `benchmark_dir`, that could be data."""
        with contextlib.suppress(KbenchError):  # An existing environment needs no repository.
            listed = git.run(
                self._home, "ls-files", "-z", "--cached", "--others", "--exclude-standard"
            )
            paths = (self._home / name for name in listed.split("\0"))
            return [
                path
                for path in paths
                if not path.is_relative_to(self._root) and suite_data.may_be_data(path, self._home)
            ]
        return []

    def _named_files(self, texts: Collection[str]) -> Iterator[Path]:
        """Yields the files that these strings name.

        A child process or a C library opens its files unseen, so their names have to tell.
        """
        for path, inner in self._files.items():
            if path.suffix == ".py":  # Only as a script, since modules are followed part by part.
                is_named = any(text.rpartition("/")[2] == path.name for text in texts)
            else:
                is_named = any(_names_file(text, inner) for text in texts)
            if is_named:
                yield path
        # Elsewhere a word such as "docs" would name too much, so only a file's own name counts.
        names = {text.rpartition("/")[2] for text in texts}
        named = (path for path in self._other_files if path.suffix and path.name in names)
        yield from (path for path in named if path.is_file() and self._is_ours(path))

    def _reach(self, case: Case) -> _Reached:
        """Adds parts, and the modules that they import, until they use no new name."""
        ignored = frozenset(case.harness.get("unversioned", ()))
        files, named_as = self._start(case)
        modules: dict[Path, list[Part]] = {file: self._parts(file, ignored) for file in files}
        defined = {name for part in modules[files[0]] for names in part.needs for name in names}
        takes_all = not (named_as and named_as[0] in defined)  # It was generated, or renamed.
        if takes_all and not case.is_adapted:
            modules |= {
                file: self._parts(file, ignored) for file in sorted(self._root.rglob("*.py"))
            }
        used = set(named_as)
        kept: set[tuple[Path, int]] = set()

        def matters(part: Part) -> bool:
            if takes_all or (used & INDIRECT and not (part.is_a_benchmark or case.harness)):
                return True
            return not any(map(used.isdisjoint, part.needs))

        while True:
            new = [
                (file, number, part)
                for file, its_parts in modules.items()
                for number, part in enumerate(its_parts)
                if (file, number) not in kept and matters(part)
            ]
            if not new:
                break
            for file, number, part in new:
                kept.add((file, number))
                used |= part.names
                # A string such as "tests.fixtures" may name a plugin, or a module to load.
                dotted = (
                    text for text in part.names if "." in text and MODULE_NAME.fullmatch(text)
                )
                for name in (*part.imports, *dotted):
                    for path in self._imported(name, file):
                        modules[path] = self._parts(path, ignored)
        texts = (modules[file][number].text for file, number in sorted(kept))
        return _Reached(
            digest(filter(None, texts)), list(modules), sorted(set(self._named_files(used)))
        )

    def _of(self, case: Case) -> _Reached:
        if case.benchmark not in self._reached:
            self._reached[case.benchmark] = self._reach(case)
        return self._reached[case.benchmark]

    def fingerprint(self, case: Case) -> Fingerprint:
        """Returns all of the case's fingerprint that can be known without running it."""
        reached = self._of(case)
        values = case.about.get("values", ())[case.index : case.index + 1]
        flags = self._pytest_args if case.is_adapted else ()
        data = [*filter(None, values), *flags, *map(file_digest, reached.data)]
        return Fingerprint(
            code=reached.code[: suite_data.DIGITS],
            data=digest(data)[: suite_data.DIGITS] if data else "",
            confirmed=case.harness.get("confirmed", ""),
            recipe=self._recipe,
        )

    def _find_changed_since(self, commit: str, paths: Iterable[Path]) -> bool:
        names = [f":(literal){path}" for path in paths]
        try:
            git.run(self._home, "ls-files", "--error-unmatch", "--", *names)
            git.run(self._home, "diff", "--quiet", commit, "--", *names)
        except KbenchError:
            return True
        return False

    def is_unedited_since(self, case: Case, commit: str, run: int) -> bool:
        """For a result with no fingerprint, of that commit, whose run began at that millisecond.

        A file is unedited if it is older than the run, or as the commit has it. Code whose
        version has been confirmed is taken at its word.
        """
        reached = self._of(case)
        files = reached.data if case.harness.get("confirmed") else reached.modules + reached.data
        newer = tuple(path for path in files if 1000 * path.stat().st_mtime > run)
        return not (newer and self._changed_since(commit, newer))
