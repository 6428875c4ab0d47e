"""`kbench regressions`: what is open in the stored results. It measures nothing."""

import argparse

from ..history import loading
from ..project.log import notify
from ..project.settings import Settings
from ..report import regressions as output
from ..system import git, safeguards
from . import entry
from .arguments import writable_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits 0 if clear, 1 with something open, 2 on wrong use, and 3 if not judged."
    add = parser.add_argument
    add("range", metavar="RANGE", nargs="?", help="only what began in this git range")
    add("--json", metavar="FILE", type=writable_file, help="write every case as JSON")
    add("--config", metavar="FILE", help="asv's configuration (default: the nearest)")


def main(args: argparse.Namespace, settings: Settings) -> int:
    with entry.opened_quietly(args.config, settings) as project:
        only = set(git.commits(project.repo, args.range, notify)) if args.range else None
        verdict = loading.verdict(project, only)
    if args.json:
        safeguards.write_text(args.json, output.as_json(verdict))
    print(*output.lines(verdict), sep="\n")
    return verdict.status
