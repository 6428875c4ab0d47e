"""Finds out what a run has to do, before anything is timed: the skips, and each call's key."""

import dataclasses
import functools
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence

from ..model.arms import Arm
from ..model.cases import COMPILE_TIME, Case
from ..model.endings import Ending
from ..model.results import ONE_BUILD, ONE_KEY
from ..worker.protocol import ProgramSize, SuiteRequests
from . import keys, sentinels
from .children import SERVER_SECONDS
from .events import Keyed
from .grouping import Foreknowledge, has_a_program_key
from .host import Host
from .installed_files import brings_dependencies
from .keys import Keys, installed
from .plans import Plan, arms_by_case
from .runner import GivenUp, Runner, Task

# Usual seconds for one arm of a case. Only their ratios matter, since a run times its own pace.
OF_A_COUNT, OF_A_PEAK, OF_A_LONE_TIME, OF_A_COMPARED_TIME = 0.05, 0.1, 0.3, 0.7
# A program with this many lines, or elements in one array, takes twice as long.
MANY_LINES, MANY_ELEMENTS = 1000, 1 << 24


def _needs_the_build(plan: Plan) -> bool:
    return plan.control_is_shared_for in (ONE_KEY, ONE_BUILD)


@dataclasses.dataclass(frozen=True)
class Survey:
    skips: Mapping[Case, Ending] = dataclasses.field(default_factory=dict)  # At every commit.
    keys: Keys = dataclasses.field(default_factory=dict)
    deduplicate: bool = True

    def of(self, plans: Sequence[Plan]) -> Foreknowledge:
        """Returns what concerns one batch."""
        cases = arms_by_case(plans)
        return Foreknowledge(
            program_keys={case: self.keys[case] for case in cases if case in self.keys},
            need_the_build=[plan.case for plan in plans if _needs_the_build(plan)],
            skips={case: self.skips[case] for case in cases if case in self.skips},
        )

    def _arms_to_measure(self, plan: Plan) -> float:
        case, by_arm = plan.case, self.keys.get(plan.case, {})
        if plan.operands or case in self.skips:
            return 0
        if not self.deduplicate or case.reads_its_commit:
            return len(plan.arms)
        count = len({by_arm.get(arm) or installed(arm) for arm in plan.arms})
        if case.harness and not (case.is_compiled or _needs_the_build(plan)):
            # Without a control, only running it will show whether it needs one arm or every build.
            return 0 if plan.control else math.sqrt(count)
        return 0 if count == 1 and plan.control else count

    def work(self, plan: Plan) -> float:
        """Returns a guess at the seconds that a case will take."""
        case, arms = plan.case, self._arms_to_measure(plan)
        sizes = (key.size for key in self.keys.get(case, {}).values())
        size = next(sizes, ProgramSize())
        factor = 1 + size.lines / MANY_LINES
        if case.kind != COMPILE_TIME:
            factor += size.elements / MANY_ELEMENTS
        if case.unit == "seconds":
            return arms * factor * (OF_A_COMPARED_TIME if arms > 1 else OF_A_LONE_TIME)
        return arms * factor * (OF_A_PEAK if case.is_a_peak else OF_A_COUNT)


def _find_skips(cases: Sequence[Case], arm: Arm, host: Host) -> Iterator[dict[Case, Ending]]:
    with host.worker(arm.without_project(), cases) as worker:
        asked = [case.key for case in cases]
        skips = worker.ask(SERVER_SECONDS, SuiteRequests.early_skips, asked)
    if not isinstance(skips, Ending):
        yield {case: skips[case.key] for case in cases if case.key in skips}


def early_skips(runner: Runner, among: Iterable[Case], arm: Arm) -> dict[Case, Ending]:
    """Returns the cases that skip whatever the commit. It asks one process about them all."""
    cases = [
        case
        for case in among
        if case.harness and not (case.reads_its_commit or case.is_named)
        if not case.about.get("setup_cache_key")
    ]
    if not cases:
        return {}
    task = Task(functools.partial(_find_skips, cases, arm), cases, "the skips of ")
    answers = [skips for _, skips in runner.results([task]) if not isinstance(skips, GivenUp)]
    return answers[0] if answers else {}


def _skips(runner: Runner, plans: Sequence[Plan], arms: Sequence[Arm]) -> dict[Case, Ending]:
    if any(not arm.build or brings_dependencies(arm) for arm in arms):
        return {}
    return early_skips(runner, arms_by_case(plan for plan in plans if not plan.control), arms[-1])


def _find_keys(arms: Mapping[Case, Sequence[Arm]], host: Host) -> Iterator[Keys]:
    yield keys.find(host, arms)


def _keys(
    runner: Runner, batches: Sequence[Sequence[Plan]], skips: Mapping[Case, Ending]
) -> Generator[Keyed, None, Keys]:
    tasks = []
    for batch in batches:
        every = ((case, arms) for case, arms in arms_by_case(batch).items() if case not in skips)
        compiled = {case: arms for case, arms in every if arms and has_a_program_key(case, arms)}
        if compiled:
            tasks.append(Task(functools.partial(_find_keys, compiled), [*compiled], "the keys of "))
    found: Keys = {}
    for done, (_, of_a_batch) in enumerate(runner.results(tasks) if tasks else (), 1):
        if not isinstance(of_a_batch, GivenUp):
            found |= of_a_batch
        yield Keyed(done / len(tasks))
    return found


def survey(
    runner: Runner, batches: Sequence[Sequence[Plan]], deduplicate: bool
) -> Generator[Keyed, None, Survey]:
    """Yields how far it is, and returns what it has found."""
    plans = [plan for batch in batches for plan in batch]
    history = max((plan.all_arms for plan in plans), key=len)
    skips = _skips(runner, plans, history) if history else {}
    builds = {installed(arm) for plan in plans for arm in plan.all_arms}
    is_one_known_build = len(builds) == 1 and any(plan.control for plan in plans)
    if is_one_known_build or not deduplicate:
        return Survey(skips, {}, deduplicate)
    found = yield from _keys(runner, batches, skips)
    if not runner.conditions.quick:
        found = sentinels.vouched(runner, found, history)
    return Survey(skips, found)
