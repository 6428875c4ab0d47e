"""Lines for the user, through asv's log or beside it."""

import re
from collections.abc import Callable
from typing import Any

from asv.console import log

from ..system import safeguards

# The end of a long environment's name, in one of asv's lines on setting it up.
LONG_NAME = re.compile(r"^((?:Building|Creating|Installing|Uninstalling) .*? \w+-py.{1,20})-.{20,}")


def with_short_names(
    asvs: Callable[..., None], logger: object, message: str, **options: Any
) -> None:
    """A run gives an environment's whole name once, where it begins to measure."""
    asvs(logger, LONG_NAME.sub(r"\1-…", message), **options)


def notify(message: str) -> None:
    log.warning(message)
    log.flush()


def say(message: str) -> None:
    log.flush()  # asv leaves its last line open.
    safeguards.say(message)
