"""The `kbench` command. Only the chosen subcommand is imported, as some must run without asv."""

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence

from .errors import KbenchError
from .system import safeguards

# Each is a module of this package with `add_arguments(parser)` and `main(args) -> int`.
COMMANDS = {
    "init": "set another JAX project up: asv's configuration, and a suite with one example",
    "run": "benchmark a range of commits, compare its ends and publish the site",
    "plan": "simulate the last run on a cluster with other numbers of workers",
    "list": "name the cases that this machine can run",
    "peers": "time the installed kernels beside XLA, NumPy, SciPy, PyTorch and the roofline",
    "check": "check and time every kernel on a new device, with nothing but JAX",
    "tune": "find the fastest correct implementation and tiles here, and store them",
    "compare": "give a paired verdict on two commits, JAX versions or settings",
    "blame": "find every commit, or JAX release, that made a case slower, and say why",
    "regressions": "list what is slower, failing or lost in the stored results",
    "accept": "stop listing what one commit made slower, failing or lost",
    "report": "publish asv's site, and the report page beside it",
    "versions": "check that each changed benchmark has a new version, or record that it needs none",
    "ci": "run one step of the GitHub workflows that `kbench init --github` writes",
}
PLACES = {"plan": "cluster.plan", "ci": "github.ci"}
PLACES |= {name: f"peers.commands.{name}" for name in ("peers", "check", "tune")}
BENCH_EXTRA = ("asv", "asv_runner", "jinja2", "packaging", "plotly", "tabulate", "virtualenv")
WRONG_USE, ENDS_A_BISECTION, INTERRUPTED = 2, 128, 130


def _dispatch(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="kbench", description="Follows a JAX project's speed.")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {
        name: commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in COMMANDS.items()
    }
    name = parser.parse_args(argv[:1]).command
    try:
        module = importlib.import_module(f"{__package__}.{PLACES.get(name, f'commands.{name}')}")
    except ImportError as error:
        if (package := str(error.name).partition(".")[0]) not in BENCH_EXTRA:
            raise
        raise KbenchError(f"{package} is missing; install kernellib's extra [bench]") from None
    module.add_arguments(parsers[name])
    args, others = parsers[name].parse_known_args(argv[1:])
    if hasattr(args, "others"):
        args.others = others
    elif others:
        parsers[name].error(f"unrecognized arguments: {' '.join(others)}")
    return module.main(args)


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
        # The suite's own error is told by name, since importing it would import JAX.
        if isinstance(error, KbenchError) or type(error).__name__ == "ManifestError":
            print(f"kbench: {error}", file=sys.stderr)
        elif safeguards.is_a_full_disk(error):
            print("kbench: the disk is full", file=sys.stderr)
        elif isinstance(error, PermissionError):
            print(f"kbench: {error.filename}: {error.strerror}", file=sys.stderr)
        else:
            traceback.print_exc()
        return trouble  # Python's own status, 1, would be taken for a regression.
