"""Gives every case in doubt one more pair in each round, until all are settled or time is up.

Children of one server share its address layout and hash seed, and so a bias. Each round therefore
starts new servers, and a case takes one replicate from a round however often it is measured there.
"""

import collections
import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from ..errors import KbenchError
from .cases import Case, Ending, Pair
from .pairs import Mode, Pairing
from .server import Server, Side
from .verdicts import LOOKS


@dataclasses.dataclass
class Comparison:
    sides: Sequence[Side]
    suite: Path
    threshold: float
    mode: Mode
    notify: Callable[[str], None] = print

    def run(
        self, choose: Callable[[list[Any]], list[Case]], budget: Callable[[int], float]
    ) -> list[Case]:
        """`choose` picks cases from asv's list, and `budget` gives the seconds for so many."""
        started = monotonic()
        with self._servers([]) as servers:
            cases = choose(self._discover(servers))
            self._count = sum(not case.ending for case in cases)
            self._deadline = started + budget(self._count)
            self._round(servers, [case for case in cases if not case.ending], 1, 0.0)
        for number in range(2, LOOKS[-1] + 1):
            doubtful = [case for case in cases if case.verdict == "unsure"]
            if not doubtful or not self._in_time():
                break
            left = self._deadline - monotonic()
            self.notify(f"Round {number}: {len(doubtful)} in doubt, at most {left:.0f} s left")
            started = monotonic()
            with self._servers(self._modules(doubtful)) as servers:
                # Once the first look has passed, a round measures for as long as it took to start.
                least_seconds = monotonic() - started if number > LOOKS[0] else 0.0
                self._round(servers, doubtful, number, least_seconds)
        for case in cases:
            if case.verdict == "unsure":
                case.judge(self.threshold, self._count, last=True)
        return cases

    def _in_time(self) -> bool:
        return monotonic() < self._deadline

    def _modules(self, cases: Sequence[Case]) -> list[str]:
        found = set()
        for case in cases:
            parts = case.benchmark.split(".")
            for module in (parts[:-1], parts[:-2]):
                if module and self.suite.joinpath(*module).with_suffix(".py").is_file():
                    found.add(".".join(module))
        return sorted(found)

    @contextlib.contextmanager
    def _servers(self, modules: Sequence[str]) -> Iterator[list[Server]]:
        hash_seed = random.randrange(1, 2**32)  # The same on both sides, so that it cancels.
        with contextlib.ExitStack() as stack:
            servers = [
                stack.enter_context(
                    contextlib.closing(Server(side, self.suite, modules, hash_seed))
                )
                for side in self.sides
            ]
            for server in servers:
                server.imported()
            yield servers

    def _discover(self, servers: Sequence[Server]) -> list[Any]:
        for server in reversed(servers):
            if (reply := server.imported()).status == "ok":
                return reply.value
        raise KbenchError(f"the suite does not import: {reply.value.splitlines()[-1]}")

    def _round(
        self, servers: Sequence[Server], cases: Sequence[Case], number: int, least_seconds: float
    ) -> None:
        started = monotonic()
        taken: dict[Case, list[Pair]] = collections.defaultdict(list)
        first = number % 2
        while cases and self._in_time():
            for group in _by_process(cases):
                pairing = Pairing(servers, first, self.mode)
                for case, outcome in pairing.measure(group, self._in_time):
                    if isinstance(outcome, Ending):
                        case.ending = outcome
                    else:
                        taken[case].append(outcome)
            if monotonic() - started >= least_seconds:
                break
            cases, first = [case for case in cases if not case.ending], 1 - first
        for case, pairs in taken.items():
            case.pairs.append(Pair.middle_of(pairs))
            count = len(case.pairs)
            if count in LOOKS or (case.may_repeat and count <= 2):
                case.judge(self.threshold, self._count)


def _by_process(cases: Sequence[Case]) -> list[list[Case]]:
    groups = collections.defaultdict(list)
    for case in random.sample(cases, len(cases)):
        groups[case.process].append(case)
    return list(groups.values())
