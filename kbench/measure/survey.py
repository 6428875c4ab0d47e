"""Finds the keys of a run's compiled calls before anything is timed, and so what there is to do."""

import functools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence

from ..model.arms import Arm
from ..model.cases import Case
from ..model.results import NO_PROJECT_CODE, ONE_BUILD, ONE_KEY
from . import keys, sentinels
from .events import Keyed
from .grouping import Foreknowledge, has_a_program_key
from .host import Host
from .keys import Keys, installed
from .plans import Plan, arms_by_case
from .runner import GivenUp, Runner, Task


def _find(arms: Mapping[Case, Sequence[Arm]], host: Host) -> Iterator[Keys]:
    yield keys.find(host, arms)


def _has_nothing_to_tell_apart(plans: Sequence[Plan]) -> bool:
    """Whether it all comes down to one build, which has been measured before."""
    builds = {installed(arm) for plan in plans for arm in plan.all_arms}
    return len(builds) == 1 and any(plan.control for plan in plans)


def _in_order_of_history(plans: Iterable[Plan]) -> list[Arm]:
    return max((plan.all_arms for plan in plans), key=len)


def program_keys(runner: Runner, batches: Sequence[Sequence[Plan]]) -> Generator[Keyed, None, Keys]:
    """Yields how far it is, and returns the keys."""
    plans = [plan for batch in batches for plan in batch]
    if _has_nothing_to_tell_apart(plans):
        return {}
    tasks = []
    for batch in batches:
        every = arms_by_case(batch).items()
        compiled = {case: arms for case, arms in every if arms and has_a_program_key(case, arms)}
        if compiled:
            tasks.append(Task(functools.partial(_find, compiled), list(compiled), "the keys of "))
    found: Keys = {}
    for done, (_, of_a_batch) in enumerate(runner.results(tasks) if tasks else (), 1):
        if not isinstance(of_a_batch, GivenUp):
            found |= of_a_batch
        yield Keyed(done / len(tasks))
    if runner.conditions.quick:
        return found
    return sentinels.vouched(runner, found, _in_order_of_history(plans))


def foreknowledge(plans: Sequence[Plan], found: Keys) -> Foreknowledge:
    """Returns what concerns one batch."""
    return Foreknowledge(
        {case: found[case] for case in arms_by_case(plans) if case in found},
        [plan.case for plan in plans if plan.control_is_shared_for in (ONE_KEY, ONE_BUILD)],
    )


def groups_to_measure(plan: Plan, found: Keys, deduplicate: bool) -> int:
    """Returns how many arms the case is expected to be measured on."""
    case = plan.case
    if plan.operands:
        return 0
    if not deduplicate or case.reads_its_commit:
        return len(plan.arms)
    by_arm = found.get(case, {})
    marks = {by_arm.get(arm) or installed(arm) for arm in plan.arms}
    if all(isinstance(mark, keys.Key) and mark.is_a_skip for mark in marks):
        return 0
    needs_the_build = plan.control_is_shared_for not in ("", NO_PROJECT_CODE)
    is_likely_shared = case.harness and not (case.is_compiled or needs_the_build)
    count = 1 if is_likely_shared else len(marks)
    return 0 if count == 1 and plan.control else count


def work(plans: Mapping[Case, Plan], found: Keys, deduplicate: bool) -> dict[Case, float]:
    """Returns a guess at each case's share of the time."""
    return {case: groups_to_measure(plan, found, deduplicate) for case, plan in plans.items()}
