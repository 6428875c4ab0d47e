"""The asv plugin, named in asv.conf.json, so that plain asv commands need no wrapper.

asv has no hooks for any of this, so its functions are wrapped. That is why asv is pinned.
"""

import contextlib
import functools
import inspect
import itertools
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import asv.commands.compare
import asv.commands.find
import asv.commands.run
import asv.environment
import asv.runner
from asv import util
from asv.commands.publish import Publish
from asv.console import log
from asv.machine import Machine, MachineCollection
from asv.plugins.git import Git
from asv.plugins.virtualenv import Virtualenv

from . import environment, history, safeguards
from .errors import KbenchError
from .report import site

# The commands that build or measure, and would disturb a measurement.
EXCLUSIVE_COMMANDS = {"Run", "Continuous", "Find", "Profile", "Setup", "Check"}

Original = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces `owner.name` by `wrapper`, which is given the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, staticmethod(replacement) if inspect.ismethod(original) else replacement)


def notify(message: str) -> None:
    log.warning(message)
    log.flush()


def _machine_or_defaults(load: Original, name: str, _path: str | None = None) -> Any:
    """asv would ask questions on a new machine, or stop if there is no terminal."""
    try:
        return load(name, _path=_path)
    except util.UserError:
        return Machine.get_defaults() | {"machine": name}


def _check_patterns(patterns: str | list[str]) -> None:
    """asv would find out with a traceback, and only after building an environment."""
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise KbenchError(f"{pattern!r} is not a regular expression: {error}") from None


def use_data_cache(conf: Any) -> None:
    os.environ.setdefault("KBENCH_DATA_CACHE", str(Path(conf.env_dir).resolve().parent / "data"))


def _run_command(run: Original, conf: Any, args: Any) -> Any:
    use_data_cache(conf)
    os.environ["KBENCH_QUICK"] = "1" if getattr(args, "quick", False) else ""
    try:
        with contextlib.ExitStack() as stack:
            history.require_git()
            _check_patterns(getattr(args, "bench", None) or [])
            if run.__qualname__.partition(".")[0] in EXCLUSIVE_COMMANDS:
                stack.enter_context(safeguards.machine_to_ourselves(notify))
                safeguards.require_disk_space(Path(conf.env_dir))
            return run(conf, args)
    except KbenchError as error:
        raise util.UserError(str(error)) from None


def _commits_of_range(_: Original, repo: Any, spec: str) -> list[str]:
    return history.commits(Path(repo._path), spec, notify)


def _build_if_there_is_room(build: Original, args: tuple[Any, ...]) -> Any:
    safeguards.require_disk_space(Path(args[1].env_dir))
    return build(args)


def missing_hardware(benchmark: dict[str, Any], index: int) -> str | None:
    platform = environment.device().platform
    if benchmark.get("accelerator_only") and platform == "cpu":
        return "needs a GPU or a TPU"
    values = next(itertools.islice(itertools.product(*benchmark["params"]), index, None))
    implementation = dict(zip(benchmark["param_names"], values, strict=True)).get("implementation")
    needed = benchmark.get("implementation_platforms", {}).get(str(implementation).strip("'"))
    if needed not in (None, platform):
        return f"{implementation} runs on a {needed}, and this is a {platform}"
    return None


def _run_case(run: Original, benchmark: Any, spawner: Any, index: int, **options: Any) -> Any:
    """Half of the kernel cases are for other hardware. They would skip, but at a fork each."""
    if reason := missing_hardware(benchmark, index):
        return asv.runner.BenchmarkResult(
            [math.nan], [None], [None], 0, f"asv: skipped: {reason}", None
        )
    return run(benchmark, spawner, index, **options)


def _find_past_broken_commits(find: Original, *args: Any, **kwargs: Any) -> Any:
    """`asv find` would crash on a commit that does not build. It can step round a failed one."""

    def install(install: Original, *args: Any) -> None:
        with contextlib.suppress(util.ProcessError):
            install(*args)

    def measure(measure: Original, benchmarks: Any, env: Any, results: Any, **options: Any) -> Any:
        if env.installed_commit_hash != results.commit_hash:
            return asv.runner.skip_benchmarks(benchmarks, env, results=results)
        return measure(benchmarks, env, results=results, **options)

    wrap(environment.JaxVirtualenv, "install_project", install)
    wrap(asv.commands.find, "run_benchmarks", measure)
    return find(*args, **kwargs)


def _shorten_ratios(show: Original, value: Any, unit: str, err: float | None = None) -> str:
    """asv prints every digit of a unit that it does not know."""
    if unit == "ratio" and isinstance(value, float):
        value = float(f"{value:.3g}")
    return show(value, unit, err=err)


@functools.cache
def setup() -> None:
    Virtualenv.tool_name = "plain-virtualenv"  # Leaves the name to JaxVirtualenv.
    wrap(asv.environment, "iter_matrix", environment.with_chosen_jax)
    wrap(asv.environment, "_parse_matrix_entries", environment.with_labels)
    wrap(asv.runner, "_run_benchmark_single_param", _run_case)
    wrap(asv.commands.run, "_do_build", _build_if_there_is_room)
    wrap(asv.commands.find.Find, "run", _find_past_broken_commits)
    wrap(Publish, "run", site.publish)
    wrap(util, "write_json", safeguards.write_atomically)
    wrap(util, "human_value", _shorten_ratios)
    wrap(asv.commands.compare, "human_value", _shorten_ratios)
    wrap(Git, "get_hashes_from_range", _commits_of_range)
    wrap(MachineCollection, "load", _machine_or_defaults)
    for command in util.iter_subclasses(asv.commands.Command):
        wrap(command, "run_from_conf_args", _run_command)
