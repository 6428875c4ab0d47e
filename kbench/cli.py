"""The `kbench` command. Only the chosen subcommand is imported, as some must run without asv."""

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import features
from .commands import environ
from .errors import KbenchError
from .system import safeguards


class Command(NamedTuple):
    module: str  # It has `add_arguments(parser)` and `main(args, settings) -> int`.
    summary: str
    uses_asv: bool = True


COMMANDS = {
    "init": Command(
        "commands.init",
        "set another JAX project up: asv's configuration, and a suite with one example",
    ),
    "run": Command(
        "commands.run", "benchmark a range of commits, compare its ends and publish the site"
    ),
    "plan": Command(
        "cluster.plan", "simulate the last run on a cluster with other numbers of workers"
    ),
    "list": Command("commands.list", "name the cases that this machine can run"),
    "peers": Command(
        "peers.commands.peers",
        "time the installed kernels beside XLA, NumPy, SciPy, PyTorch and the roofline",
        uses_asv=False,
    ),
    "check": Command(
        "peers.commands.check",
        "check and time every kernel on a new device, with nothing but JAX",
        uses_asv=False,
    ),
    "tune": Command(
        "peers.commands.tune",
        "find the fastest correct implementation and tiles here, and store them",
        uses_asv=False,
    ),
    "compare": Command(
        "commands.compare", "give a paired verdict on two commits, cases, JAX versions or settings"
    ),
    "blame": Command(
        "commands.blame", "find every commit, or JAX release, that made a case slower, and say why"
    ),
    "regressions": Command(
        "commands.regressions", "list what is slower, failing or lost in the stored results"
    ),
    "accept": Command(
        "commands.accept", "stop listing what one commit made slower, failing or lost"
    ),
    "report": Command("commands.report", "publish asv's site, and the report page beside it"),
    "versions": Command(
        "commands.versions",
        "check that each changed benchmark has a new version, or record that it needs none",
        uses_asv=False,
    ),
    "ci": Command(
        "github.ci", "run one step of the GitHub workflows that `kbench init --github` writes"
    ),
}
BENCH_EXTRA = {
    "asv",
    "asv_runner",
    "jinja2",
    "msgspec",
    "packaging",
    "plotly",
    "tabulate",
    "virtualenv",
}
WRONG_USE, ENDS_A_BISECTION, INTERRUPTED = 2, 128, 130


def _load(command: Command) -> Any:
    try:
        if command.uses_asv:
            importlib.import_module(f"{__package__}.plugin").setup()
        return features.load(command.module)
    except ImportError as error:
        package = str(error.name).partition(".")[0]
        if package not in BENCH_EXTRA:
            raise
        raise KbenchError(f"{package} is missing; install kernellib's extra [bench]") from None


def _dispatch(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="kbench", description="Follows a JAX project's speed.")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {
        name: commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, (module, summary, _) in COMMANDS.items()
        if features.is_present(module)
    }
    name = parser.parse_args(argv[:1]).command
    module = _load(COMMANDS[name])
    module.add_arguments(parsers[name])
    args, others = parsers[name].parse_known_args(argv[1:])
    if hasattr(args, "others"):
        args.others = others
    elif others:
        parsers[name].error(f"unrecognized arguments: {' '.join(others)}")
    return int(module.main(args, environ.read()))


@safeguards.ending_with_the_reader()
def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    trouble = ENDS_A_BISECTION if "--bisect" in argv else WRONG_USE
    safeguards.prepare_process()
    try:
        with safeguards.ending_with_the_reader():  # Before it can pass for kbench's own trouble.
            return _dispatch(argv)
    except KeyboardInterrupt:
        print("kbench: interrupted", file=sys.stderr)
        return INTERRUPTED
    except SystemExit as exit_:  # argparse's is WRONG_USE.
        raise SystemExit(trouble if exit_.code == WRONG_USE else exit_.code) from None
    except Exception as error:
        # The suite's error and asv's are told by name, since some commands import neither.
        if isinstance(error, KbenchError) or type(error).__name__ in ("ManifestError", "UserError"):
            print(f"kbench: {error}", file=sys.stderr)
        elif safeguards.is_a_full_disk(error):
            print("kbench: the disk is full", file=sys.stderr)
        elif isinstance(error, PermissionError):
            print(f"kbench: {error.filename}: {error.strerror}", file=sys.stderr)
        else:
            traceback.print_exc()
        return trouble  # Python's own status, 1, would be taken for a regression.
