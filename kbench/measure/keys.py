"""Finds each case's key in each build, and watches the cases in as few builds as it can."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence

from ..model.arms import Arm
from ..model.cases import Case
from ..model.endings import Ending
from ..worker.protocol import SuiteRequests
from .footprints import Footprint, Key
from .host import Host

WATCHED_AT_ONCE = 4

# An arm is missing where the case could depend on anything in the build.
Keys = dict[Case, dict[Arm, Key]]


def installed(arm: Arm) -> Hashable:
    """Returns what is equal for arms that run the same files in the same way."""
    return arm.runtime, arm.build


def xla_first(case: Case) -> tuple[bool, int, str]:
    """Orders the cases so that XLA's are lowered before any has loaded native code."""
    return case.params.get("implementation") != "'xla'", case.index, case.benchmark


def _watch(host: Host, cases: Sequence[Case], arms: Sequence[Arm]) -> Iterator[Footprint]:
    """Yields a footprint for each arm whose process survives."""
    are_programs = cases[0].is_compiled
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(host.worker(arm, cases)) for arm in arms]
        keys = [case.key for case in cases]
        asked = [worker.send(SuiteRequests.watch, keys, are_programs) for worker in workers]
        answers = [pending.result(cases[0].timeout) for pending in asked]
        for worker in () if are_programs else workers:
            worker.ask(cases[0].timeout, SuiteRequests.tear_down)
    for arm, watched in zip(arms, answers, strict=True):
        if not isinstance(watched, Ending):
            yield Footprint.of(arm, cases, watched)


def _serving(footprints: Sequence[Footprint], arm: Arm) -> Footprint | None:
    return next((footprint for footprint in footprints if footprint.serves(arm)), None)


def _next_to_watch(host: Host, footprints: Sequence[Footprint], arms: Sequence[Arm]) -> list[Arm]:
    """Returns some arms that, to go by the latest footprint, cannot serve each other."""
    if not footprints or host.conditions.whole_processes:
        return [arms[-1]]
    distinct = {footprints[0].contents_of(arm): arm for arm in arms}
    return list(distinct.values())[:WATCHED_AT_ONCE]


def _footprints(host: Host, cases: Sequence[Case], arms: Sequence[Arm]) -> list[Footprint]:
    """Returns enough to serve these arms, which share an environment."""
    store = host.workers.footprints(arms[0], cases)
    footprints = store.read()
    waiting = [arm for arm in arms if not _serving(footprints, arm)]
    while waiting:
        watched = _next_to_watch(host, footprints, waiting)
        new = list(_watch(host, cases, watched))
        footprints = new + footprints
        waiting = [arm for arm in waiting if arm not in watched and not _serving(new, arm)]
        if not waiting:
            store.write(footprints)
    return footprints


def find(host: Host, arms: Mapping[Case, Sequence[Arm]]) -> Keys:
    """Returns the keys of harness cases, which either are all compiled calls or are all not."""
    cases = sorted(arms, key=xla_first)
    builds = {installed(arm): arm for case in cases for arm in arms[case]}
    by_build: dict[Hashable, dict[Case, Key | None]] = {}
    for runtime in dict.fromkeys(arm.runtime for arm in builds.values()):
        sharing = [arm for arm in builds.values() if arm.runtime == runtime]
        footprints = _footprints(host, cases, sharing)
        for arm in sharing:
            if footprint := _serving(footprints, arm):
                by_build[installed(arm)] = dict(zip(cases, footprint.keys, strict=True))

    keys: Keys = {case: {} for case in cases}
    for case in cases:
        for arm in arms[case]:
            if key := by_build.get(installed(arm), {}).get(case):
                keys[case][arm] = key
    return keys
