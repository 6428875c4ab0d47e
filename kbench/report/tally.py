"""What ends a run: what changed, how much was measured, and where the time went."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from time import monotonic

from ..measure.events import Built, Deduplicated, Event, Keyed, Measured, Planned
from ..measure.plans import Plan
from ..model.arms import Arm
from ..model.cases import Case
from ..model.results import UNPAIRED, Result
from ..stats.design import are_different
from ..units import counted

ASV_FACTOR = 1.1
MOST_COMMITS, MOST_CLASSES = 8, 3
SETTING_UP, KEYS, SENTINELS, MEASURING = "setting up", "keys", "sentinels", "measuring"
# The time before an event was spent on this.
PHASES = {
    Built: "building",
    Planned: "building",
    Keyed: KEYS,
    Deduplicated: SENTINELS,
    Measured: MEASURING,
}


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"


def _has_changed(old: Result, new: Result) -> bool:
    """Whether `asv compare` would flag two results of one scale."""
    if not (old.record and new.record) or old.record.origin == UNPAIRED:
        return False
    low, high = sorted((old.value, new.value))
    return low < high / ASV_FACTOR and (
        not old.record.is_paired or are_different(old.value, old.record, new.value, new.record)
    )


def steps_in(results: Iterable[tuple[Arm, Result]]) -> Iterator[tuple[Arm, float]]:
    """Yields each arm whose result differs from the one before, with their ratio."""
    for (_, old), (arm, new) in itertools.pairwise(results):
        if _has_changed(old, new):
            yield arm, new.value / old.value if old.value else math.inf


def _with_the_control(plan: Plan, results: Mapping[Arm, Result]) -> list[tuple[Arm, Result]]:
    known = {**plan.stored, **results}
    if any(result.is_cut_off or any(result.bridges()) for result in results.values()):
        known = dict(results)  # They are on a scale of their own.
    return [(arm, known[arm]) for arm in plan.arms if arm in known and not known[arm].is_skipped]


class Tally:
    """Its clock starts as it is made."""

    def __init__(self) -> None:
        self._last = monotonic()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._of_classes: dict[str, float] = collections.defaultdict(float)
        self._was_measured: dict[Case, bool] = {}
        self._results = self._measured_results = 0
        self._ratios: dict[str, list[float]] = collections.defaultdict(list)

    def _spend(self, phase: str) -> float:
        before, self._last = self._last, monotonic()
        self._seconds[phase] += self._last - before
        return self._last - before

    def count(self, events: Iterable[Event]) -> Iterator[Event]:
        """Passes on the events of one stretch."""
        self._spend(SETTING_UP)
        plans: Mapping[Case, Plan] = {}
        for event in events:
            phase = PHASES.get(type(event), MEASURING)
            has_no_keys = phase == SENTINELS and KEYS not in self._seconds
            seconds = self._spend(SETTING_UP if has_no_keys else phase)
            if isinstance(event, Planned):
                plans = event.plans
            elif isinstance(event, Measured):
                self._of_classes[next(iter(event.results)).owner] += seconds
                for case, results in event.results.items():
                    self._count_case(plans[case], results, event.measured[case])
            yield event
        self._spend(MEASURING)

    def _count_case(self, plan: Plan, results: Mapping[Arm, Result], measured: int) -> None:
        values = sum(result.number is not None for result in results.values())
        if not values:
            return
        self._results += values
        self._measured_results += min(measured, values)
        self._was_measured[plan.case] = self._was_measured.get(plan.case, False) or measured > 0
        for arm, ratio in steps_in(_with_the_control(plan, results)):
            self._ratios[arm.commit].append(ratio)

    def changes(self) -> list[str]:
        """Returns a line for each commit at which `asv compare` would flag a case."""
        lines = []
        for commit, ratios in sorted(self._ratios.items(), key=lambda item: -max(item[1])):
            rises = [ratio for ratio in ratios if ratio > 1]
            largest = max(filter(math.isfinite, rises), default=None)  # A count may rise from 0.
            most = f", by up to {largest:.2f}x" if largest else ""
            falls = len(ratios) - len(rises)
            lines.append(
                f"At {commit[:8]}, {counted(len(rises), 'case')} rose{most}, and {falls} fell"
            )
        more = [f"and {counted(len(lines) - MOST_COMMITS, 'more commit')} with changes"]
        return lines[:MOST_COMMITS] + (more if lines[MOST_COMMITS:] else [])

    def costs(self) -> list[str]:
        """Returns no line if no case gave a value."""
        if not self._results:
            return []
        cases, measured = len(self._was_measured), sum(self._was_measured.values())
        amounts = (
            f"Measured {counted(measured, 'case')} and carried {cases - measured} over. "
            f"{self._measured_results} of the {counted(self._results, 'result')} took a measurement"
        )
        phases = (
            f"{phase} {duration(spent)}" for phase, spent in self._seconds.items() if spent >= 0.5
        )
        lines = [amounts, f"It took {duration(sum(self._seconds.values()))}: {', '.join(phases)}"]
        if len(self._of_classes) > MOST_CLASSES and measured:
            longest = sorted(self._of_classes.items(), key=lambda item: -item[1])[:MOST_CLASSES]
            lines.append(
                f"Longest: {', '.join(f'{name} {duration(spent)}' for name, spent in longest)}"
            )
        return lines
