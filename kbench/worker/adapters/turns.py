"""Lets a benchmark and its worker take turns in one process.

The benchmark runs in a greenlet of the main thread. A greenlet can be suspended only from its own
thread, so any other thread has the main one do it, by a signal. The main thread runs on between
turns, since the timed call may need it, as with an event loop.
"""

import queue
import signal
import threading
from collections.abc import Callable
from typing import Any

import greenlet

SIGNAL = signal.SIGURG  # Programs have little use for it, and it is harmless by default.
# A signal that arrives just before the main thread blocks does not wake it.
SECONDS_TO_SIGNAL_AGAIN = 0.02


class Turns:
    """`run` is the benchmark. It starts with the first `resume`."""

    def __init__(self, run: Callable[[], None]) -> None:
        self._worker = greenlet.getcurrent()
        self._benchmark = self._suspended = greenlet.greenlet(run)
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        signal.signal(SIGNAL, self._suspend_for_another_thread)

    @property
    def has_ended(self) -> bool:
        return bool(self._benchmark.dead)

    def resume(self, *answer: Any) -> Any:
        """For the worker. Returns the message with which the benchmark is next suspended."""
        return self._suspended.switch(*answer)

    def suspend(self, message: Any) -> Any:
        """For the benchmark, in any thread. Returns the answer with which it is resumed."""
        main = threading.main_thread()
        if threading.current_thread() is main:
            self._suspended = greenlet.getcurrent()
            return self._worker.switch(message)
        self._messages.put(message)
        while not self._messages.empty():
            signal.pthread_kill(main.ident or 0, SIGNAL)
            try:
                return self._answers.get(timeout=SECONDS_TO_SIGNAL_AGAIN)
            except queue.Empty:
                continue
        return self._answers.get()

    def _suspend_for_another_thread(self, *_: Any) -> None:
        if greenlet.getcurrent() is self._worker:
            return
        try:
            message = self._messages.get_nowait()
        except queue.Empty:
            return
        self._answers.put(self.suspend(message))
