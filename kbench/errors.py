"""The errors that kbench shows as one line, without a traceback."""


class KbenchError(Exception):
    """Something that the user has to mend. The message says what."""


class NothingMatches(KbenchError):
    """The patterns select no case."""


class MachineTrouble(KbenchError):
    """This machine cannot measure, where another could."""
