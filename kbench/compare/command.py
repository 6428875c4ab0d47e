"""The command line of `kbench compare`, and its exit codes."""

import argparse
import contextlib
import math
import os
import re
import sys
from pathlib import Path
from time import monotonic
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.config import Config
from asv.console import log

from .. import environment, history, plugin, run, safeguards
from ..errors import KbenchError
from . import cases, sides
from .output import Report
from .pairs import Mode
from .rounds import Comparison
from .server import Side

NOTHING_SLOWER, REGRESSION, DOES_NOT_BUILD = 0, 1, 125
LEAST_BUDGET_SECONDS, BUDGET_SECONDS_FOR_A_CASE = 170, 2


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


def _regex(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regex: {error}") from None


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
        "Exits 0 with nothing slower, 1 on a regression or a benchmark that fails only at B, "
        "2 on wrong use, and 125 when a commit does not build."
    )
    add = parser.add_argument
    add("a", metavar="A", help="the commit to compare against")
    add("b", metavar="B", nargs="?", help="the commit to judge (default: the working tree)")
    add("--jax", action="store_true", help="A and B are JAX releases, under the working tree")
    add(
        "-b",
        "--bench",
        metavar="REGEX",
        type=_regex,
        action="append",
        help="the benchmarks to run, as for asv; may be repeated (default: all)",
    )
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
    add(
        "--whole-processes",
        action="store_true",
        help="never run both sides at once, for a device that admits one process (as on a TPU)",
    )
    add("-E", "--environment", metavar="SPEC", help="asv's environment (default: its first)")
    add("--config", metavar="FILE", help="asv's configuration (default: the nearest)")


def _notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _build(conf: Config, args: argparse.Namespace) -> list[Side]:
    repo = Path(conf.repo).resolve()
    if args.jax:
        if args.b is None:
            raise KbenchError("--jax needs two releases, such as `--jax 0.10.2 0.12.1`")
        commit, releases = sides.working_tree(repo), (args.a, args.b)
        found = zip(releases, sides.jax_environments(conf, args.environment, releases), strict=True)
        return sides.build(
            conf, [(f"JAX {x}, Python {env.python}", env, commit) for x, env in found]
        )
    env, wanted = sides.environment(conf, args.environment), []
    for revision in (args.a, args.b):
        if revision is None:
            wanted.append(("the working tree", env, sides.working_tree(repo)))
        else:
            commit = history.resolve(repo, revision)
            subject = history.git(repo, "log", "-1", "--no-show-signature", "--format=%s", commit)
            wanted.append((f"{commit[:8]} {subject}", env, commit))
    return sides.build(conf, wanted)


def _mode(args: argparse.Namespace) -> Mode:
    platform = environment.device().platform
    if args.whole_processes or platform == "tpu":
        return "processes"
    return "slices" if (platform, sys.platform) == ("cpu", "linux") else "samples"


def _compare(conf: Config, args: argparse.Namespace) -> Report:
    def choose(benchmarks: list[Any]) -> list[cases.Case]:
        if chosen := list(cases.select(Benchmarks(conf, benchmarks, args.bench))):
            if not args.jax:
                cases.skip_baselines(chosen, args.bench or ())
            _notify(f"Comparing {sum(not case.ending for case in chosen)} cases")
            return chosen
        raise KbenchError(f"no benchmark matches {' or '.join(map(repr, args.bench or ['']))}")

    def budget(count: int) -> float:
        return args.budget or max(LEAST_BUDGET_SECONDS, BUDGET_SECONDS_FOR_A_CASE * count)

    Benchmarks.check_tree(conf.benchmark_dir)
    safeguards.require_disk_space(Path(conf.env_dir))
    plugin.use_data_cache(conf)
    with contextlib.redirect_stdout(sys.stderr):
        try:
            a, b = _build(conf, args)
        except sides.DoesNotBuild:
            safeguards.require_disk_space(Path(conf.env_dir))  # Then the commit is not to blame.
            raise
        finally:
            log.flush()
    started = monotonic()
    comparison = Comparison(
        [a, b], Path(conf.benchmark_dir).resolve(), args.threshold, _mode(args), _notify
    )
    found = comparison.run(choose, budget)
    return Report(a.title, b.title, args.threshold, round(monotonic() - started, 1), found)


def _write(path: Path, text: str) -> None:
    def write(name: str) -> None:
        Path(name).write_text(text, "utf-8")

    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        write(str(path))
    else:
        safeguards.write_atomically(write, path)


def main(args: argparse.Namespace) -> int:
    history.require_git()
    log.enable(False)
    plugin.setup()
    config = run.find_config(None, args.config)
    # A git hook sets these, and asv's checkouts would then be made in the user's own tree.
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"):
        os.environ.pop(name, None)
    try:
        with safeguards.machine_to_ourselves(_notify):
            conf = Config.load(str(config))
            with contextlib.chdir(config.parent):
                report = _compare(conf, args)
    except sides.DoesNotBuild as error:
        _notify(f"kbench: {error}")
        return DOES_NOT_BUILD
    except util.UserError as error:
        raise KbenchError(str(error)) from None
    if args.json:
        _write(args.json, report.json())
    if args.markdown:
        _write(args.markdown, report.markdown())
    report.print()
    return REGRESSION if any(case.is_regression for case in report.cases) else NOTHING_SLOWER
