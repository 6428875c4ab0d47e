"""The command line of `kbench compare`, and its exit codes."""

import argparse
import contextlib
import dataclasses
import re
import shlex
from pathlib import Path
from time import monotonic
from typing import Any

from ..errors import KbenchError, NothingMatches
from ..measure import choice, deduplication
from ..measure import testbed as runners
from ..measure.causes import inquiry
from ..measure.comparison import Comparison, left_out
from ..model.arms import Arm
from ..model.verdicts import Status
from ..project import building, environment, recipes, suite_edits
from ..project.adapted import Adapted
from ..report import progress
from ..report.compare import CompareReport
from ..stats.design import gate
from ..system import git, privacy, safeguards, settings
from . import entry as project
from .arguments import add_cluster, add_selection, fraction, positive, with_cluster, writable_file

BISECT_SKIPS = 125  # Also the status of a commit that does not build.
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
        "Exits 0 when clear; 1 when a case is slower, lost, or fails only at B; 2 on "
        "wrong use or kbench's own trouble; 3 when a case was not judged, or none matched; and "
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
        help="for `git bisect run`: an unsure case exits 125, and kbench's own trouble 128",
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
    if any(map(privacy.says_secret, changes)):  # The title goes into the reports.
        shown = settings.without_secret_values(changes)
        title = " ".join(f"{name}={value}" for name, value in shown.items())
    with settings.variables(**changes):
        commit = git.working_tree(Path(conf.repo).resolve())
        env = building.environment(environment.overridden(conf, changes), spec)
        recipes.give_settings(env, changes)  # Any of them may be read by the build.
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


def _suite_edits(conf: Any, args: argparse.Namespace, a: Arm, b: Arm) -> dict[str, list[str]]:
    """Returns, for each arm that is a commit, the suite's files that differ from those run."""
    if args.settings or args.jax:
        return {}
    repo = Path(conf.repo).resolve()
    places = [Path(conf.benchmark_dir), *Adapted.of(conf).places(conf.project)]
    commits = {"A": a.commit, "B": b.commit} if args.b else {"A": a.commit}
    return {name: suite_edits.since(repo, commit, places) for name, commit in commits.items()}


def _naming_the_settings(args: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a cause may show the values that the arms' titles show."""
    given = [*_settings(args.a), *_settings(args.b)] if args.settings else []
    return settings.variables(**{settings.DECLARED: " ".join([*settings.declared(), *given])})


def _compare(conf: Any, args: argparse.Namespace) -> CompareReport:
    deduplicate = deduplication.is_on()
    (a, _), (b, env) = _arms(conf, args)
    platform = project.platform_of(env)
    found, suite_cases = choice.discover(conf, env, [b.commit, a.commit], args.bench)
    edits = _suite_edits(conf, args, a, b)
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
        with _naming_the_settings(args):
            causes = inquiry.causes(runner, Path(conf.repo), slower, a, b)
    changes = [dataclasses.replace(change, causes=causes.get(change.case)) for change in changes]
    if any(change.verdict == "failed" for change in changes):
        safeguards.require_disk_space(Path(conf.env_dir))  # Then the commit is not to blame.
    seconds = round(monotonic() - started, 1)
    changes += skipped.values()
    return CompareReport(
        a.title, b.title, args.threshold, seconds, changes, suite_cases, args.allow_lost, edits
    )


def exit_status(report: CompareReport, bisect: bool) -> int:
    if not bisect or report.status is Status.SLOWER:
        return report.status
    # An unsure case that passes may still have the slowdown that the bisection seeks.
    is_unsure = any(change.verdict == "unsure" for change in report.changes)
    return Status.CLEAR if report.status is Status.CLEAR and not is_unsure else BISECT_SKIPS


def main(args: argparse.Namespace) -> int:
    try:
        with with_cluster(args), project.measuring(args.config) as conf:
            report = _compare(conf, args)
    except DoesNotBuild as error:
        safeguards.say(f"kbench: {error}")
        return BISECT_SKIPS
    except NothingMatches as error:
        if args.bisect:
            raise
        safeguards.say(f"kbench: {error}")
        return Status.NOT_JUDGED
    if args.json:
        safeguards.write_text(args.json, report.json())
    if args.markdown:
        safeguards.write_text(args.markdown, report.markdown())
    print(report.text())
    return exit_status(report, args.bisect)
