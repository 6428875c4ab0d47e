"""The flags that several commands share."""

import argparse
import contextlib
import math
import os
import re
from pathlib import Path

from ..project.settings import SCHEDULER, WORKERS, Settings


def _regex(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regex: {error}") from None


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def fraction(text: str) -> float:
    value = positive(text.removesuffix("%"))
    if text.endswith("%"):
        return value / 100
    if value >= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is ambiguous; write it as 5% or as 0.05")
    return value


def writable_file(text: str) -> Path:
    """Checked now, so that a slip does not cost the measurements."""
    path = Path(text).absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{str(path.parent)!r} is not a folder")
    return path


def _writable_folder(text: str) -> Path:
    path = Path(text).absolute()
    existing = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise argparse.ArgumentTypeError(f"cannot make a folder at {text!r}")
    return path


def add_profile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profile",
        metavar="DIR",
        type=_writable_folder,
        help="save both arms' HLO, Python profile and trace there, for each case that has changed",
    )


def add_cases(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-b",
        "--bench",
        metavar="REGEX",
        type=_regex,
        action="append",
        help="the cases to take, as for asv; may be repeated (default: all)",
    )


def add_selection(parser: argparse.ArgumentParser) -> None:
    add_cases(parser)
    add = parser.add_argument
    add("-E", "--environment", metavar="SPEC", help="asv's environment (default: its first)")
    add("--config", metavar="FILE", help="asv's configuration (default: the nearest)")


def whole_number(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_cluster(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--scheduler", metavar="ADDRESS", help="measure on the Dask cluster at this address")
    add(
        "--workers",
        metavar="N",
        type=whole_number,
        help="measure on N workers here, each with cores or a device of its own",
    )


def with_cluster(args: argparse.Namespace, settings: Settings) -> Settings:
    """The flags stand for the variables that plain asv takes, and win over them."""
    flags = {SCHEDULER: args.scheduler or "", WORKERS: str(args.workers or "")}
    return settings.with_variables(flags) if any(flags.values()) else settings
