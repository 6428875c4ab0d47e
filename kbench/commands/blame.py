"""The command line of `kbench blame`, and its exit codes."""

import argparse
import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import NothingMatches
from ..history.blame.search import Search
from ..history.blame.timeline import Timeline
from ..history.blame.timelines import Commits, Releases, releases_between
from ..measure import choice, deduplication
from ..measure import testbed as runners
from ..measure.causes import inquiry
from ..measure.comparison import left_out
from ..measure.experiment import Experiment
from ..measure.runner import Runner, Task
from ..model.arms import Arm
from ..model.cases import Case
from ..model.verdicts import Status
from ..report import progress
from ..report.blame import BlameReport
from ..system import git, safeguards
from . import entry as project
from .arguments import add_cluster, add_selection, fraction, positive, with_cluster, writable_file

BUDGET_SECONDS = 270


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 0 when clear, 1 when a case became slower, began to fail or was lost, 2 on wrong "
        "use or kbench's own trouble, and 3 when a case or a commit was not judged."
    )
    add = parser.add_argument
    add("good", metavar="GOOD", help="the older commit")
    add("bad", metavar="BAD", help="the newer commit")
    add("--jax", action="store_true", help="GOOD and BAD are JAX versions, under the working tree")
    add_selection(parser)
    add_cluster(parser)
    add("--json", metavar="FILE", type=writable_file, help="write the culprits as JSON")
    add("--markdown", metavar="FILE", type=writable_file, help="write them for an issue")
    add(
        "--threshold",
        type=fraction,
        default=0.1,
        help="the slowdown that counts, as 10%% or 0.1 (default: 10%%, as in asv)",
    )
    add(
        "--budget",
        metavar="SECONDS",
        type=positive,
        default=BUDGET_SECONDS,
        help="after this much measuring, leave compile times, peaks and the sweep "
        f"(default: {BUDGET_SECONDS})",
    )


def _comparable(cases: Sequence[Case], platform: str, args: argparse.Namespace) -> list[Case]:
    patterns = None if args.jax else args.bench or []
    return [case for case in cases if not left_out(case, platform, patterns)]


def _over_commits(conf: Any, args: argparse.Namespace) -> tuple[Commits, list[Case], int]:
    """Returns the commits, the cases to search, and the size of the suite."""
    timeline = Commits(conf, args.environment, args.good, args.bad)
    built = [arm.commit for at in (len(timeline.names) - 1, 0) if (arm := timeline.arm(at))]
    commits = built or timeline.names[::-1]
    found, suite_cases = choice.discover(conf, timeline.env, commits, args.bench)
    return timeline, _comparable(found, project.platform_of(timeline.env), args), suite_cases


def _run_without_the_project(cases: Sequence[Case], bare: Arm, runner: Runner) -> Iterator[Case]:
    experiment = Experiment(runner, dict.fromkeys(cases, (bare,)))
    experiment.take_block(dict.fromkeys(cases, (bare,)), 0)
    return (case for case in cases if not experiment.ending(case, bare))


def _over_releases(
    conf: Any, args: argparse.Namespace, runner: Runner
) -> tuple[list[tuple[Timeline, list[Case]]], int]:
    """Returns the cases to search on each timeline, and the size of the suite.

    The project is built only if the suite, or one of the cases, needs it.
    """
    environments = releases_between(conf, args.environment, args.good, args.bad)
    env, commit = environments[args.bad], git.working_tree(Path(conf.repo).resolve())
    alone = Releases(conf, environments, None)
    bare = alone.arm(len(environments) - 1)
    assert bare
    unbuilt = choice.discover_in(conf, runner, bare, args.bench)
    found, suite_cases = unbuilt or choice.discover(conf, env, [commit], args.bench)
    cases = _comparable(found, project.platform_of(env), args)
    tries = (
        Task(functools.partial(_run_without_the_project, batch, bare), batch)
        for batch in runner.batches(cases)
    )
    jax_only = [case for _, case in runner.each(tries) if isinstance(case, Case)]
    others = [case for case in cases if case not in jax_only]
    return [(alone, jax_only), (Releases(conf, environments, commit), others)], suite_cases


def _blame(conf: Any, args: argparse.Namespace) -> BlameReport:
    deduplicate, searches = deduplication.is_on(), list[Search]()
    with contextlib.ExitStack() as stack:
        runner = stack.enter_context(runners.opened(conf, project.platform()))
        explain = functools.partial(inquiry.causes, runner, Path(conf.repo))
        if args.jax:
            parts, suite_cases = _over_releases(conf, args, runner)
        else:
            commits, cases, suite_cases = _over_commits(conf, args)
            stack.callback(commits.builder.prune)
            parts = [(commits, cases)]
        for timeline, cases in (part for part in parts if part[1]):
            search = Search(timeline, runner, args.threshold, explain, deduplicate, progress.say)
            search.confirmations = searches[-1].confirmations if searches else 0
            search.run(cases, args.budget - sum(each.seconds for each in searches))
            searches.append(search)
    report = BlameReport(searches, suite_cases)
    if any(places for search in searches for places in search.failures.values()):
        safeguards.require_disk_space(Path(conf.env_dir))  # Then no commit is to blame.
    has_compared = any(len(ran) > 1 for search in searches for ran in search.ran.values())
    if not (has_compared or report.findings):
        endings = (
            x for search in searches for own in search.endings.values() for x in own.values()
        )
        why = f": {first.strip().splitlines()[-1]}" if (first := next(endings, "")) else ""
        raise NothingMatches(f"no case ran at two points from {args.good} to {args.bad}{why}")
    return report


def main(args: argparse.Namespace) -> int:
    try:
        with with_cluster(args), project.measuring(args.config) as conf:
            report = _blame(conf, args)
    except NothingMatches as error:
        safeguards.say(f"kbench: {error}")
        return Status.NOT_JUDGED
    if args.json:
        safeguards.write_text(args.json, report.json())
    if args.markdown:
        safeguards.write_text(args.markdown, report.markdown())
    print(report.text())
    return report.status
