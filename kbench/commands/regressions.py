"""`kbench regressions`: what is open in the stored results. It measures nothing."""

import argparse
import contextlib
import sys
from pathlib import Path

from ..report import regressions as output
from ..report.progress import notify
from ..report.site import index as site
from ..system import git, safeguards
from . import entry as project
from .arguments import writable_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits 0 if clear, 1 with something open, 2 on wrong use, and 3 if not judged."
    add = parser.add_argument
    add("range", metavar="RANGE", nargs="?", help="only what began in this git range")
    add("--json", metavar="FILE", type=writable_file, help="write every case as JSON")
    add("--config", metavar="FILE", help="asv's configuration (default: the nearest)")


def main(args: argparse.Namespace) -> int:
    config = project.find_config(None, args.config)
    with contextlib.redirect_stdout(sys.stderr), project.opened(config) as conf:
        only = set(git.commits(Path(conf.repo), args.range, notify)) if args.range else None
        verdict = site.verdict(conf, only)
    if args.json:
        safeguards.write_text(args.json, output.as_json(verdict))
    print(*output.lines(verdict), sep="\n")
    return verdict.status
