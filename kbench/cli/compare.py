"""The command line of `kbench compare`, and its exit codes."""

import argparse
import dataclasses
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from ..analysis.causes import inquiry
from ..asv_bridge import building, environment, progress, project, runners
from ..engine import deduplication
from ..engine.arms import Arm
from ..engine.comparison import Comparison, left_out, was_never_judged
from ..errors import KbenchError, NothingMatches
from ..model.changes import Change
from ..output.compare import CompareReport
from ..stats.design import gate
from ..system import git, safeguards
from ..system.settings import variables
from .arguments import add_cluster, add_selection, fraction, positive, with_cluster, writable_file

# git bisect skips a commit at 125.
NOTHING_SLOWER, REGRESSION, NOT_JUDGED, DOES_NOT_BUILD = 0, 1, 3, 125
LEAST_BUDGET_SECONDS, BUDGET_SECONDS_FOR_A_CASE = 170, 5


def _settings(text: str) -> dict[str, str]:
    """NAME=VALUE words. As in XLA_FLAGS, a word that starts no assignment continues the last."""
    found: dict[str, str] = {}
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise KbenchError(f"cannot read the setting {text!r}: {error}") from None
    for word in words:
        if assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word, re.DOTALL):
            found[name := assignment[1]] = assignment[2]
        elif found:
            found[name] += f" {word}"
        else:
            raise KbenchError(f"--settings takes NAME=VALUE, or '' for no change, and got {text!r}")
    if own := [name for name in found if name.startswith(("KBENCH_", "ASV_"))]:
        raise KbenchError(f"{own[0]} is a setting of the whole run, so A and B cannot differ in it")
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 0 with nothing slower; 1 when a case is slower, lost, or fails only at B; 2 on "
        "wrong use or kbench's own trouble; 3 when a case was never judged, or none matched; and "
        "125 when a commit does not build."
    )
    add = parser.add_argument
    add("a", metavar="A", help="the commit to compare against")
    add("b", metavar="B", nargs="?", help="the commit to judge (default: the working tree)")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--jax", action="store_true", help="A and B are JAX versions, under the working tree")
    instead(
        "--settings",
        action="store_true",
        help="A and B are environment variables, as 'NAME=VALUE' or '', under the working tree",
    )
    add_selection(parser)
    add_cluster(parser)
    add("--json", metavar="FILE", type=writable_file, help="write every result as JSON")
    add("--markdown", metavar="FILE", type=writable_file, help="write the table for a pull request")
    add(
        "--threshold",
        type=fraction,
        default=0.05,
        help="the change that counts, as 5%% or 0.05 (default: 5%%)",
    )
    add(
        "--budget",
        metavar="SECONDS",
        type=positive,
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
        help="never run A and B at once, for a device that admits one process (as on a TPU)",
    )


class DoesNotBuild(Exception):
    pass


def _build(conf: Any, title: str, env: Any, commit: str) -> tuple[Arm, Any]:
    if not env.can_install_project():
        raise KbenchError(f"asv cannot install a commit into {env.name}; name a virtualenv")
    builder = building.Builder(conf, env)
    if (arm := builder.arm(commit, title)) is None:
        raise DoesNotBuild(f"{title} does not build")
    builder.prune()
    return arm, env


def _under(conf: Any, spec: str | None, title: str, changes: dict[str, str]) -> tuple[Arm, Any]:
    with variables(**changes):
        commit = git.working_tree(Path(conf.repo).resolve())
        env = building.environment(environment.overridden(conf, changes), spec)
        return _build(conf, title or "no change", env, commit)


def _arms(conf: Any, args: argparse.Namespace) -> list[tuple[Arm, Any]]:
    """A and B, each with its environment. Both are parsed before either is built."""
    repo, both = Path(conf.repo).resolve(), (args.a, args.b)
    if args.settings:
        if args.b is None:
            raise KbenchError("--settings needs two, such as `--settings '' OMP_NUM_THREADS=1`")
        changes = list(zip(both, map(_settings, both), strict=True))
        return [_under(conf, args.environment, *each) for each in changes]
    if args.jax:
        if args.b is None:
            raise KbenchError("--jax needs two releases, such as `--jax 0.10.2 0.12.1`")
        commit = git.working_tree(repo)
        pairs = zip(both, building.jax_environments(conf, args.environment, both), strict=True)
        return [_build(conf, f"JAX {x}, Python {env.python}", env, commit) for x, env in pairs]
    env = building.environment(conf, args.environment)
    commits = [git.working_tree(repo) if x is None else git.resolve(repo, x) for x in both]
    return [
        _build(conf, git.title(repo, commit) if named else "the working tree", env, commit)
        for named, commit in zip(both, commits, strict=True)
    ]


def _compare(conf: Any, args: argparse.Namespace) -> CompareReport:
    deduplicate = deduplication.is_on()
    (a, _), (b, env) = _arms(conf, args)
    platform = project.platform_of(env)
    found = project.discover(conf, env, [b.commit, a.commit], args.bench)
    patterns = (args.bench or []) if a.runtime == b.runtime else None
    skipped = {case: x for case in found if (x := left_out(case, platform, patterns))}
    cases = [case for case in found if case not in skipped]
    budget = args.budget or max(LEAST_BUDGET_SECONDS, BUDGET_SECONDS_FOR_A_CASE * len(cases))

    def report(how_far: str, seconds_left: float) -> None:
        progress.say(f"{how_far}, at most {seconds_left:.0f} s left")

    started = monotonic()
    with runners.opened(conf, platform) as runner:
        runner.whole_processes |= args.whole_processes
        comparison = Comparison([a, b], gate(args.threshold, len(cases)), deduplicate)
        changes = comparison.run(runner, cases, budget, report)
        slower = [change.case for change in changes if change.is_slower]
        causes = inquiry.causes(runner, Path(conf.repo), slower, a, b)
    changes = [dataclasses.replace(change, causes=causes.get(change.case)) for change in changes]
    if any(change.verdict == "failed" for change in changes):
        safeguards.require_disk_space(Path(conf.env_dir))  # Then the commit is not to blame.
    seconds = round(monotonic() - started, 1)
    return CompareReport(a.title, b.title, args.threshold, seconds, [*changes, *skipped.values()])


def exit_status(changes: Sequence[Change], allow_lost: bool, bisect: bool) -> int:
    if any(x.is_regression and not (allow_lost and x.verdict == "lost") for x in changes):
        return REGRESSION
    verdicts = {change.verdict for change in changes}
    unjudged = verdicts == {"skipped"} or any(map(was_never_judged, changes))
    if bisect and (unjudged or verdicts & {"unsure", "failed"}):
        return DOES_NOT_BUILD
    return NOT_JUDGED if unjudged else NOTHING_SLOWER


def main(args: argparse.Namespace) -> int:
    try:
        with with_cluster(args), project.measuring(args.config) as conf:
            report = _compare(conf, args)
    except DoesNotBuild as error:
        safeguards.say(f"kbench: {error}")
        return DOES_NOT_BUILD
    except NothingMatches as error:
        if args.bisect:
            raise
        safeguards.say(f"kbench: {error}")
        return NOT_JUDGED
    if args.json:
        safeguards.write_text(args.json, report.json())
    if args.markdown:
        safeguards.write_text(args.markdown, report.markdown())
    print(report.text())
    return exit_status(report.changes, args.allow_lost, args.bisect)
