"""The three verdicts of every command that judges, which are also its exit statuses."""

import enum


class Status(enum.IntEnum):
    CLEAR = 0
    SLOWER = 1  # Or failing, lost or wrong.
    NOT_JUDGED = 3

    @property
    def word(self) -> str:
        """Returns "clear", "slower" or "not judged"."""
        return self.name.lower().replace("_", " ")

    @classmethod
    def of(cls, is_slower: bool, is_judged: bool) -> "Status":
        """A slowdown that was found stands, whatever else went unjudged."""
        if is_slower:
            return cls.SLOWER
        return cls.CLEAR if is_judged else cls.NOT_JUDGED
