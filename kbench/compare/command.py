"""The command line of `kbench compare`, and its exit codes."""

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from .. import history, safeguards
from ..arguments import add_selection
from ..asv_bridge import building, commands, suite
from ..errors import KbenchError, NothingMatches
from ..measure.builds import Side, sharing_is_on
from ..measure.sets import Bench, mode_for
from . import cases
from .output import Report
from .rounds import Comparison

# git bisect skips a commit at 125.
NOTHING_SLOWER, REGRESSION, NOT_JUDGED, DOES_NOT_BUILD = 0, 1, 3, 125
LEAST_BUDGET_SECONDS, BUDGET_SECONDS_FOR_A_CASE = 170, 5


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _fraction(text: str) -> float:
    value = _positive(text.removesuffix("%"))
    if text.endswith("%"):
        return value / 100
    if value >= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is ambiguous; write it as 5% or as 0.05")
    return value


def _file(text: str) -> Path:
    """Checked now, so that a slip does not cost the measurements."""
    path = Path(text).absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{str(path.parent)!r} is not a folder")
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 0 with nothing slower; 1 when a case is slower, lost, or fails only at B; 2 on "
        "wrong use or kbench's own trouble; 3 when a case was never judged, or none matched; and "
        "125 when a commit does not build."
    )
    add = parser.add_argument
    add("a", metavar="A", help="the commit to compare against")
    add("b", metavar="B", nargs="?", help="the commit to judge (default: the working tree)")
    add("--jax", action="store_true", help="A and B are JAX releases, under the working tree")
    add_selection(parser)
    add("--json", metavar="FILE", type=_file, help="write every result as JSON")
    add("--markdown", metavar="FILE", type=_file, help="write the table for a pull request")
    add(
        "--threshold",
        type=_fraction,
        default=0.05,
        help="the change that counts, as 5%% or 0.05 (default: 5%%)",
    )
    add(
        "--budget",
        metavar="SECONDS",
        type=_positive,
        help=f"the time for measuring (default: {BUDGET_SECONDS_FOR_A_CASE} for each case, "
        f"and at least {LEAST_BUDGET_SECONDS})",
    )
    add("--allow-lost", action="store_true", help="pass a case that runs at A and not at B")
    add(
        "--bisect",
        action="store_true",
        help="for `git bisect run`: doubt exits 125, and kbench's own trouble 128",
    )
    add(
        "--whole-processes",
        action="store_true",
        help="never run both sides at once, for a device that admits one process (as on a TPU)",
    )


def _notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class DoesNotBuild(Exception):
    pass


def _wanted(conf: Any, args: argparse.Namespace) -> list[tuple[str, Any, str]]:
    """Each side's title, environment and commit."""
    repo = Path(conf.repo).resolve()
    if args.jax:
        if args.b is None:
            raise KbenchError("--jax needs two releases, such as `--jax 0.10.2 0.12.1`")
        commit, releases = history.working_tree(repo), (args.a, args.b)
        found = building.jax_environments(conf, args.environment, releases)
        pairs = zip(releases, found, strict=True)
        return [(f"JAX {x}, Python {env.python}", env, commit) for x, env in pairs]
    env, wanted = building.environment(conf, args.environment), []
    if not env.can_install_project():
        raise KbenchError(f"asv cannot install a commit into {args.environment}; name a virtualenv")
    for revision in (args.a, args.b):
        if revision is None:
            wanted.append(("the working tree", env, history.working_tree(repo)))
        else:
            commit = history.resolve(repo, revision)
            wanted.append((f"{commit[:8]} {history.subject(repo, commit)}", env, commit))
    return wanted


def _build(conf: Any, title: str, env: Any, commit: str) -> Side:
    builder = building.Builder(conf, env)
    if (side := builder.side(commit, title)) is None:
        raise DoesNotBuild(f"{title} does not build")
    builder.prune()
    return side


def _compare(conf: Any, args: argparse.Namespace) -> Report:
    share, wanted = sharing_is_on(), _wanted(conf, args)
    a, b = (_build(conf, *each) for each in wanted)
    env = wanted[1][1]
    platform = env.env_vars["KBENCH_DEVICE"]
    found = commands.discover(conf, env, [b.commit, a.commit], args.bench)
    findings = [cases.begin(case, platform) for case in found]
    if not args.jax:
        cases.skip_baselines(findings, args.bench or ())
    count = sum(not finding.ending for finding in findings)
    budget = args.budget or max(LEAST_BUDGET_SECONDS, BUDGET_SECONDS_FOR_A_CASE * count)

    def before_round(number: int, in_doubt: int, seconds_left: float) -> None:
        _notify(f"Round {number}: {in_doubt} in doubt, at most {seconds_left:.0f} s left")
        if a.python != b.python:  # Two servers' layouts do not cancel, so each set gets its own.
            workers.close()
        for side in (a, b):
            workers.launch(side, number - 1)
        workers.wait_for_imports()

    started = monotonic()
    with contextlib.closing(suite.Workers(conf, {})) as workers:
        bench = Bench(workers.start, "processes" if args.whole_processes else mode_for(platform))
        Comparison(bench, [a, b], args.threshold, share, before_round).run(findings, budget)
    if any(finding.verdict == "failed" for finding in findings):
        safeguards.require_disk_space(Path(conf.env_dir))  # Then the commit is not to blame.
    return Report(a.title, b.title, args.threshold, round(monotonic() - started, 1), findings)


def exit_status(findings: Sequence[cases.Finding], allow_lost: bool, bisect: bool) -> int:
    if any(x.is_regression and not (allow_lost and x.verdict == "lost") for x in findings):
        return REGRESSION
    verdicts = {finding.verdict for finding in findings}
    unjudged = verdicts == {"skipped"} or any(x.was_never_judged for x in findings)
    if bisect and (unjudged or verdicts & {"unsure", "failed"}):
        return DOES_NOT_BUILD
    return NOT_JUDGED if unjudged else NOTHING_SLOWER


def main(args: argparse.Namespace) -> int:
    config = commands.find_config(None, args.config)
    try:
        with (
            safeguards.machine_to_ourselves(_notify),
            contextlib.redirect_stdout(sys.stderr),
            commands.project(config) as conf,
        ):
            safeguards.require_disk_space(Path(conf.env_dir))
            report = _compare(conf, args)
    except DoesNotBuild as error:
        _notify(f"kbench: {error}")
        return DOES_NOT_BUILD
    except NothingMatches as error:
        if args.bisect:
            raise
        _notify(f"kbench: {error}")
        return NOT_JUDGED
    if args.json:
        safeguards.write_text(args.json, report.json())
    if args.markdown:
        safeguards.write_text(args.markdown, report.markdown())
    report.print()
    return exit_status(report.cases, args.allow_lost, args.bisect)
