"""Collects the evidence of a case that has run in this process."""

import collections
import contextlib
import cProfile
import dataclasses
import hashlib
import importlib
import importlib.util
import os
import platform
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from types import CodeType
from typing import Any

from ..model.evidence import Evidence, Function, Program, Recordings
from ..model.sampling import CallSampler
from ..system import clocks
from . import hlo, recording, tracing

PROFILES, PROFILE_SECONDS = 3, 0.06
# asv_runner's and kbench's own frames are the same on both arms.
MEASURING = ("kbench/", "asv_runner/")


class Places:
    """Names a file as the repository or the package does, so that two arms' names agree."""

    def __init__(self, build: Path | None, project: str, *suites: Path) -> None:
        self._suites = tuple(f"{folder}{os.sep}" for folder in suites)
        ours = (*self._suites, *([f"{build}{os.sep}"] if build else []))
        installed = metadata.distributions(name=project, path=[str(build)]) if build else ()
        self._of_the_project = {str(file) for package in installed for file in package.files or ()}
        others = [*filter(os.path.isabs, sys.path), sysconfig.get_path("stdlib")]
        self._roots = sorted(
            [*ours, *(folder + os.sep for folder in others)], key=len, reverse=True
        )

    def short(self, path: str) -> str:
        return path.removeprefix(next((root for root in self._roots if path.startswith(root)), ""))

    def own_name(self, path: str) -> str | None:
        """Returns the short name of a file of the project or the suite, and None for others."""
        name = self.short(path)
        is_suites = path.startswith(self._suites) and "site-packages" not in Path(path).parts
        is_own = name in self._of_the_project or (is_suites and not name.startswith(MEASURING))
        return name if is_own else None


@contextlib.contextmanager
def executables() -> Iterator[list[Any]]:
    """Yields a list that collects all that XLA compiles meanwhile, whoever asks for it."""
    compiled: list[Any] = []
    if importlib.util.find_spec("jax") is None:
        yield compiled
        return
    compiler: Any = importlib.import_module("jax._src.compiler")
    compile_ = compiler.compile_or_get_cached

    def keep(*args: Any, **options: Any) -> Any:
        compiled.append(compile_(*args, **options))
        return compiled[-1]

    compiler.compile_or_get_cached = keep
    try:
        yield compiled
    finally:
        compiler.compile_or_get_cached = compile_


@contextlib.contextmanager
def own_lines_kept(places: Places) -> Iterator[None]:
    """Makes the operations of the project's `jit(inline=True)` functions keep their source lines.

    JAX gives them the caller's. Evaluating their jaxpr adds the same operations, with their own.
    It needs JAX to be imported already.
    """
    tracer: Any = sys.modules.get("jax._src.interpreters.partial_eval")
    inline = getattr(tracer, "inline_jaxpr_into_trace", None)
    if not inline:
        yield
        return

    def inline_with_lines(trace: Any, caller: Any, jaxpr: Any, consts: Any, *args: Any) -> Any:
        if not places.own_name(jaxpr.debug_info.func_filename or ""):
            return inline(trace, caller, jaxpr, consts, *args)
        with tracer.core.set_current_trace(trace):
            return tracer.core.eval_jaxpr(jaxpr, consts, *args)

    tracer.inline_jaxpr_into_trace = inline_with_lines
    try:
        yield
    finally:
        tracer.inline_jaxpr_into_trace = inline


def _text(executable: Any) -> str:
    return "\n".join(module.to_string() for module in executable.hlo_modules())


def handlers(sampler: CallSampler, compiled: Sequence[Any]) -> dict[str, float]:
    """Returns the seconds of each custom call's target, in programs for the CPU."""
    candidates = collections.defaultdict(set)
    for executable in compiled:
        for module in executable.hlo_modules() if executable.client.platform == "cpu" else ():
            for instruction, target in hlo.targets(module.to_string()).items():
                candidates[module.name, instruction].add(target)
    # Two programs may have one name, and a trace cannot tell those apart.
    targets = {place: " or ".join(sorted(names)) for place, names in candidates.items()}
    return recording.handler_seconds(sampler, targets) if targets else {}


def recordings(sampler: CallSampler | None, compiled: Sequence[Any], places: Places) -> Recordings:
    texts = list(dict.fromkeys(map(_text, compiled)))
    lines = [line for text in texts for line in hlo.comparable_lines(text, places.short)]
    if not sampler:
        return Recordings("\n".join(texts), lines)
    profiled = recording.python_profile(sampler)
    traced, _ = recording.trace(sampler, with_python=True)
    return Recordings("\n".join(texts), lines, profiled, traced)


def programs(compiled: Sequence[Any], places: Places) -> list[Program]:
    """Returns the distinct programs among the executables."""
    distinct: list[Program] = []
    for executable in compiled:
        memory = executable.get_compiled_memory_stats()
        operations = tuple(hlo.operations(_text(executable), places.short))
        program = Program(operations, memory.temp_size_in_bytes, memory.alias_size_in_bytes)
        if program not in distinct:
            distinct.append(program)
    return distinct


def _code_digest(code: CodeType) -> str:
    constants = [item.co_name if isinstance(item, CodeType) else item for item in code.co_consts]
    # The order of a set's text follows the hash seed.
    constants = [
        sorted(map(repr, item)) if isinstance(item, frozenset) else item for item in constants
    ]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:12]


def _profile(sampler: CallSampler, places: Places) -> Evidence:
    calls, seconds, deadline = 0, 0.0, time.monotonic() + PROFILE_SECONDS
    with clocks.Watch() as watch, cProfile.Profile() as profile:
        while not calls or time.monotonic() < deadline:
            started = time.perf_counter()
            sampler.sample()
            seconds += time.perf_counter() - started
            calls += sampler.calls or 1
    functions: dict[tuple[str, str], Function] = {}
    for entry in profile.getstats():
        code = entry.code
        if not isinstance(code, CodeType):
            continue
        path = places.short(code.co_filename)
        if path.startswith(MEASURING):
            continue
        built_in = sum(
            callee.inlinetime for callee in entry.calls or () if isinstance(callee.code, str)
        )
        before = functions.get((path, code.co_qualname), Function(0, "", 0, 0))
        functions[path, code.co_qualname] = Function(
            code.co_firstlineno,
            max(before.code, _code_digest(code)),
            before.calls + entry.callcount / calls,
            before.seconds + (entry.inlinetime + built_in) / calls,
            bool(places.own_name(code.co_filename)),
        )
    return Evidence(functions=functions, seconds=seconds / calls, lost=watch.lost * seconds / calls)


def profile(sampler: CallSampler, places: Places) -> Evidence:
    """Returns the least disturbed of a few profiles: a call's seconds, by function."""
    sampler.resume(sampler.calls or 1, 0)  # So that every sample has as many calls.
    best = min(
        (_profile(sampler, places) for _ in range(PROFILES)), key=lambda evidence: evidence.seconds
    )
    return dataclasses.replace(best, retraced=tracing.in_a_call(sampler, places.own_name))


def loaded_libraries(build: Path | None) -> dict[str, str]:
    """Returns the build's loaded libraries, or all of them where the system does not say."""
    maps = Path("/proc/self/maps")
    loaded = maps.read_bytes() if maps.exists() else None
    return {
        str(path.relative_to(build)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in (build.rglob("*.so*") if build else ())
        if build and (loaded is None or os.fsencode(path) in loaded)
    }


def packages() -> dict[str, str]:
    """Returns the versions of all but the project, whose version may name its commit."""
    # Of two with one name, the first is the one that is imported.
    versions = {
        package.name: package.version
        for package in reversed(list(metadata.distributions()))
        if not package.read_text("direct_url.json")
    }
    return versions | {"Python": platform.python_version()}
