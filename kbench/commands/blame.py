"""The command line of `kbench blame`, and its exit codes."""

import argparse
import contextlib
import functools
from collections.abc import Iterator, Sequence

from ..errors import NothingMatches
from ..history.blame.search import Search
from ..history.blame.timeline import Timeline
from ..history.blame.timelines import Commits, Releases, releases_between
from ..measure import choice
from ..measure.causes.inquiry import Inquiry
from ..measure.comparison import left_out
from ..measure.experiment import Experiment
from ..measure.grouping import Grouping
from ..measure.host import Host
from ..measure.runner import Runner, Task
from ..measure.testbed import Testbed
from ..model.arms import Arm
from ..model.cases import Case
from ..model.verdicts import Status
from ..project.environment import platform_of
from ..project.log import say
from ..project.settings import Settings
from ..report import profiles
from ..report.blame import BlameReport
from ..system import safeguards
from . import entry
from .arguments import (
    add_cluster,
    add_profile,
    add_selection,
    fraction,
    positive,
    with_cluster,
    writable_file,
)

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
    add_profile(parser)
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


def _over_commits(testbed: Testbed, args: argparse.Namespace) -> tuple[Commits, list[Case], int]:
    """Returns the commits, the cases to search, and the size of the suite."""
    timeline = Commits(testbed.project, args.environment, args.good, args.bad)
    ends = timeline.arm(len(timeline.names) - 1), timeline.arm(0)
    built = [arm.commit for arm in ends if arm]
    commits = built or timeline.names[::-1]
    chosen, suite = choice.discover(testbed, timeline.env, commits, args.bench)
    return timeline, _comparable(chosen, platform_of(timeline.env), args), len(suite)


def _run_without_the_project(cases: Sequence[Case], bare: Arm, host: Host) -> Iterator[Case]:
    experiment = Experiment(host, Grouping(host, dict.fromkeys(cases, (bare,))))
    experiment.take_block(dict.fromkeys(cases, (bare,)), 0)
    return (case for case in cases if not experiment.ending(case, bare))


def _over_releases(
    testbed: Testbed, args: argparse.Namespace, runner: Runner
) -> tuple[list[tuple[Timeline, list[Case]]], int]:
    """Returns the cases to search on each timeline, and the size of the suite.

    The project is built only if the suite, or one of the cases, needs it.
    """
    project = testbed.project
    environments = releases_between(project, args.environment, args.good, args.bad)
    env, commit = environments[args.bad], project.commit_to_run()
    alone = Releases(project, environments, None)
    bare = alone.arm(len(environments) - 1)
    assert bare
    unbuilt = choice.discover_in(project, runner, bare, args.bench)
    chosen, suite = unbuilt or choice.discover(testbed, env, [commit], args.bench)
    cases = _comparable(chosen, platform_of(env), args)
    if project.builds_nothing:
        return [(alone, cases)], len(suite)
    tries = (
        Task(functools.partial(_run_without_the_project, batch, bare), batch)
        for batch in runner.batches(cases)
    )
    jax_only = [case for _, case in runner.results(tries) if isinstance(case, Case)]
    others = [case for case in cases if case not in jax_only]
    return [(alone, jax_only), (Releases(project, environments, commit), others)], len(suite)


def _searches(testbed: Testbed, args: argparse.Namespace) -> tuple[list[Search], int]:
    """Returns the finished search of each timeline, and the size of the suite."""
    project, searches = testbed.project, list[Search]()
    _ = project.settings.deduplicate  # A wrong value is refused before anything is built.
    with contextlib.ExitStack() as stack:
        runner = stack.enter_context(testbed.runner(project.device().platform))
        if args.jax:
            parts, suite_cases = _over_releases(testbed, args, runner)
        else:
            commits, cases, suite_cases = _over_commits(testbed, args)
            stack.callback(commits.builder.prune)
            parts = [(commits, cases)]
        inquiry = Inquiry(runner, project.repo, project.rules, records=bool(args.profile))
        seconds_left, confirmations = args.budget, 0
        for timeline, cases in parts:
            if not cases:
                continue
            search = Search(
                timeline, runner, args.threshold, inquiry, project.settings, confirmations
            )
            for line in search.run(cases, seconds_left):
                say(line)
            searches.append(search)
            seconds_left, confirmations = seconds_left - search.seconds, search.confirmations
    if args.profile:
        say(profiles.save(args.profile, inquiry.recorded, by_arm=True))
    return searches, suite_cases


def _blame(testbed: Testbed, args: argparse.Namespace) -> BlameReport:
    searches, suite_cases = _searches(testbed, args)
    report = BlameReport(searches, suite_cases)
    of_each_case = [by_place for search in searches for by_place in search.endings.values()]
    endings = [ending for by_place in of_each_case for ending in by_place.values()]
    if any(ending.is_a_failure for ending in endings):
        safeguards.require_disk_space(testbed.project.env_dir)  # Then no commit is to blame.
    has_compared = any(len(ran) > 1 for search in searches for ran in search.ran.values())
    if not (has_compared or report.findings):
        last_words = endings[0].cause.strip().splitlines()[-1:] if endings else []
        trouble = f"no case ran at two points from {args.good} to {args.bad}"
        raise NothingMatches(": ".join([trouble, *last_words]))
    return report


def main(args: argparse.Namespace, settings: Settings) -> int:
    try:
        with entry.measuring(args.config, with_cluster(args, settings)) as testbed:
            report = _blame(testbed, args)
    except NothingMatches as error:
        safeguards.say(f"kbench: {error}")
        return Status.NOT_JUDGED
    if args.json:
        safeguards.write_text(args.json, report.json())
    if args.markdown:
        safeguards.write_text(args.markdown, report.markdown())
    print(report.text(settings.prints_in_colour))
    return report.status
