"""Asks a worker for the suite's benchmarks."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from asv import util
from asv.benchmarks import Benchmarks
from asv.console import log
from asv.environment import Environment as AsvEnvironment
from asv.repo import NoSuchNameError, get_repo

from ..errors import KbenchError, cause_in
from ..model.adapters import GOOGLE, PYTEST
from ..model.arms import Arm
from ..model.cases import Benchmark
from ..model.endings import Ending
from ..project.adapted import Adapted
from ..project.building import Builder
from ..project.environment import platform_of
from ..project.project import Project
from ..project.selection import Selection
from ..worker.protocol import AdaptedRequests, SuiteRequests
from .children import SERVER_SECONDS
from .host import Host
from .runner import GivenUp, Runner, Task
from .testbed import Testbed

COMPLAINS = "complains"


def _candidates(project: Project, commits: Sequence[str]) -> Iterator[str]:
    """Yields in asv's order: the first commit, the tips of the branches and the others."""
    yield from commits[:1]
    for branch in () if project.builds_nothing else project.branches:
        with contextlib.suppress(NoSuchNameError):
            yield get_repo(project.asv).get_hash_from_name(branch)
    yield from commits[1:]


def _of_asv(arm: Arm, check: bool, host: Host) -> list[Benchmark] | Ending:
    with host.worker(arm, []) as worker:
        benchmarks = worker.ask(SERVER_SECONDS, SuiteRequests.discover)
        if isinstance(benchmarks, Ending) or not (check and benchmarks):
            return benchmarks
        if worker.ask(SERVER_SECONDS, SuiteRequests.check) is not True:
            return Ending(COMPLAINS, f"{worker.output()}Benchmark suite check failed.")
        return benchmarks


def _listing(
    arm: Arm, adapted: Adapted, check: bool, host: Host
) -> Iterator[list[Benchmark] | Ending]:
    """The task that lists the suite, in parts. It ends with the first part that fails."""
    # A script may configure JAX as it starts, so each gets a process of its own.
    parts: list[tuple[str, Sequence[Path]]] = [
        (GOOGLE, [file]) for file in adapted.files.get(GOOGLE, ())
    ]
    if PYTEST in adapted.files:
        parts.append((PYTEST, adapted.files[PYTEST]))
    answer = _of_asv(arm, check, host)
    yield answer
    for adapter, files in parts:
        if isinstance(answer, Ending):
            return
        with host.worker(arm, []) as worker:
            answer = worker.ask(SERVER_SECONDS, AdaptedRequests.discover_adapted, adapter, files)
        yield answer


def listed(
    project: Project, runner: Runner, arm: Arm, check: bool = False
) -> list[Benchmark] | Ending:
    """Returns the benchmarks. With `check`, it raises what `asv check` complains of."""
    task = Task(functools.partial(_listing, arm, project.layout.adapted, check))
    benchmarks = []
    for _, part in list(runner.results([task])):
        if isinstance(part, GivenUp):
            raise KbenchError(f"the suite could not be listed: {part.cause}")
        if isinstance(part, Ending):
            if part.status == COMPLAINS:
                raise KbenchError(part.cause)
            return part
        benchmarks += part
    return benchmarks


def _say_why_not(project: Project, ending: Ending) -> None:
    cause = cause_in(ending.cause)
    if cause.startswith("ManifestError: "):  # No commit can mend it.
        raise KbenchError(cause.removeprefix("ManifestError: "))
    log.error(project.settings.loggable(ending.cause))
    if missing := re.search(r"No module named '(\w+)'", ending.cause):
        log.error(f'If the suite needs {missing[1]}, add it to "req" in asv.conf.json\'s matrix')


def discover(
    testbed: Testbed,
    environments: Sequence[AsvEnvironment],
    commits: Sequence[str],
    patterns: Sequence[str] | None,
    check: bool = False,
) -> Selection:
    """Returns the suite, as it imports beside the first of the commits that builds and lets it."""
    project = testbed.project
    needs_a_package = not project.layout.adapted.files
    Benchmarks.check_tree(project.asv.benchmark_dir, require_init_py=needs_a_package)
    log.info("Discovering benchmarks")
    candidates = dict.fromkeys(_candidates(project, commits))
    for env, commit in itertools.product(environments, candidates):
        arm = Builder(project, env).arm(commit)
        if not arm:
            continue
        with testbed.runner(platform_of(env)) as runner:
            benchmarks = listed(project, runner, arm, check)
        if isinstance(benchmarks, Ending):
            _say_why_not(project, benchmarks)
            continue
        if "KBENCH_STATIC" in env.env_vars:  # It has a compiler and no device.
            benchmarks = [benchmark for benchmark in benchmarks if "compiler" in benchmark]
        return Selection(project, benchmarks, patterns)
    raise util.UserError("Failed to build the project and import the benchmark suite.")


def discover_one(
    testbed: Testbed, env: AsvEnvironment, commits: Sequence[str], pattern: str
) -> Selection:
    """Returns the one benchmark that matches. Its exact name wins over other matches."""
    matching = discover(testbed, [env], commits, [pattern])
    if pattern in matching:
        exact = rf"^{re.escape(pattern)}(\(|$)"
        return Selection(testbed.project, matching.of_the_suite.values(), [exact])
    if len(matching) != 1:
        trouble = "matches more than one benchmark" if matching else "benchmark not found"
        raise util.UserError(f"'{pattern}' {trouble}")
    return matching
