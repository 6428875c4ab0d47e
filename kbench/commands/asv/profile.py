"""`asv profile`, of the timed call alone."""

import pstats
import tempfile
from pathlib import Path
from typing import Any

from asv import util
from asv.asv_profiling import ProfilerGui
from asv.console import log
from asv.environment import is_existing_only
from asv.repo import NoSuchNameError, get_repo

from ...history.recording import Measurement
from ...history.store.writing import ResultFile
from ...measure import discovery as suite
from ...system import sweeper
from ...system.settings import variables
from .options import Options
from .run import machine_and_environments


def _profile(conf: Any, benchmark: str, revision: str | None, force: bool, flags: Any) -> bytes:
    options = Options(dry_run=True, profile=True, show_stderr=True, **flags)
    machine, environments = machine_and_environments(conf, options)
    if is_existing_only(environments):
        if revision:
            raise util.UserError("An existing environment cannot install a revision")
        conf.dvcs = "none"
    (repo := get_repo(conf)).pull()
    try:
        commit = repo.get_hash_from_name(revision or conf.branches[0])
    except NoSuchNameError as error:
        raise util.UserError(f"Unknown commit {error}") from None
    for env in environments if commit and not force else ():
        stored = ResultFile(conf.results_dir, machine, env, commit).results
        if stored.has_profile(benchmark):
            return stored.get_profile(benchmark)
    # The profile's format is that of the Python that made it.
    env = next((x for x in environments if util.env_py_is_sys_version(x.python)), environments[0])
    benchmarks = suite.discover_one(conf, env, [commit], benchmark)
    results = Measurement(conf, env, machine, benchmarks, options).measure_alone(commit).results
    if not results.has_profile(name := next(iter(benchmarks))):
        raise util.UserError("no case of that benchmark ran, so there is no profile")
    return results.get_profile(name)


def run(
    conf: Any,
    benchmark: str,
    revision: str | None,
    gui: str | None,
    output: str | None,
    force: bool,
    **flags: Any,
) -> Any:
    viewers = {x.name: x for x in util.iter_subclasses(ProfilerGui) if x.name and x.is_available()}
    if gui == "list":
        listed = (f"{name}: {viewer.description}" for name, viewer in viewers.items())
        return log.info("\n".join(["Available profiler GUIs:", *listed]))
    if gui and gui not in viewers:
        raise util.UserError(f"Unknown profiler GUI {gui}")
    profile = _profile(conf, benchmark, revision, force, flags)
    log.flush()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(output if output and not gui else f"{folder}/profile")).write_bytes(profile)
        if gui:
            with variables(**{sweeper.MARK: ""}):  # A browser that it starts is the user's.
                return viewers[gui].open_profiler_gui(str(path))
        if not output:
            pstats.Stats(str(path)).strip_dirs().sort_stats("cumulative").print_stats()
    return None
