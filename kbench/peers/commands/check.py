"""`kbench check`: the whole of a first visit to a device, most telling first. It needs only JAX."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from ...commands.arguments import positive, writable_file
from ...errors import KbenchError, cause_in
from ...model.endings import Ending
from ...project.settings import Settings
from ...system import hardware, safeguards
from ...units import one_line
from .. import findings, session
from ..ledger import DECLINED, FAILED, RIGHT, Entry, Ledger
from ..protocol import HOST_CLOCK, WorkloadFacts, WorkloadRequests
from ..session import Session
from ..tables import about
from . import tune

SECONDS, SECONDS_OF_A_STEP, SECONDS_OF_TIMING = 450, 90, 0.3
# Past the caches, where a kernel's speed shows.
TELLING_BYTES = 256_000_000
REPORT = "report"  # In the folder of tuning tables, all of whose own JSON files are tables.
PROFILER_REMEDIES = {
    "gpu": "install nvidia-cuda-cupti, stop any other profiler, and see that this user may profile",
    "rocm": "install ROCm's rocprofiler-sdk",
    "tpu": "install the libtpu that this JAX asks for, with `pip install 'jax[tpu]'`",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Prints Markdown for a bug report. Exits 0 if all was right, 1 if a kernel was wrong, "
        "crashed or hung, 2 if the device was not reached, and 3 if a workload or an "
        "implementation went unchecked."
    )
    session.add_arguments(parser)
    add = parser.add_argument
    add(
        "--tune",
        metavar="FOLDER",
        type=Path,
        help=f"tune each op's headline workload into FOLDER, and keep the rest in FOLDER/{REPORT}",
    )
    add("--json", metavar="FILE", type=writable_file, help="keep the results here, as they come")
    add("--budget", metavar="SECONDS", type=positive, default=SECONDS, help=f"default: {SECONDS}")
    add(
        "--timeout",
        metavar="SECONDS",
        type=positive,
        default=SECONDS_OF_A_STEP,
        help=f"after which one kernel counts as hung (default: {SECONDS_OF_A_STEP})",
    )


def itinerary(facts: Mapping[str, WorkloadFacts]) -> tuple[list[str], list[str], list[str]]:
    """Returns the small odd shapes, each op's headline workload, and the rest.

    In each, the ops that have a kernel for this device come first. An op with no odd shape begins
    with its smallest workload, and one that names no headline has its smallest large one.
    """
    by_op: dict[str, list[str]] = {}
    for name in sorted(facts, key=lambda name: facts[name].bytes_moved + facts[name].flops / 100):
        by_op.setdefault(facts[name].op, []).append(name)

    def rank(names: list[str]) -> tuple[bool, bool]:
        return not facts[names[0]].device_kernels, not any(facts[x].is_headline for x in names)

    small, headlines, rests = list[str](), list[str](), []
    for names in sorted(by_op.values(), key=rank):
        odd = [name for name in names if facts[name].is_odd]
        others = [name for name in names if name not in odd]
        named = [name for name in others if facts[name].is_headline]
        large = [name for name in others if facts[name].bytes_moved >= TELLING_BYTES]
        headlines += (named or large or others[::-1])[:1]
        small += odd or [name for name in others if name not in headlines][:1]
        rests.append([name for name in others if name not in (*small, *headlines)])
    return small, headlines, [x for turn in itertools.zip_longest(*rests) for x in turn if x]


@dataclasses.dataclass
class _Visit:
    asking: Session
    ledger: Ledger
    timeout: float
    platform: str

    def _ask(self, request: Callable[..., Any], *args: Any) -> tuple[str, Any]:
        answer = self.asking.ask(self.timeout, request, *args)
        if not isinstance(answer, Ending):
            return RIGHT, answer
        return FAILED if answer.is_a_failure else DECLINED, answer.cause

    def _admit(self, implementation: str) -> tuple[str, Any]:
        return self._ask(WorkloadRequests.admit, implementation, {"implementation": implementation})

    @property
    def _clock(self) -> str:
        return "host" if self.platform == "cpu" or HOST_CLOCK in self.asking.variables else "device"

    def _take_the_hosts_clock(self) -> None:
        self.asking.variables[HOST_CLOCK] = "1"
        self.asking.renew()

    def _blame_the_profiler(self, cause: str) -> None:
        text = (
            f"FAILED ({one_line(cause_in(cause), 200)}). From here on, times are by the host's "
            f"clock, and include dispatch. To mend it, {PROFILER_REMEDIES[self.platform]}."
        )
        self.ledger.note("findings", "Profiler", text)

    def _try_the_profiler(self) -> None:
        if self._clock == "device":
            status, cause = self._ask(WorkloadRequests.try_profiler)
            if status == RIGHT:
                self.ledger.note("findings", "Profiler", "works, so times are the device's own")
            else:
                self._take_the_hosts_clock()
                self._blame_the_profiler(cause)

    def _times(self) -> tuple[str, Any]:
        """What fails by the device's clock and not by the host's is the profiler's fault."""
        status, answer = self._ask(WorkloadRequests.times, SECONDS_OF_TIMING)
        if status == RIGHT or self._clock == "host":
            return status, answer
        self._take_the_hosts_clock()
        again = self._ask(WorkloadRequests.times, SECONDS_OF_TIMING)
        if again[0] == RIGHT:
            self._blame_the_profiler(answer)
        else:
            del self.asking.variables[HOST_CLOCK]
            self.asking.renew()
        return again

    def _entry(self, name: str) -> Entry:
        facts, kernels, troubles = self.ledger.facts[name], dict[str, Any](), dict[str, str]()
        entry = {"workload": name, "flops": facts.flops, "bytes": facts.bytes_moved, "seconds": {}}
        entry |= {"kernels": kernels, "troubles": troubles}
        if (loaded := self._ask(WorkloadRequests.load, name))[0] != RIGHT:
            return entry | {"kernels": {"inputs": loaded}}
        kernels.update((kernel, self._admit(kernel)) for kernel in facts.implementations)
        if facts.is_odd:
            return entry
        status, cause = self._admit("baseline")
        if status == FAILED:
            troubles["baseline"] = cause
        status, answer = self._times()
        if status == RIGHT:
            return entry | {"seconds": answer, "clock": self._clock}
        kernels["timing"] = status, answer
        return entry

    def _check(self, title: str, names: Sequence[str]) -> None:
        if names:
            self.ledger.say(f"## {title}")
        for name in names:
            self.ledger.add(self._entry(name))

    def _tune(self, names: Sequence[str], folder: Path, end: float) -> None:
        self.ledger.say("## Tuning")
        right = self.ledger.right_kernels
        with_a_choice = {
            name: facts
            for name, facts in ((name, self.ledger.facts[name]) for name in names)
            if len(right(name)) > 1 or set(right(name)) & set(facts.device_kernels)
        }
        tuner = tune.Tuner(self.asking, folder, self.ledger.say, self.timeout)
        for name, _, outcome in tuner.settle_each(with_a_choice, end):
            self.ledger.note("tuning", name, outcome)

    def _beside_its_peers(self, name: str) -> Entry | None:
        if self._ask(WorkloadRequests.load, name)[0] != RIGHT:
            return None
        entry, (status, answer) = self.ledger.entries[name], self._ask(WorkloadRequests.admit_peers)
        if status == RIGHT and answer:
            for kernel in (*self.ledger.right_kernels(name), "baseline"):
                self._admit(kernel)
            status, answer = self._times()
            if status == RIGHT:
                return entry | {"seconds": answer, "clock": self._clock}
        troubles = entry["troubles"] | {"peers": answer}
        return entry | {"troubles": troubles} if status == FAILED else None

    def _add_peers(self, names: Sequence[str]) -> None:
        timed = (name for name in names if self.ledger.entries[name]["seconds"])
        for number, entry in enumerate(filter(None, map(self._beside_its_peers, timed))):
            if not number:
                self.ledger.say("## Beside other libraries")
            self.ledger.add(entry)

    def make(self, tables: Path | None, end: float) -> None:
        small, headlines, rest = itinerary(self.ledger.facts)
        self._try_the_profiler()
        self._check("Small shapes", small)
        self._check("Headline workloads", headlines)
        if tables:
            self._tune(headlines, tables.absolute(), end)
        self._check("The other workloads", rest)
        self._add_peers([*headlines, *small, *rest])


def _ledger(args: argparse.Namespace) -> Ledger:
    files = [args.json] if args.json else []
    if not args.tune:
        return Ledger(files)
    try:
        (folder := args.tune / REPORT).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KbenchError(f"cannot make the folder {folder}: {error.strerror}") from None
    return Ledger([*files, folder / "check.json"], folder / "check.md")


def main(args: argparse.Namespace, settings: Settings) -> int:
    ledger = _ledger(args)
    with session.opened(args, settings, with_odd_shapes=True) as asking:
        started = monotonic()
        if hardware.chosen_platform(asking.variables) == "gpu":
            for name, text in findings.of_nvidia(asking.variables).items():
                ledger.note("findings", name, text)
        ledger.facts = asking.need(WorkloadRequests.facts)
        first = next(iter(ledger.facts.values()))
        suite_size = asking.need(WorkloadRequests.suite_size)
        ledger.about |= asking.need(WorkloadRequests.setting)
        ledger.say(about(ledger.about))
        visit, end = _Visit(asking, ledger, args.timeout, first.platform), started + args.budget
        safeguards.until(end, lambda: visit.make(args.tune, end))
        ledger.conclude(suite_size, monotonic() - started)
    return ledger.status
