"""Says something whenever a run has been silent for a while, as it is in a long case."""

import contextlib
import threading
from collections.abc import Callable
from time import monotonic
from typing import Self

QUIET_SECONDS = 30.0


class Heartbeat:
    """Within its context, a thread calls `speak`. The first `restart` begins the count."""

    def __init__(self, speak: Callable[[], None]) -> None:
        self._speak, self._lock, self._ended = speak, threading.Lock(), threading.Event()
        self._silent_since: float | None = None
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def held(self) -> contextlib.AbstractContextManager[bool]:
        """Returns a context in which it stays silent, so that the caller may print."""
        return self._lock

    def restart(self) -> None:
        self._silent_since = monotonic()

    def _beat(self) -> None:
        while not self._ended.wait(QUIET_SECONDS / 4):
            # A reader that has gone is for the run's own next line to report.
            with self._lock, contextlib.suppress(OSError):
                if self._silent_since and monotonic() > self._silent_since + QUIET_SECONDS:
                    self.restart()
                    self._speak()
