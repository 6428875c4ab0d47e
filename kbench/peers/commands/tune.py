"""`kbench tune`: the fastest correct implementation and tiles for this device, for the library."""

import argparse
import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic

from ...commands.arguments import fraction, positive
from ...errors import KbenchError, cause_in
from ...measure.comparison import Comparison
from ...measure.host import Conditions, Host
from ...measure.runner import LocalRunner
from ...model.cases import Case
from ...model.changes import Change
from ...model.endings import Ending
from ...model.verdicts import Status
from ...project.settings import Settings
from ...stats.design import gate
from ...system import safeguards
from ...system.labels import NO_TUNING, tuning_folder, tuning_variable
from ...units import counted, one_line
from .. import session
from ..protocol import KernelOptions, WorkloadFacts, WorkloadRequests
from ..session import Session

TODAYS: KernelOptions = {"implementation": None}
SECONDS_OF_A_STEP, SECONDS_OF_SCREENING, MOST_BLOCKS = 300, 1.0, 16
THRESHOLD = 0.05
# An accelerator's fresh workers need about this long for enough blocks.
LEAST_SECONDS_TO_CONFIRM = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits 0 if every workload was settled, 2 on wrong use, and 3 if one was not."
    session.add_arguments(parser)
    parser.add_argument(
        "--threshold",
        type=fraction,
        default=THRESHOLD,
        help="by how much a choice must beat the untuned one, as 5%% or 0.05 (default: 5%%)",
    )
    parser.add_argument(
        "--budget", metavar="SECONDS", type=positive, default=math.inf, help="default: no limit"
    )


def _named(options: KernelOptions) -> str:
    tiles = (f"{name}={size}" for name, size in options.get("tiles", {}).items())
    return " ".join([options["implementation"] or "untuned", *tiles])


@dataclasses.dataclass
class Tuner:
    asking: Session
    folder: Path
    say: Callable[[str], None]
    timeout: float = SECONDS_OF_A_STEP
    threshold: float = THRESHOLD

    def __post_init__(self) -> None:
        self._may_have_older_entries = any(self.folder.glob("*.json"))

    def _admitted(
        self, name: str, candidates: Sequence[KernelOptions], seconds: float
    ) -> Iterator[KernelOptions]:
        """Yields those that are right. Past those seconds, it tries no more tile sizes."""
        end = monotonic() + seconds
        for number, options in enumerate(candidates):
            if "tiles" in options and monotonic() > end:
                self.say(f"{name}: no time for {counted(len(candidates) - number, 'more choice')}")
                return
            ending = self.asking.ask(self.timeout, WorkloadRequests.admit, _named(options), options)
            if ending:
                cause = one_line(cause_in(ending.cause), 160)
                self.say(f"{name}: dropped {_named(options)}: {cause}")
            else:
                yield options

    def _screen(
        self, name: str, candidates: Sequence[KernelOptions], seconds: float
    ) -> tuple[KernelOptions, float] | None:
        """Returns the fastest of those that are right, and its time over the untuned one's.

        It is None if the untuned one, or every candidate, did not run.
        """
        self.asking.need(WorkloadRequests.load, name)
        admitted = list(self._admitted(name, [TODAYS, *candidates], seconds))
        if admitted[:1] != [TODAYS] or len(admitted) == 1:
            return None
        times = self.asking.ask(self.timeout, WorkloadRequests.times, SECONDS_OF_SCREENING)
        if isinstance(times, Ending):
            self.say(f"{name}: timing failed: {one_line(cause_in(times.cause), 160)}")
            return None
        best = min(admitted[1:], key=lambda options: times.get(_named(options), math.inf))
        return best, times.get(_named(best), math.inf) / times[_named(TODAYS)]

    def _confirm(self, name: str, platform: str, best: KernelOptions, seconds: float) -> Change:
        """The fastest of many is flattered by its own samples, so fresh workers decide."""
        asking = self.asking
        asking.renew()  # A TPU admits one process.
        arms = [asking.arm(json.dumps(options)) for options in (TODAYS, best)]
        is_alone = platform == "tpu" or asking.variables.get("KBENCH_WHOLE_PROCESSES") == "1"
        runner = LocalRunner(Host(asking, Conditions(whole_processes=is_alone)))
        comparison = Comparison(arms, gate(self.threshold, 1, MOST_BLOCKS), deduplicate=False)
        case = Case(name, about={"type": "time", "unit": "seconds"})
        (change,) = comparison.changes(runner, [case], max(seconds, LEAST_SECONDS_TO_CONFIRM))
        return change

    def _settle(self, name: str, platform: str, seconds: float) -> tuple[bool, str]:
        """Returns whether the workload was settled, and what became of its entry in the table."""
        candidates = self.asking.need(WorkloadRequests.tunings, name)
        if not candidates:
            return True, "has nothing to tune"
        screened = self._screen(name, candidates, seconds / 2)
        if not screened:
            return False, "the table stays as it is: nothing could be compared"
        best, ratio = screened
        # An older entry was confirmed in fresh processes, so only the same test may remove it.
        if ratio >= 1 / (1 + self.threshold) and not self._may_have_older_entries:
            return True, "the untuned choice stays: nothing was faster"
        change = self._confirm(name, platform, best, seconds / 2)
        finding = f"{_named(best)} was {change.verdict} in fresh samples"
        if change.verdict in ("same", "slower"):
            self.asking.need(WorkloadRequests.store_tuning, name, None, self.folder)
            return True, f"takes the untuned choice: {finding}"
        if not (change.verdict == "faster" and change.ratio):
            return False, f"the table stays as it is: {finding}"
        self.asking.need(WorkloadRequests.store_tuning, name, best, self.folder)
        gain = f"{1 / change.ratio:.2f}x ({1 / change.high:.2f}-{1 / change.low:.2f})"
        return True, f"takes {_named(best)}: {gain} as fast as untuned"

    def settle_each(
        self, facts: Mapping[str, WorkloadFacts], end: float
    ) -> Iterator[tuple[str, bool, str]]:
        """Yields each name, whether it was settled, and how.

        Each gets a third of the time that is left, or all of it among fewer: to share it equally
        among many could settle none.
        """
        for number, (name, its_facts) in enumerate(facts.items()):
            if not number:
                self.asking.variables[tuning_variable(its_facts.project)] = NO_TUNING
                self.asking.renew()
            seconds = (end - monotonic()) / min(3, len(facts) - number)
            yield name, *self._settle(name, its_facts.platform, seconds)


def main(args: argparse.Namespace, settings: Settings) -> int:
    with session.opened(args, settings) as asking:
        end = monotonic() + args.budget
        facts = asking.need(WorkloadRequests.facts)
        project = next(iter(facts.values())).project
        folder = tuning_folder(project, settings.variables)
        if not folder:
            raise KbenchError(f"{tuning_variable(project)} turns tuning off; unset it")
        tuner, unsettled = Tuner(asking, folder, print, threshold=args.threshold), list(facts)

        def settle() -> None:
            for name, is_settled, outcome in tuner.settle_each(facts, end):
                print(f"{name}: {outcome}", flush=True)
                if is_settled:
                    unsettled.remove(name)

        safeguards.until(end, settle)
    print(f"The tables are in {folder}")
    if unsettled:
        print(f"Not judged in {counted(len(unsettled), 'workload')}: {', '.join(unsettled)}.")
    return Status.of(is_slower=False, is_judged=not unsettled)
