"""`kbench report`: `asv publish`, and the report page beside it."""

import argparse
from pathlib import Path

from . import entry as project
from .asv import publish


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "range", metavar="RANGE", nargs="?", help="publish only this git range; by default, all"
    )
    parser.add_argument(
        "--config", metavar="FILE", help="by default the asv.conf.json here or above"
    )
    parser.add_argument(
        "-o", "--html-dir", metavar="DIR", help="publish here, not in the configured html_dir"
    )


def main(args: argparse.Namespace) -> int:
    html_dir = args.html_dir and str(Path(args.html_dir).resolve())
    with project.opened(project.find_config(None, args.config)) as conf:
        conf.html_dir = html_dir or conf.html_dir
        published = publish.write(conf, args.range)
    print("", *published.directions(), sep="\n")
    return 0
