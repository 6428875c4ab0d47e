"""The flags that several commands share."""

import argparse
import re


def _regex(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regex: {error}") from None


def add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-b",
        "--bench",
        metavar="REGEX",
        type=_regex,
        action="append",
        help="the cases to take, as for asv; may be repeated (default: all)",
    )
    add("-E", "--environment", metavar="SPEC", help="asv's environment (default: its first)")
    add("--config", metavar="FILE", help="asv's configuration (default: the nearest)")
