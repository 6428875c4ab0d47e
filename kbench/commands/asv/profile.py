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

from ...history.store.writing import ResultFile
from ...measure import discovery
from ...measure.options import Options
from ...measure.testbed import Testbed
from ...project.project import Project
from .. import entry
from .measuring import EnvironmentRun, machine_and_environments, without_git


def _profile(
    testbed: Testbed, benchmark: str, revision: str | None, force: bool, options: Options
) -> bytes:
    machine, environments = machine_and_environments(testbed.project, options)
    if is_existing_only(environments):
        if revision:
            raise util.UserError("An existing environment cannot install a revision")
        testbed = without_git(testbed)
    project = testbed.project
    repo = get_repo(project.asv)
    repo.pull()
    try:
        commit = repo.get_hash_from_name(revision or project.branches[0])
    except NoSuchNameError as error:
        raise util.UserError(f"Unknown commit {error}") from None
    for env in environments if commit and not force else ():
        stored = ResultFile(project, machine, env, commit).results
        if stored.has_profile(benchmark):
            return bytes(stored.get_profile(benchmark))
    # The profile's format is that of the Python that made it.
    env = next(
        (env for env in environments if util.env_py_is_sys_version(env.python)), environments[0]
    )
    benchmarks = discovery.discover_one(testbed, env, [commit], benchmark)
    results = (
        EnvironmentRun(testbed, env, machine, benchmarks, options).measure_alone(commit).results
    )
    (name,) = benchmarks
    if not results.has_profile(name):
        raise util.UserError("no case of that benchmark ran, so there is no profile")
    return bytes(results.get_profile(name))


def main(
    project: Project,
    benchmark: str,
    revision: str | None,
    gui: str | None,
    output: str | None,
    force: bool,
    **flags: Any,
) -> Any:
    viewers = {
        viewer.name: viewer
        for viewer in util.iter_subclasses(ProfilerGui)
        if viewer.name and viewer.is_available()
    }
    if gui == "list":
        listed = (f"{name}: {viewer.description}" for name, viewer in viewers.items())
        return log.info("\n".join(["Available profiler GUIs:", *listed]))
    if gui and gui not in viewers:
        raise util.UserError(f"Unknown profiler GUI {gui}")
    options = Options(dry_run=True, profile=True, show_stderr=True, **flags)
    with entry.alone_with(project) as testbed:  # A browser that a viewer starts is to outlive this.
        profile = _profile(testbed, benchmark, revision, force, options)
    log.flush()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(output if output and not gui else f"{folder}/profile")
        path.write_bytes(profile)
        if gui:
            return viewers[gui].open_profiler_gui(str(path))
        if not output:
            pstats.Stats(str(path)).strip_dirs().sort_stats("cumulative").print_stats()
    return None
