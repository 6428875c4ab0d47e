"""`asv run`. It measures all commits of a case together."""

import collections
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from asv import environment as asv_environment
from asv import util
from asv.commands.run import Run
from asv.commands.setup import Setup
from asv.commands.show import Show
from asv.console import log
from asv.machine import Machine
from asv.repo import get_repo

from ...cluster import joining as clusters
from ...history.recording import Measurement, weight
from ...measure import deduplication
from ...measure import discovery as suite
from ...project import environment, machines
from ...report.progress import Progress, notify
from .options import Options, choose_commits, oldest_first

# Longer ranges are taken in stretches, which controls join. That bounds memory, and a kill's cost.
COMMITS_AT_ONCE = 24


def _prepare_all(
    measurements: Sequence[Measurement], commits: Sequence[str], parallel: int
) -> None:
    """With -j, environments build side by side, but for those that share a folder."""
    by_folder = collections.defaultdict(list)
    for each in measurements:
        by_folder[each.builder.env.dir_name].append(each)

    def prepare(group: Sequence[Measurement]) -> None:
        for each in group:
            each.ledger.forget()
            each.prepare(commits)

    if parallel == 1:
        return prepare(measurements)
    pool = ThreadPoolExecutor(parallel if parallel > 0 else os.cpu_count())
    try:
        list(pool.map(prepare, by_folder.values()))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # An interrupt does not wait for builds.


def machine_and_environments(conf: Any, options: Options) -> tuple[dict[str, Any], list[Any]]:
    """What every measuring command begins with."""
    deduplication.is_on()  # A wrong value is refused before anything is built.
    if (cluster := clusters.current()) and not cluster.is_local:
        described = next(iter(cluster.pool.members.values())).seat.offer.machine
        machine = machines.of_a_pool(described, options.machine, conf.results_dir)
    else:
        machine = Machine.load(
            machine_name=options.machine, _path=options._machine_file, interactive=True
        )
    machine.save(conf.results_dir)
    if not (environments := list(asv_environment.get_environments(conf, options.env_spec))):
        raise util.UserError("No environments selected")
    return vars(machine), environments


def run(conf: Any, **flags: Any) -> int | None:
    """Returns 2 if something failed."""
    options = Options(**flags)
    machine, environments = machine_and_environments(conf, options)
    if options.range_spec is not None and not all(e.can_install_project() for e in environments):
        raise util.UserError(
            "No range spec may be specified if benchmarking in an existing environment"
        )
    if asv_environment.is_existing_only(environments) and options.set_commit_hash is None:
        conf.dvcs = "none"
    repo = get_repo(conf)
    if options.pull:
        repo.pull()
    if not (commits := oldest_first(repo, choose_commits(conf, repo, options))):
        raise util.UserError("No commit hashes selected")
    Setup.perform_setup(environments, parallel=options.parallel)
    benchmarks = suite.discover(conf, environments, commits[::-1], options.bench)
    benchmarks.save()
    if options.bench == ["just-discover"]:
        return 0
    if not benchmarks:
        raise util.UserError("No benchmarks selected")
    if options.set_commit_hash:
        commits = [repo.get_hash_from_name(options.set_commit_hash)]

    measurements = [Measurement(conf, env, machine, benchmarks, options) for env in environments]
    work = len(commits) * sum(weight(case) for each in measurements for case in each.cases)
    progress, has_results = Progress(work, options.show_stderr), False
    for stretch in util.iter_chunks(commits, COMMITS_AT_ONCE):
        _prepare_all(measurements, stretch, options.parallel)
        for each in measurements:
            each.measure(progress, len(stretch))
            has_results |= each.has_results(stretch)
            for commit in stretch if options.durations else ():
                spent = Show._get_durations([("", each.ledger.file(commit).results)], benchmarks)
                log.info(Run.format_durations(spent["", each.builder.env.name], options.durations))
        for each in measurements:
            each.builder.prune()
    for each in measurements:
        each.say_what_was_kept()
    if not any(each.wanted for each in measurements):
        notify(f"This machine's {environment.device().platform} can run none of these cases")
    elif not has_results:
        notify("Every case was skipped; --show-stderr gives the reasons")
    options._returns.update(
        benchmarks=benchmarks,
        environments=environments,
        machine_params=machine,
        commits=commits,
        has_results=has_results,
        is_unfinished=any(each.given_up for each in measurements),
        saved=any(each.ledger.saves for each in measurements),
        failures=[each.failures for each in measurements],
        losses=[each.losses for each in measurements],
    )
    return 2 if any(each.failures for each in measurements) else None
