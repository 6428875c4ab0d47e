"""A footprint: what watching some cases in one build showed that they use, and their keys.

It serves every build that is the same in all that was used. Watching the cases there would run
the same code on the same files, and so end with the same keys.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from ..model.arms import Arm
from ..model.cases import Case
from ..system.digests import digest, path_digest
from ..worker.protocol import ModuleUse, ProgramSize, Use, Watched, WatchedCase
from . import executed_code
from .installed_files import InstalledFiles, installed_files

# What a series of a compiled call may say that it `depends_on`, if that is not all of running it.
THE_PROGRAM, COMPILING = "program", "compiling"


@dataclasses.dataclass(frozen=True)
class Key:
    """All that a case's value can depend on in a build."""

    own: str
    # All that importing the build runs, whether or not the case uses it. Sentinels may show that
    # two of these are as good as equal.
    imported: str = ""
    is_a_skip: bool = False
    program: str = dataclasses.field(default="", compare=False)  # Cases with one are twins.
    # To choose sentinels by, and to guess the time that is left.
    libraries: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    size: ProgramSize = dataclasses.field(default=ProgramSize(), compare=False)


def _files(arm: Arm) -> InstalledFiles:
    assert arm.build
    assert arm.built_packages
    return installed_files(arm.build, arm.built_packages)


@functools.lru_cache(64)
def _words(files: InstalledFiles) -> frozenset[str]:
    return frozenset[str]().union(*map(executed_code.words_in, files.sources.values()))


def _all_python(files: InstalledFiles, use: Use) -> str:
    """A call that is not compiled may take another path the thousandth time."""
    digests = []
    for name, source in files.sources.items():
        read = use.modules[name].read if name in use.modules else frozenset()
        digests.append((name, executed_code.whole(source, read | _words(files))))
    return digest(digests)


def _executed_python(files: InstalledFiles, modules: Mapping[str, ModuleUse]) -> str:
    return digest(
        (name, executed_code.executed(files.sources.get(name, b""), use))
        for name, use in sorted(modules.items())
    )


def _reached_python(files: InstalledFiles, watched: Watched, use: Use) -> str:
    """Only a module that every case imports is narrowed, since the sentinels import no other."""
    digests = []
    for name, module in sorted(use.modules.items()):
        source = files.sources.get(name, b"")
        if name not in watched.on_import:
            digests.append((name, executed_code.executed(source, module)))
        elif reached := executed_code.reached(source, module, watched.calling_lines[name]):
            digests.append((name, reached))
    return digest(digests)


def _key_of_a_program(
    files: InstalledFiles, watched: Watched, case: Case, seen: WatchedCase
) -> Key:
    use, depends_on = seen.use, case.about.get("depends_on")
    program = digest([seen.program, use.state])
    if depends_on == THE_PROGRAM:
        return Key(program, program=program)
    libraries = use.libraries
    if depends_on == COMPILING and libraries:
        libraries -= seen.handlers
    python = _reached_python(files, watched, use)
    own = digest([program, python, files.but_python(libraries)])
    imported = _executed_python(files, watched.on_import)
    if case.is_a_peak:  # Any binding takes memory.
        return Key(digest([own, imported]), program=program, size=seen.size)
    return Key(own, imported, False, program, tuple(sorted(seen.handlers)), seen.size)


def _key_of_a_callback(files: InstalledFiles, watched: Watched, seen: WatchedCase) -> Key:
    """It has no twin, since two programs with one text may call back different functions."""
    use = seen.use
    used = _all_python(files, use), files.but_python(use.libraries), files.contents(watched.opened)
    return Key(digest([seen.program, use.state, *used]), size=seen.size)


@dataclasses.dataclass(frozen=True)
class Footprint:
    was_run: bool  # Some case was. Otherwise they were only lowered.
    use: Use
    opened: frozenset[str]
    outside: dict[str, str]  # The digests of the files that were read outside any build.
    file_names: str
    contents: str = ""  # A digest of all that was used of the build.
    keys: tuple[Key | None, ...] = ()  # None: that case could depend on anything.

    @classmethod
    def of(cls, arm: Arm, cases: Sequence[Case], watched: Watched) -> "Footprint":
        files = _files(arm)
        was_run = not cases[0].is_compiled or any(seen and seen.was_run for seen in watched.cases)
        outside = {str(path): path_digest(path) for path in watched.outside}
        footprint = cls(was_run, watched.use, watched.opened, outside, files.names)
        contents = footprint.contents_of(arm)

        def key(case: Case, seen: WatchedCase | None) -> Key | None:
            if seen is None:
                return None
            if seen.is_skipped:
                return Key("", is_a_skip=True)
            if not case.is_compiled:
                return Key(digest([contents, seen.use.state]))
            if seen.was_run:
                return _key_of_a_callback(files, watched, seen)
            return _key_of_a_program(files, watched, case, seen)

        keys = tuple(map(key, cases, watched.cases))
        return dataclasses.replace(footprint, contents=contents, keys=keys)

    def contents_of(self, arm: Arm) -> str:
        """Returns a digest of the same parts of another build."""
        files = _files(arm)
        if files.names != self.file_names:  # Code may ask which files there are.
            return files.names
        if self.was_run:
            python = _all_python(files, self.use)
        else:
            python = _executed_python(files, self.use.modules)
        others = files.but_python(self.use.libraries), files.contents(self.opened)
        return digest([files.names, python, *others])

    def serves(self, arm: Arm) -> bool:
        return self.contents_of(arm) == self.contents


class FootprintStore:
    """Keeps the footprints of one batch of cases for later runs. This one keeps none."""

    def read(self) -> list[Footprint]:
        return []

    def write(self, footprints: Sequence[Footprint]) -> None:
        """Takes the newest first."""
