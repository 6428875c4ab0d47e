"""For `kbench compare --cases`: one arm runs another case in the place of each."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ..errors import KbenchError
from ..model.cases import Case, CaseKey
from .children import Child

WORKLOADS_DIGEST = re.compile(r"@[0-9a-f]{6}(?=')")
SHARING = "order", "own_process", "shared_axes"


def _plain(name: str) -> str:
    """Nobody knows a workload's digest, and no two workloads have the same."""
    return WORKLOADS_DIGEST.sub("", name)


def _with_b_for_a(name: str, a: str, b: str) -> Iterator[str]:
    """Yields the name with all occurrences replaced, and then with each one alone."""
    if a in name:
        yield name.replace(a, b)
    for occurrence in re.finditer(re.escape(a), name):
        yield f"{name[: occurrence.start()]}{b}{name[occurrence.end() :]}"


def _for_the_pair(case: Case, partner: Case) -> Case:
    """Returns the case, kept from sharing a process if its partner may not share one."""
    if not case.harness or all(case.harness[key] == partner.harness.get(key) for key in SHARING):
        return case
    apart = {**case.harness, "order": None, "own_process": True}
    return dataclasses.replace(case, about={**case.about, "harness": apart})


def pairs(
    suite: Sequence[Case], chosen: Collection[Case], a: str, b: str
) -> dict[Case, Case | None]:
    """Returns each chosen case that has `a`, with the case that has `b` in its place, if any.

    Choosing either of two chooses both.
    """
    a, b = _plain(f"{a}'")[:-1], _plain(f"{b}'")[:-1]
    if not (a and b) or a == b:
        raise KbenchError("--cases needs two different parts of a name, such as `xla native`")
    as_chosen = {case: case for case in chosen}  # These know whether they were named in full.
    by_name = {_plain(case.name): as_chosen.get(case, case) for case in suite}
    partners: dict[Case, Case | None] = {}
    for name, case in by_name.items():
        partner = next(filter(None, map(by_name.get, _with_b_for_a(name, a, b))), None)
        if partner and (case in as_chosen or partner in as_chosen):
            is_named = case.is_named or partner.is_named
            ours = dataclasses.replace(_for_the_pair(case, partner), is_named=is_named)
            partners[ours] = dataclasses.replace(partner, is_named=is_named)
        elif a in name and case in as_chosen:
            partners[case] = None
    # `sort` is part of `sort_fast`, which needs no partner of its own.
    taken = set(partners.values())
    return {case: partner for case, partner in partners.items() if partner or case not in taken}


def why_incomparable(case: Case, partner: Case | None) -> str:
    if not partner:
        return "no case has that name"

    def quantity(either: Case) -> tuple[str, str, bool]:
        return either.about["type"], either.unit, either.is_a_peak

    return "" if quantity(case) == quantity(partner) else f"{partner.name} measures another thing"


class Substituting(Child):
    """Passes each request on to a worker, with the cases in it replaced."""

    def __init__(self, worker: Child, substitutes: Mapping[CaseKey, CaseKey]) -> None:
        self._worker, self._substitutes = worker, substitutes

    def deliver(self, method: str, args: Sequence[Any]) -> None:
        replaced = [self._substitutes[arg] if isinstance(arg, CaseKey) else arg for arg in args]
        self._worker.deliver(method, replaced)

    def receive(self, timeout: float | None) -> Any:
        return self._worker.receive(timeout)

    def output(self) -> str:
        return self._worker.output()

    def close(self) -> int | None:
        return self._worker.close()
