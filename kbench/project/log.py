"""Lines for the user, through asv's log or beside it."""

from asv.console import log

from ..system import safeguards


def notify(message: str) -> None:
    log.warning(message)
    log.flush()


def say(message: str) -> None:
    log.flush()  # asv leaves its last line open.
    safeguards.say(message)
