"""Measures cases in one pair of fresh processes, a child of each side's server."""

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import monotonic, sleep
from typing import Any, Literal

from . import slicing
from .cases import Case, Ending, Pair
from .server import Reply, Server
from .verdicts import log_ratio

A, B = 0, 1
# Turns go on until the pair's own error is small beside the differences between processes, or
# until they have taken so long that a new pair would teach more.
ENOUGH_TURNS, MOST_TURNS = 6, 200
SMALL_ERROR = 0.01
TURNS_SECONDS = 0.25

LONG_CALL_SECONDS = 0.015

Outcome = Pair | Ending
# The finest unit in which the device lets the sides alternate.
Mode = Literal["slices", "samples", "processes"]


class _Ended(Exception):
    def __init__(self, replies: dict[int, Reply]) -> None:
        statuses = {reply.status for reply in replies.values()}
        verdict = "failed" if "failed" in statuses else "skipped"
        sides = [side for side, reply in replies.items() if reply.status == verdict]
        at = "both" if len(sides) == 2 else "AB"[sides[0]]
        self.ending = Ending(verdict, at, replies[max(sides)].value)


def _checked(replies: dict[int, Reply]) -> dict[int, Any]:
    if any(reply.status != "ok" for reply in replies.values()):
        raise _Ended(replies)
    return {side: reply.value for side, reply in replies.items()}


def _error_of_median(values: Sequence[float]) -> float:
    lower, _, upper = statistics.quantiles(values)
    return 0.93 * (upper - lower) / len(values) ** 0.5


def _most_cores_are_idle() -> bool:
    """If not, a side that followed the other to its core could land beside a busy stranger."""
    others = []
    for _ in range(3):
        sleep(0.001)
        try:
            others.append(int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1)
        except OSError:
            return False
    return min(others) < (os.cpu_count() or 1) / 2


def _turns(seconds: float) -> Iterator[int]:
    """An even number, so that each side can lead as often."""
    deadline = monotonic() + seconds
    for turn in range(1, MOST_TURNS + 1):
        yield turn
        if turn % 2 == 0 and monotonic() > deadline:
            return


class Pairing:
    """The two sides' servers. Side `first` leads in everything."""

    def __init__(self, servers: Sequence[Server], first: int, mode: Mode) -> None:
        self._servers, self._order = servers, (first, 1 - first)
        self._mode = mode
        self._core: int | None = None
        self._follows = mode != "processes" and _most_cores_are_idle()

    def measure(
        self, cases: Sequence[Case], in_time: Callable[[], bool]
    ) -> Iterator[tuple[Case, Outcome]]:
        """The cases share processes. One that fails after another is tried in new ones."""
        waiting, shared = list(cases), False
        while waiting and in_time():
            try:
                outcome: Outcome = self._measure(waiting[0])
            except _Ended as ended:
                outcome = ended.ending
                self._end_children()
            failed = isinstance(outcome, Ending) and outcome.verdict == "failed"
            if not (failed and shared):
                yield waiting.pop(0), outcome
            shared = isinstance(outcome, Pair)
        self._end_children()

    def _end_children(self) -> None:
        for server in self._servers:
            server.end_child()

    def _ask(self, side: int, case: Case, *request: Any) -> Reply:
        self._servers[side].send(*request)
        return self._servers[side].receive(case.timeout)

    def _in_turn(self, case: Case) -> dict[int, Any]:
        """Each side starts on the core that the other left, as shared cores differ in speed."""
        replies = {}
        for side in self._order:
            replies[side] = reply = self._ask(side, case, "take_turn", self._core)
            if reply.status == "ok" and self._follows:
                self._core = reply.value["core"]
        return _checked(replies)

    def _in_slices(self, case: Case, earlier: dict[int, Any], turn_number: int) -> dict[int, Any]:
        """The lead changes with each turn: the side that follows finds the same code in cache."""
        order = self._order if turn_number % 2 else self._order[::-1]
        servers = [self._servers[side] for side in order]
        spans = slicing.take_slices(
            [earlier[side]["pid"] for side in order],
            lambda which: servers[which].send("take_turn", self._core),
            lambda which: servers[which].has_answered(),
            case.timeout,
        )
        turns = _checked({side: self._servers[side].receive(case.timeout) for side in order})
        for turn, own in zip(turns.values(), spans, strict=True):
            start = turn["ended"] - turn["seconds"]
            turn["seconds"] = slicing.seconds_running(own, start, turn["ended"])
        return turns

    def _at_once(self, case: Case, *request: Any) -> dict[int, Reply]:
        for side in self._order:
            self._servers[side].send(*request)
        return {side: self._servers[side].receive(case.timeout) for side in self._order}

    def _measure(self, case: Case) -> Pair:
        # A tracked time may be taken anywhere in its case, `setup` included.
        if self._mode == "processes" or not (case.is_timed or case.may_repeat):
            values = _checked({side: self._alone(side, case) for side in self._order})
            return Pair(values[A], values[B], log_ratio(values[A], values[B]))
        started = monotonic()
        opened = self._at_once(case, "open", case.benchmark, case.index)
        if any(reply.status != "ok" for reply in opened.values()):
            # Whether the other side works decides between "fails at B" and "fails at both".
            for side in [side for side, reply in opened.items() if reply.status == "ok"]:
                opened[side] = self._ask(side, case, "sample")
            raise _Ended(opened)
        if case.is_timed:
            return self._alternate(case, max(TURNS_SECONDS, monotonic() - started))
        values = _checked(self._at_once(case, "sample"))
        return Pair(values[A], values[B], log_ratio(values[A], values[B]))

    def _alternate(self, case: Case, seconds: float) -> Pair:
        samples: dict[int, list[float]] = {A: [], B: []}
        logs: list[float] = []
        # The first sample only warms up, and sizes the batch of a short call.
        if case.pairs and case.pairs[-1].a > LONG_CALL_SECONDS:
            first = _checked(self._at_once(case, "take_turn", None))
        else:
            first = self._in_turn(case)
        durations = [turn["seconds"] for turn in first.values()]
        sliced = (
            self._mode == "slices"
            and all(turn["is_one_call"] for turn in first.values())
            and LONG_CALL_SECONDS < min(durations) <= max(durations) < 2 * min(durations)
        )
        calls = max(turn["calls"] for turn in first.values())
        _checked({x: self._ask(x, case, "match", first[x]["seconds"], calls) for x in first})
        for count in _turns(seconds):
            taken = self._in_slices(case, first, count) if sliced else self._in_turn(case)
            for side, turn in taken.items():
                samples[side].append(turn["seconds"])
            logs.append(log_ratio(samples[A][-1], samples[B][-1]))
            if count > 1 and not sliced:  # Each side leads as often, so that drift cancels.
                a, b = (-1, -2) if self._order[0] == A else (-2, -1)
                logs.append(log_ratio(samples[A][a], samples[B][b]))
            if sliced and count % 2 == 0:  # The two leads' biases cancel in their mean.
                logs[-2:] = [statistics.fmean(logs[-2:])] * 2
            if count >= ENOUGH_TURNS and count % 2 == 0 and _error_of_median(logs) < SMALL_ERROR:
                break
        return Pair(*map(statistics.median, (samples[A], samples[B], logs)))

    def _alone(self, side: int, case: Case) -> Reply:
        """The case's value from a process that has ended before the other side's starts."""
        reply = self._ask(side, case, "open", case.benchmark, case.index)
        if case.is_timed and reply.status == "ok":
            reply = self._ask(side, case, "sample")
        values = []
        for _ in _turns(TURNS_SECONDS) if case.is_timed else [1]:
            if reply.status == "ok":
                reply = self._ask(side, case, "sample")
                values.append(reply.value)
        self._servers[side].end_child()
        return Reply("ok", statistics.median(values)) if reply.status == "ok" else reply
