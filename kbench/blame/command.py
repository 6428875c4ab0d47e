"""The command line of `kbench blame`, and its exit codes."""

import argparse
import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import history, safeguards
from ..arguments import add_selection, fraction, positive, writable_file
from ..asv_bridge import commands, progress, suite
from ..causes import inquiry
from ..compare.command import NOT_JUDGED, NOTHING_SLOWER, REGRESSION
from ..errors import NothingMatches
from ..measure import findings as compared
from ..measure.builds import Side, sharing_is_on
from ..measure.cases import Case
from ..measure.sets import Bench
from ..measure.trials import Trial
from .output import Report
from .search import Search
from .timeline import Commits, Releases, Timeline, releases_between

BUDGET_SECONDS = 270


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 0 with nothing slower, 1 with something slower, 2 on wrong use or kbench's own "
        "trouble, and 3 when no case could be compared."
    )
    add = parser.add_argument
    add("good", metavar="GOOD", help="the older commit")
    add("bad", metavar="BAD", help="the newer commit")
    add("--jax", action="store_true", help="GOOD and BAD are JAX versions, under the working tree")
    add_selection(parser)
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
    findings = [compared.begin(case, platform) for case in cases]
    if not args.jax:
        compared.skip_baselines(findings, args.bench or ())
    return [finding.case for finding in findings if not finding.ending]


def _over_commits(conf: Any, args: argparse.Namespace) -> tuple[Commits, list[Case]]:
    timeline = Commits(conf, args.environment, args.good, args.bad)
    built = [side.commit for at in (len(timeline.names) - 1, 0) if (side := timeline.side(at))]
    found = commands.discover(conf, timeline.env, built or timeline.names[::-1], args.bench)
    return timeline, _comparable(found, commands.platform_of(timeline.env), args)


def _run_without_the_project(bench: Bench, cases: Sequence[Case], bare: Side) -> Iterator[Case]:
    for family in bench.batches(cases):
        trial = Trial(bench, dict.fromkeys(family, (bare,)))
        trial.take_set(dict.fromkeys(family, (bare,)), 0)
        yield from (case for case in family if not trial.ending(case, bare))


def _over_releases(
    conf: Any, args: argparse.Namespace, bench: Bench
) -> list[tuple[Timeline, list[Case]]]:
    """The project is built only if the suite, or one of the cases, needs it."""
    environments = releases_between(conf, args.environment, args.good, args.bad)
    env, commit = environments[args.bad], history.working_tree(Path(conf.repo).resolve())
    alone = Releases(conf, environments, None)
    bare = alone.side(len(environments) - 1)
    assert bare
    found = commands.discover_in(conf, bench, bare, args.bench)
    found = found or commands.discover(conf, env, [commit], args.bench)
    cases = _comparable(found, commands.platform_of(env), args)
    jax_only = list(_run_without_the_project(bench, cases, bare))
    others = [case for case in cases if case not in jax_only]
    return [(alone, jax_only), (Releases(conf, environments, commit), others)]


def _blame(conf: Any, args: argparse.Namespace) -> Report:
    share, searches = sharing_is_on(), list[Search]()
    with contextlib.ExitStack() as stack:
        workers = stack.enter_context(contextlib.closing(suite.Workers(conf, {})))
        bench = Bench.on(commands.platform(), workers.start)
        explain = functools.partial(inquiry.causes, bench, Path(conf.repo))
        if args.jax:
            parts = _over_releases(conf, args, bench)
        else:
            commits, cases = _over_commits(conf, args)
            stack.callback(commits.builder.prune)
            parts = [(commits, cases)]
        for timeline, cases in (part for part in parts if part[1]):
            search = Search(
                timeline, bench, args.threshold, explain, share, workers.prepare, progress.say
            )
            search.run(cases, args.budget - sum(each.seconds for each in searches))
            searches.append(search)
    if not any(len(ran) > 1 for search in searches for ran in search.ran.values()):
        safeguards.require_disk_space(Path(conf.env_dir))
        endings = (
            x for search in searches for own in search.endings.values() for x in own.values()
        )
        why = f": {first.strip().splitlines()[-1]}" if (first := next(endings, "")) else ""
        raise NothingMatches(f"no case ran at two points from {args.good} to {args.bad}{why}")
    return Report(searches)


def main(args: argparse.Namespace) -> int:
    try:
        with commands.measuring(args.config) as conf:
            report = _blame(conf, args)
    except NothingMatches as error:
        safeguards.say(f"kbench: {error}")
        return NOT_JUDGED
    if args.json:
        safeguards.write_text(args.json, report.json())
    if args.markdown:
        safeguards.write_text(args.markdown, report.markdown())
    print(report.text())
    return REGRESSION if any(each.is_sure for each in report.slowdowns) else NOTHING_SLOWER
