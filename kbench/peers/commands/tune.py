"""`kbench tune`: the fastest correct implementation and tiles for this device, for the library."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from ...commands.arguments import fraction
from ...errors import KbenchError, cause_in
from ...measure.comparison import Comparison
from ...measure.host import Conditions, Host
from ...measure.runner import LocalRunner
from ...model.cases import Case
from ...model.changes import Change
from ...model.verdicts import Status
from ...project.settings import Settings
from ...stats.design import gate
from ...system.labels import NO_TUNING, tuning_folder, tuning_variable
from ...units import counted, one_line
from .. import session
from ..protocol import KernelOptions, WorkloadFacts, WorkloadRequests
from ..session import Session

TODAYS: KernelOptions = {"implementation": None}
SECONDS_OF_A_STEP, SECONDS_OF_SCREENING, MOST_BLOCKS = 300, 1.0, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits 0 if every workload was settled, 2 on wrong use, and 3 if one was not."
    session.add_arguments(parser)
    parser.add_argument(
        "--threshold",
        type=fraction,
        default=0.05,
        help="by how much a choice must beat the untuned one, as 5%% or 0.05 (default: 5%%)",
    )


def _named(options: KernelOptions) -> str:
    tiles = (f"{name}={size}" for name, size in options.get("tiles", {}).items())
    return " ".join([options["implementation"] or "untuned", *tiles])


def _screen(
    asking: Session, name: str, candidates: Sequence[KernelOptions]
) -> tuple[KernelOptions, float] | None:
    """Returns the fastest of those that are right, and its time over the untuned one's.

    It is None if the untuned one, or every candidate, did not run.
    """
    asking.need(WorkloadRequests.load, name)
    for options in (TODAYS, *candidates):
        if ending := asking.ask(
            SECONDS_OF_A_STEP, WorkloadRequests.admit, _named(options), options
        ):
            print(f"  dropped {_named(options)}: {one_line(cause_in(ending.cause), 160)}")
    seconds = asking.need(WorkloadRequests.times, SECONDS_OF_SCREENING)
    running = [options for options in candidates if _named(options) in seconds]
    if not (running and _named(TODAYS) in seconds):
        return None
    best = min(running, key=lambda options: seconds[_named(options)])
    return best, seconds[_named(best)] / seconds[_named(TODAYS)]


def _confirm(
    asking: Session, name: str, platform: str, best: KernelOptions, threshold: float
) -> Change:
    """The fastest of many is flattered by its its_facts samples, so fresh workers decide."""
    asking.renew()  # A TPU admits one process.
    arms = [asking.arm(json.dumps(options)) for options in (TODAYS, best)]
    is_alone = platform == "tpu" or asking.variables.get("KBENCH_WHOLE_PROCESSES") == "1"
    runner = LocalRunner(Host(asking, Conditions(whole_processes=is_alone)))
    comparison = Comparison(arms, gate(threshold, 1, MOST_BLOCKS), deduplicate=False)
    (change,) = comparison.changes(runner, [Case(name, about={"type": "time", "unit": "seconds"})])
    return change


def _tune(
    asking: Session, name: str, facts: WorkloadFacts, threshold: float, folder: Path
) -> tuple[bool, str]:
    """Returns whether the workload was settled, and what became of its entry in the table."""
    candidates = asking.need(WorkloadRequests.tunings, name)
    if not candidates:
        return True, "has nothing to tune"
    screened = _screen(asking, name, candidates)
    if not screened:
        return False, "the table stays as it is: nothing could be compared"
    best, ratio = screened
    # An older entry was confirmed in fresh processes, so only the same test may remove it.
    if ratio >= 1 / (1 + threshold) and not any(folder.glob("*.json")):
        return True, "the untuned choice stays: nothing was faster"
    change = _confirm(asking, name, facts.platform, best, threshold)
    finding = f"{_named(best)} was {change.verdict} in fresh samples"
    if change.verdict in ("same", "slower"):
        asking.need(WorkloadRequests.store_tuning, name, None, folder)
        return True, f"takes the untuned choice: {finding}"
    if not (change.verdict == "faster" and change.ratio):
        return False, f"the table stays as it is: {finding}"
    asking.need(WorkloadRequests.store_tuning, name, best, folder)
    gain = f"{1 / change.ratio:.2f}x ({1 / change.high:.2f}-{1 / change.low:.2f})"
    return True, f"takes {_named(best)}: {gain} as fast as untuned"


def main(args: argparse.Namespace, settings: Settings) -> int:
    with session.opened(args, settings) as asking:
        facts = asking.need(WorkloadRequests.facts)
        project = next(iter(facts.values())).project
        folder = tuning_folder(project, settings.variables)
        if not folder:
            raise KbenchError(f"{tuning_variable(project)} turns tuning off; unset it")
        asking.variables[tuning_variable(project)] = NO_TUNING
        asking.renew()
        unsettled = []
        for name, its_facts in facts.items():
            print(name, flush=True)
            is_settled, outcome = _tune(asking, name, its_facts, args.threshold, folder)
            print(f"  {outcome}", flush=True)
            if not is_settled:
                unsettled.append(name)
    print(f"The tables are in {folder}")
    if unsettled:
        print(f"Not judged in {counted(len(unsettled), 'workload')}: {', '.join(unsettled)}.")
    return Status.of(is_slower=False, is_judged=not unsettled)
