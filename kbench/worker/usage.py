"""Notes what a case uses of its build: functions, module attributes, libraries and files.

It slows the process down for good, so only one that times nothing may do that.
"""

import contextlib
import functools
import inspect
import math
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from ..model.arms import Arm
from ..system.digests import digest
from .protocol import EVERY_NAME, ModuleUse, ProgramSize, Use, Watched, WatchedCase
from .watching import OpenedFiles

READERS_OF_ANNOTATIONS = ("annotationlib", "dataclasses", "typing")
CUSTOM_CALL = re.compile(r'custom_call @"?([\w.]+)|custom_call_target="([^"]+)')
# As StableHLO and as HLO write it.
SHAPE = re.compile(r"tensor<((?:\d+x)+)|\w\[(\d[\d,]*)\]")


def _size(program: str) -> ProgramSize:
    texts = {"".join(groups) for groups in SHAPE.findall(program)}
    shapes = (map(int, re.findall(r"\d+", text)) for text in texts)
    return ProgramSize(program.count("\n"), max(map(math.prod, shapes), default=0))


def calls_back(program: str) -> bool:
    """Such a program runs Python, which its text does not show."""
    return "callback" in program


def _state_of_the_process() -> set[tuple[str, str]]:
    """Returns the settings through which one call's code can change the speed of another's."""
    jax = sys.modules.get("jax")
    settings = {
        **os.environ,
        **(jax.config.values if jax else {}),
        "cores": sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else [],
        "niceness": os.nice(0),
        "threads": threading.active_count(),
        "switch interval": sys.getswitchinterval(),
    }
    return {(name, repr(value)) for name, value in settings.items()}


def _reads_annotations(frame: FrameType) -> bool:
    """Such code takes all of a module's names, and uses only those that the module names too."""
    module = frame.f_globals.get("__name__")
    is_inspects = module == "inspect" and frame.f_code.co_name == "get_annotations"
    return is_inspects or module in READERS_OF_ANNOTATIONS


class _Module:
    """One Python file of the build, from the moment at which it begins to run."""

    def __init__(self, frame: FrameType) -> None:
        self.entered: set[str] = set()
        self.calling_lines: set[int] = set()
        self._name = frame.f_globals.get("__name__", "")
        self._read = read = set[str]()

        class Overheard(ModuleType):
            def __getattribute__(self, name: str) -> Any:
                if not _reads_annotations(sys._getframe(1)):
                    read.add(EVERY_NAME if name == "__all__" else name)
                return super().__getattribute__(name)

        self._overheard = Overheard
        module = sys.modules.get(self._name)
        is_beginning = frame.f_code.co_name == "<module>" and type(module) is ModuleType
        if is_beginning and vars(module) is frame.f_globals:
            module.__class__ = Overheard

    def use(self) -> ModuleUse:
        was_overheard = type(sys.modules.get(self._name)) is self._overheard
        read = self._read if was_overheard else {EVERY_NAME}
        return ModuleUse(frozenset(self.entered), frozenset(read))


class Usage:
    """Begins before the build is imported. All names of files are relative to its packages."""

    def __init__(self, arm: Arm, opened: OpenedFiles) -> None:
        assert arm.built_packages
        self._opened, self._built = opened, arm.built_packages
        self._folder = f"{arm.packages}{os.sep}"
        self._name_in_the_build = functools.cache(self._find_in_the_build)
        self._libraries = [str(path.relative_to(self._built)) for path in self._built.rglob("*.so")]
        self._first_state = _state_of_the_process()
        self._modules: dict[str, _Module] = {}
        self._on_import: dict[str, ModuleUse] | None = None

    def _find_in_the_build(self, path: str) -> str | None:
        """The dependencies lie in the same folder."""
        name = path.removeprefix(self._folder)
        return name if name != path and (self._built / name).is_file() else None

    @contextlib.contextmanager
    def following_calls(self) -> Iterator[None]:
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(None)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        name = self._name_in_the_build(code.co_filename)
        if not name:
            return
        if name not in self._modules:
            self._modules[name] = _Module(frame)
        if code.co_flags & inspect.CO_OPTIMIZED:  # A function, and not a module or a class.
            self._modules[name].entered.add(code.co_qualname.partition(".<locals>")[0])
            if self._on_import is None:
                self._note_the_calling_line(frame)

    def _note_the_calling_line(self, frame: FrameType | None) -> None:
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame and (name := self._name_in_the_build(frame.f_code.co_filename)):
            self._modules[name].calling_lines.add(frame.f_lineno)

    def _module_uses(self) -> dict[str, ModuleUse]:
        return {name: module.use() for name, module in list(self._modules.items())}

    def end_the_import(self) -> None:
        if self._on_import is None:
            self._on_import = self._module_uses()

    def _loaded_libraries(self) -> frozenset[str] | None:
        """Returns None where the system does not say."""
        try:
            mapped = Path("/proc/self/maps").read_bytes()
        except OSError:
            return None
        # The system resolves any link in a path, so only its end is compared.
        return frozenset(
            name for name in self._libraries if os.fsencode(f"{os.sep}{name}\n") in mapped
        )

    def _so_far(self) -> Use:
        state = digest(sorted(_state_of_the_process() - self._first_state))
        return Use(self._module_uses(), self._loaded_libraries(), state)

    def _handlers(self, program: str, loaded: frozenset[str]) -> frozenset[str]:
        """Returns the libraries that hold the program's custom calls, and are no Python modules."""
        targets = {"".join(groups).encode() for groups in CUSTOM_CALL.findall(program)}
        imported = {self._name_in_the_build(file) for file in self._opened.new_modules()}
        contents = ((name, (self._built / name).read_bytes()) for name in loaded - imported)
        return frozenset(name for name, code in contents if any(map(code.__contains__, targets)))

    def of_a_case(self, program: str, was_run: bool) -> WatchedCase:
        program = program.replace(self._folder, "")
        use = self._so_far()
        handlers = self._handlers(program, use.libraries or frozenset())
        return WatchedCase(use, digest([program]), _size(program), handlers, was_run)

    def of_a_skip(self) -> WatchedCase:
        return WatchedCase(self._so_far(), is_skipped=True)

    def watched(self, cases: list[WatchedCase | None], outside: list[Path]) -> Watched:
        # A source that the importer opened and never ran has not compiled.
        imported = {self._name_in_the_build(file) for file in self._opened.by_the_importer}
        unrun = {name for name in imported if name and name.endswith(".py")} - self._modules.keys()
        opened = {self._name_in_the_build(file) for file in self._opened.by_others}
        return Watched(
            cases=cases,
            on_import=self._on_import or {},
            calling_lines={
                name: frozenset(module.calling_lines) for name, module in self._modules.items()
            },
            use=self._so_far(),
            opened=frozenset(filter(None, opened | unrun)),
            outside=outside,
        )
