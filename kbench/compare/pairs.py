"""Measures cases in one pair of fresh processes, a child of each side's server."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Any

from .cases import Case, Ending, Pair
from .server import Reply, Server
from .verdicts import log_ratio

A, B = 0, 1
# Turns go on until the pair's own error is small beside the differences between processes, or
# until they have taken so long that a new pair would teach more.
LEAST_TURNS, ENOUGH_TURNS, MOST_TURNS = 2, 6, 200
SMALL_ERROR = 0.01
TURNS_SECONDS = 0.25

Outcome = Pair | Ending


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


def _neighbours(samples: dict[int, list[float]], first: int) -> list[float]:
    """The log ratio of every two samples in a row. Each side leads in turn, so drift cancels."""
    leader, follower = samples[first], samples[1 - first]
    in_a_row = [*zip(leader, follower, strict=True), *zip(leader[1:], follower, strict=False)]
    return [log_ratio(*(two if first == A else two[::-1])) for two in in_a_row]


def _turns(seconds: float) -> Iterator[int]:
    deadline = monotonic() + seconds
    for turn in range(1, MOST_TURNS + 1):
        yield turn
        if turn >= LEAST_TURNS and monotonic() > deadline:
            return


class Pairing:
    """The two sides' servers. Side `first` leads in everything."""

    def __init__(self, servers: Sequence[Server], first: int, whole_processes: bool) -> None:
        self._servers, self._order = servers, (first, 1 - first)
        self._whole_processes = whole_processes
        self._core: int | None = None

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
            if reply.status == "ok":
                self._core = reply.value[-1]
        return _checked(replies)

    def _at_once(self, case: Case, *request: Any) -> dict[int, Reply]:
        for side in self._order:
            self._servers[side].send(*request)
        return {side: self._servers[side].receive(case.timeout) for side in self._order}

    def _measure(self, case: Case) -> Pair:
        # A tracked time may be taken anywhere in its case, `setup` included.
        if self._whole_processes or not (case.is_timed or case.may_repeat):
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
        for turn in _turns(seconds):
            taken = self._in_turn(case)
            if turn == 1 and (calls := max(count for _, count, _ in taken.values())) > 1:
                _checked({x: self._ask(x, case, "match", taken[x][0], calls) for x in taken})
                taken = self._in_turn(case)
            for side, (value, _, _) in taken.items():
                samples[side].append(value)
            logs = _neighbours(samples, self._order[0])
            if turn >= ENOUGH_TURNS and _error_of_median(logs) < SMALL_ERROR:
                break
        return Pair(*map(statistics.median, (samples[A], samples[B], logs)))

    def _alone(self, side: int, case: Case) -> Reply:
        """The case's value from a process that has ended before the other side's starts."""
        reply = self._ask(side, case, "open", case.benchmark, case.index)
        values = []
        for _ in _turns(TURNS_SECONDS) if case.is_timed else [1]:
            if reply.status == "ok":
                reply = self._ask(side, case, "sample")
                values.append(reply.value)
        self._servers[side].end_child()
        return Reply("ok", statistics.median(values)) if reply.status == "ok" else reply
