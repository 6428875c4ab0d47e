"""How a request to a child process ends when it has no answer."""

import dataclasses

FAILED, SKIPPED = "failed", "skipped"
# With this, a worker refuses a case that it cannot run while the project is withheld.
NEEDS_THE_BUILD = "needs the build"


@dataclasses.dataclass(frozen=True, eq=False)
class Ending:
    """Stands in the place of an answer. All requests that one death has ended share one object."""

    status: str
    cause: str

    @property
    def is_a_failure(self) -> bool:
        return self.status == FAILED


class Refusal(BaseException):
    """Ends a request with this status and cause, past any `except Exception` on the way."""

    def __init__(self, status: str, cause: str) -> None:
        super().__init__(status, cause)
        self.ending = Ending(status, cause)
