"""Alternates every few milliseconds even where one call takes far longer.

A shared machine changes speed within a tenth of a second, so two long calls in a row can differ by
15%. Here both calls are under way at once, and each process is stopped while the other has its
slice. This needs Linux, and work that stops with its process, which a GPU's does not.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

SLICE_SECONDS = 0.003
# Lets a process leave its core, so that the next one wakes there.
HANDOVER_SECONDS = 0.0001

Span = tuple[float, float]


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):  # Its server reports that it died.
        os.kill(pid, number)


def _is_working(pid: int) -> bool:
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            if b") R " in Path(f"/proc/{pid}/task/{thread}/stat").read_bytes():
                return True
    return False


def take_slices(
    pids: Sequence[int], start: Callable[[int], None], done: Callable[[int], bool], timeout: float
) -> list[list[Span]]:
    """Starts each process's work, and returns the spans in which it ran, once all are done."""
    spans: list[list[Span]] = [[] for _ in pids]
    deadline = time.monotonic() + timeout
    try:
        for which, pid in enumerate(pids):
            _signal(pid, signal.SIGSTOP)
            start(which)
        while not all(map(done, range(len(pids)))) and time.monotonic() < deadline:
            for which, pid in enumerate(pids):
                began = time.monotonic()
                _signal(pid, signal.SIGCONT)
                time.sleep(SLICE_SECONDS)
                # A sleep or a read would go on while it is stopped, and so cost it nothing.
                while not (done(which) or _is_working(pid)) and time.monotonic() < deadline:
                    time.sleep(HANDOVER_SECONDS)
                _signal(pid, signal.SIGSTOP)
                spans[which].append((began, time.monotonic()))
                time.sleep(HANDOVER_SECONDS)
    finally:
        for pid in pids:
            _signal(pid, signal.SIGCONT)
    return spans


def seconds_running(spans: Sequence[Span], start: float, end: float) -> float:
    return sum(max(0.0, min(end, stopped) - max(start, resumed)) for resumed, stopped in spans)
