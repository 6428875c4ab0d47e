"""The errors that kbench shows as one line, without a traceback."""

import re


class KbenchError(Exception):
    """Something that the user has to mend. The message says what."""


class NothingMatches(KbenchError):
    """The patterns select no case."""


class MachineTrouble(KbenchError):
    """This machine cannot measure, where another could."""


def abridged(text: str, longest: int) -> str:
    """Returns the text without its middle if it is too long. An error's reason tends to be last."""
    if len(text) <= longest:
        return text
    return f"{text[: longest // 3]} … {text[longest // 3 + 3 - longest :]}"


def cause_in(text: str) -> str:
    """Returns the line of a traceback, or of a process's last words, that names the error."""
    lines = text.strip().splitlines() or [""]
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b|the process ", line)]
    return re.sub(r"^(\w+\.)+(?=\w+:)", "", (errors or lines)[-1])
