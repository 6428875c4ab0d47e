"""`asv run`. It measures all commits of a case together."""

import argparse
import collections
import dataclasses
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from asv import util
from asv.commands.run import Run
from asv.commands.setup import Setup
from asv.commands.show import Show
from asv.console import log
from asv.environment import is_existing_only
from asv.repo import get_repo

from ...history.ranges import choose_commits, oldest_first
from ...history.recording import Recording
from ...measure import discovery
from ...measure.options import Options
from ...measure.testbed import Testbed
from ...project.log import notify
from ...project.project import Project
from ...project.selection import Selection
from ...project.settings import Settings
from ...report.progress import Progress
from ...report.tally import Tally
from ...units import counted
from .. import entry
from .measuring import EnvironmentRun, machine_and_environments, without_git

# Longer ranges are taken in stretches, which controls join. That bounds memory, and a kill's cost.
COMMITS_AT_ONCE = 24
SOMETHING_FAILED = 2


@dataclasses.dataclass(frozen=True)
class RunOutcome:
    commits: Sequence[str]
    machine: str
    runs: Sequence[EnvironmentRun]
    has_results: bool
    changes: Sequence[str]  # In words.

    @property
    def has_failed(self) -> bool:
        return any(run.recording.failures for run in self.runs)


def _build_side_by_side(runs: Sequence[EnvironmentRun], parallel: int) -> None:
    """For -j. Environments that share a folder still build in turn."""
    by_folder = collections.defaultdict(list)
    for run in runs:
        by_folder[run.env.dir_name].append(run)

    def build(sharing: Sequence[EnvironmentRun]) -> None:
        for run in sharing:
            run.build_ahead()

    pool = ThreadPoolExecutor(parallel if parallel > 0 else os.cpu_count())
    try:
        list(pool.map(build, by_folder.values()))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # An interrupt does not wait for builds.


def _print_durations(run: EnvironmentRun, commit: str, benchmarks: Selection, count: float) -> None:
    spent = Show._get_durations([("", run.ledger.file(commit).results)], benchmarks)
    log.info(Run.format_durations(spent["", run.env.name], count))


def _measure_stretches(
    runs: Sequence[EnvironmentRun],
    commits: Sequence[str],
    benchmarks: Selection,
    options: Options,
    settings: Settings,
    tally: Tally,
) -> bool:
    """Returns whether any of the commits has a result."""
    stretches: list[Sequence[str]] = list(util.iter_chunks(commits, COMMITS_AT_ONCE))
    progress = Progress(settings, options.show_stderr, len(stretches) * len(runs))
    has_results = False
    for stretch, following in zip(stretches, [*stretches[1:], ()], strict=True):
        for run in runs:
            run.ledger.forget()
            run.begin_stretch(stretch, following)
        if options.parallel != 1:
            _build_side_by_side(runs, options.parallel)
        for run in runs:
            run.measure(progress, tally)
            has_results |= run.recording.has_results(stretch)
            for commit in stretch if options.durations else ():
                _print_durations(run, commit, benchmarks, options.durations)
        for run in runs:
            run.prune()
    return has_results


def _say_what_was_kept(recording: Recording) -> None:
    if recording.kept:
        notify(
            f"Kept {counted(recording.kept, 'stored result')} in the place of a failure, a "
            "skip or a weaker measurement. `asv rm` removes a result."
        )
    if recording.not_appended:
        notify(
            f"Added nothing to {counted(recording.not_appended, 'result')} of an earlier "
            "method or suite. To replace them, run without --append-samples."
        )


def measure_range(testbed: Testbed, options: Options) -> RunOutcome | None:
    """Returns None if it was only to discover the suite."""
    tally = Tally()
    machine, environments = machine_and_environments(testbed.project, options)
    can_install = all(env.can_install_project() for env in environments)
    if options.range_spec is not None and not can_install:
        raise util.UserError(
            "No range spec may be specified if benchmarking in an existing environment"
        )
    if can_install:
        testbed.project.require_builds()
    if is_existing_only(environments) and options.set_commit_hash is None:
        testbed = without_git(testbed)
    project = testbed.project
    repo = get_repo(project.asv)
    if options.pull:
        repo.pull()
    commits = oldest_first(repo, choose_commits(project, repo, options))
    if not commits:
        raise util.UserError("No commit hashes selected")

    Setup.perform_setup(environments, parallel=options.parallel)
    benchmarks = discovery.discover(testbed, environments, commits[::-1], options.bench)
    benchmarks.save()  # type: ignore[no-untyped-call]
    if options.bench == ["just-discover"]:
        return None
    if not benchmarks:
        raise util.UserError("No benchmarks selected")
    if options.set_commit_hash:
        commits = [repo.get_hash_from_name(options.set_commit_hash)]

    runs = [EnvironmentRun(testbed, env, machine, benchmarks, options) for env in environments]
    has_results = _measure_stretches(runs, commits, benchmarks, options, project.settings, tally)
    for line in tally.costs():
        log.info(line)
    log.flush()
    for run in runs:
        _say_what_was_kept(run.recording)
    if not any(run.recording.runnable for run in runs):
        notify(f"This machine's {project.device().platform} can run none of these cases")
    elif not has_results:
        notify("Every case was skipped; --show-stderr gives the reasons")
    return RunOutcome(commits, machine["machine"], runs, has_results, tally.changes())


def main(project: Project, args: argparse.Namespace) -> int:
    with entry.alone_with(project) as testbed:
        outcome = measure_range(testbed, Options.of_asv_run(args))
    for line in outcome.changes if outcome else ():
        log.info(line)
    return SOMETHING_FAILED if outcome and outcome.has_failed else 0
