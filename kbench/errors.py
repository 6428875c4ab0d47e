"""The errors that kbench shows as one line, without a traceback."""

import re


class KbenchError(Exception):
    """Something that the user has to mend. The message says what."""


class NothingMatches(KbenchError):
    """The patterns select no case."""


class MachineTrouble(KbenchError):
    """This machine cannot measure, where another could."""


def cause_in(text: str) -> str:
    """Returns the line of a traceback, or of a process's last words, that names the error."""
    lines = text.strip().splitlines() or [""]
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b|the process ", line)]
    return re.sub(r"^(\w+\.)+(?=\w+:)", "", (errors or lines)[-1])
