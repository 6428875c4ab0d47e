"""`kbench versions`: finds benchmarks whose code has changed while their version has not."""

import argparse
from pathlib import Path

from ..harness import manifest, suite, version_check, versioning
from ..project.settings import Settings
from ..system import safeguards


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Without --keep or --raise, it exits with 1 if {versioning.FILE} is outdated."
    parser.add_argument(
        "--suite",
        metavar="DIR",
        type=Path,
        default=Path(manifest.USUAL_SUITE),
        help="the suite (default: %(default)s)",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--keep", action="store_true", help="record all of today's code under the same versions")
    add("--raise", dest="names", metavar="NAME", nargs="+", help="give these a new version")


def main(args: argparse.Namespace, settings: Settings) -> int:
    package, path = suite.bind(args.suite.resolve()), args.suite / versioning.FILE
    if not (args.keep or args.names):
        complaint = version_check.complaint(package)
        print(complaint or f"{path} is up to date")
        return 1 if complaint else 0
    text = version_check.kept(package) if args.keep else version_check.raised(package, args.names)
    safeguards.write_text(path, text)
    print("Wrote", path)
    return 0
