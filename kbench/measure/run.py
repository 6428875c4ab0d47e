"""A run over a stretch of history, from its builds to its results."""

import dataclasses
import functools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence

from ..model.arms import Arm
from ..model.cases import COMPILE_TIME, Case
from ..model.results import Result
from ..project.builds import Builds
from ..project.fingerprints import SuiteSources
from ..project.project import Project
from ..project.suite_data import SuiteData
from .case_run import CaseRun, UntilJudged
from .causes.largest_steps import Witness
from .events import Abandoned, Built, Deduplicated, Event, Measured, Measuring, Planned
from .experiment import Experiment
from .grouping import Foreknowledge, Grouping
from .host import Host
from .loop import BlockBegins, take_blocks
from .planning import Planner, StoredHistory
from .plans import Order, Plan, Terms, arms_by_case
from .runner import Begun, GivenUp, Runner, Task
from .survey import Survey, survey
from .testbed import Testbed

# For an environment that cannot install commits, whose results nothing pairs. asv's own interval
# is all that they have, and it needs three values.
UNPAIRED_BLOCKS = 3


def run(
    order: Order, builds: Builds, stored: StoredHistory, testbed: Testbed
) -> Generator[Event, None, None]:
    project = testbed.project

    # Build. The newest commit comes first, since discovering the suite has built that one.
    for commit in reversed(order.commits):
        builds.arm(commit)
        yield Built(commit, builds.seconds[commit], builds.failure(commit))

    # Plan: choose the stored commits that are timed again, to give the new results their scale.
    sources = SuiteSources.of(project, builds.ownership(), builds.recipe)
    plans = Planner(stored, builds, sources, order.commits).plans(order)
    yield Planned(plans, list(filter(None, map(builds.arm, order.commits))))
    if not plans:
        return

    terms = _terms(project, order, builds)
    timed_cases = max(1, sum(case.is_timed for case in plans))
    with testbed.runner(order.platform, order.options, timed_cases) as runner:
        # Deduplicate: find each case's key in each build.
        batches = [[plans[case] for case in cases] for cases in runner.batches(plans)]
        known = yield from survey(runner, batches, terms.deduplicate)
        work = {case: known.work(plan) for case, plan in plans.items()}
        yield Deduplicated(work, runner.measures_here)

        # Take blocks and judge, which each batch does on one host in `measure_batch`, and explain.
        tasks = [task for batch in batches for task in tasks_of(batch, terms, known, runner)]
        for task, item in runner.follow(runner.in_order(tasks)):
            if isinstance(item, Begun):
                yield Measuring(task.name)
            elif isinstance(item, GivenUp):
                yield Abandoned(task.cases, item.cause)
            else:
                yield dataclasses.replace(_explained(item, project), workers=runner.workers)


def _explained(family: Measured, project: Project) -> Measured:
    """The evidence comes with the results, and its causes need the repository."""
    for findings in family.evidence:
        results = family.results[findings.case]
        causes = findings.causes(project.checkout, project.rules)
        results[findings.b] = dataclasses.replace(results[findings.b], causes=causes)
    return dataclasses.replace(family, evidence=())


def _part_of(case: Case) -> str:
    """Names the part of its family that can be measured apart from the rest."""
    if case.is_compiled or case.is_baseline:
        if case.is_a_peak:
            return "the peaks of "
        if case.kind == COMPILE_TIME:
            return "compiling "
    return ""


def tasks_of(
    batch: Sequence[Plan], terms: Terms, known: Survey, runner: Runner
) -> Iterator[Task[Measured]]:
    """A cluster waits for its longest task, so there a batch on the CPU is divided."""
    is_divided = runner.width > 1 and not runner.conditions.is_slow_to_start
    parts: dict[str, list[Plan]] = {}
    for plan in batch:
        parts.setdefault(_part_of(plan.case) if is_divided else "", []).append(plan)
    for part, plans in parts.items():
        measure = functools.partial(measure_batch, plans, terms, known.of(plans))
        yield Task(measure, [plan.case for plan in plans], part, sum(map(known.work, plans)))


def measure_batch(
    plans: Sequence[Plan], terms: Terms, known: Foreknowledge, host: Host
) -> Iterator[Measured]:
    """Yields each family of the batch as soon as it has had its blocks."""
    experiment = Experiment(host, Grouping(host, arms_by_case(plans), terms.deduplicate, known))

    # Take blocks.
    rule = UntilJudged(CaseRun(plan, experiment, terms, host.conditions) for plan in plans)
    witness = Witness(host, terms.thresholds)
    for progress in take_blocks([experiment], rule):
        if isinstance(progress, BlockBegins) and progress.number == 1:
            _launch_servers(plans, host)
        for family in rule.newly_finished():
            # Judge.
            results = {case_run.plan.case: case_run.results() for case_run in family}
            its_plans = [case_run.plan for case_run in family]

            # Collect what explains the steps.
            evidence = witness.of_family(its_plans, results)
            if terms.with_profiles:
                _add_profiles(experiment, its_plans, results)
            seconds = {case: experiment.seconds[case] for case in results}
            measured = {case_run.plan.case: case_run.count_measured() for case_run in family}
            yield Measured(results, seconds, measured, evidence)


def _terms(project: Project, order: Order, builds: Builds) -> Terms:
    options = order.options
    usual_blocks = 0 if builds.can_install else UNPAIRED_BLOCKS
    seeks_causes = order.is_stored and not options.quick
    top = project.repo if project.home.is_relative_to(project.repo) else project.home
    return Terms(
        began=options.began,
        deduplicate=project.settings.deduplicate,
        least_blocks=int(options.attributes.get("rounds", usual_blocks)),
        suite_data=SuiteData(top, builds.ownership()),
        thresholds=project.thresholds if seeks_causes else None,
        with_profiles=options.profile,
    )


def _launch_servers(plans: Sequence[Plan], host: Host) -> None:
    """A run that takes a second block will take more, so their servers import all at once."""
    arm = next(arm for plan in plans for arm in plan.arms)
    host.workers.launch_servers(arm, [plan.case for plan in plans])


def _add_profiles(
    experiment: Experiment, plans: Iterable[Plan], results: Mapping[Case, dict[Arm, Result]]
) -> None:
    for plan in plans:
        of_the_case = results[plan.case]
        for arm, result in of_the_case.items():
            if result.record and not plan.operands:
                profile = experiment.profile(plan.case, arm)
                of_the_case[arm] = dataclasses.replace(result, profile=profile)
