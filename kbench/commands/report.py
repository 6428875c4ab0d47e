"""`kbench report`: `asv publish`, and the report page beside it."""

import argparse
from pathlib import Path

from ..project.settings import Settings
from . import entry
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


def main(args: argparse.Namespace, settings: Settings) -> int:
    html_dir = args.html_dir and str(Path(args.html_dir).resolve())
    with entry.opened(entry.find_config(None, args.config), settings) as project:
        elsewhere = project.configured(html_dir=html_dir) if html_dir else project
        published = publish.write(elsewhere, args.range)
    print("", *published.directions(), sep="\n")
    return 0
