"""What a run prints as it goes: a line for each case that ran, with the time that is left."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from time import monotonic

from asv.console import log

from ..errors import cause_in
from ..measure.events import Abandoned, Event, Measured, Planned
from ..measure.runner import weight
from ..model.arms import Arm
from ..model.cases import Case
from ..model.results import UNPAIRED, Result
from ..project.settings import Settings
from ..stats.design import are_different
from ..units import counted
from .asv_values import readable

# Until this share of the work is done, an estimate would mislead.
ENOUGH_TO_ESTIMATE = 0.03
ASV_FACTOR = 1.1
LONGEST_CAUSE = 200


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"


def _has_changed(old: Result, new: Result) -> bool:
    """Whether `asv compare` would flag two results of one run."""
    if not (old.record and new.record) or old.record.origin == UNPAIRED:
        return False
    low, high = sorted((old.value, new.value))
    return low < high / ASV_FACTOR and (
        not old.record.is_paired or are_different(old.value, old.record, new.value, new.record)
    )


class Progress:
    """`cases` are those of every environment, which are each measured at that many commits."""

    def __init__(
        self, cases: Iterable[Case], commits: int, settings: Settings, show_stderr: bool
    ) -> None:
        self._settings, self._show_stderr = settings, show_stderr
        self._work, self._done = commits * sum(map(weight, cases)), 0.0
        self._seconds, self._last, self._workers = 0.0, monotonic(), ""

    def follow(
        self, events: Iterable[Event], cases: Sequence[Case], commits: int, environment: str
    ) -> None:
        """Prints the events of one stretch of that many commits."""
        for event in events:
            if isinstance(event, Planned):
                unplanned = (case for case in cases if case not in event.plans)
                self._pass_over(commits * sum(map(weight, unplanned)))
                if event.plans:
                    distinct = len({arm.build for arm in event.arms})
                    what = f"{len(event.arms)} commits, {distinct} distinct builds"
                    log.info(f"Measuring {what}, in {environment}")
            elif isinstance(event, Abandoned):
                self._pass_over(commits * sum(map(weight, event.cases)))
            elif isinstance(event, Measured):
                self._advance(commits * sum(map(weight, event.results)), event.workers)
                for case, results in event.results.items():
                    self.show(case, results)

    def _pass_over(self, work: float) -> None:
        self._work -= work
        self._last = monotonic()

    def _advance(self, work: float, workers: int | None) -> None:
        self._workers = "" if workers is None else f", {counted(workers, 'worker')}"
        self._done += work
        self._seconds += monotonic() - self._last
        self._last = monotonic()

    def _prefix(self) -> str:
        share, left = min(1, self._done / max(self._work, 1)), ""
        if share >= ENOUGH_TO_ESTIMATE:
            left = f", {_duration(self._seconds * (1 / share - 1))} left"
        return f"[{share:4.0%}{left}{self._workers}]"

    def _troubles(self, results: Mapping[Arm, Result]) -> Iterator[str]:
        """Yields the first failure and the first loss."""
        if failed := [arm for arm, result in results.items() if result.value is None]:
            more = f" and {len(failed) - 1} more" if failed[1:] else ""
            cause = self._settings.loggable(cause_in(results[failed[0]].cause))
            where = failed[0].commit[:8] or "this commit"
            yield f"failed at {where}{more}: {cause[:LONGEST_CAUSE]}"
        if lost := [arm for arm, result in results.items() if result.is_lost]:
            cause = self._settings.loggable(results[lost[0]].cause)
            yield f"lost at {lost[0].commit[:8]}: {cause[:LONGEST_CAUSE]}"

    def show(self, case: Case, results: Mapping[Arm, Result]) -> None:
        """Prints the newest value, and where along the way it changed or failed."""
        ran = [(arm, result) for arm, result in results.items() if not result.is_skipped]
        parts = [readable(case.benchmark, result.value, case.unit) for _, result in ran[-1:]]
        for (_, old), (arm, new) in itertools.pairwise(ran):
            if _has_changed(old, new):
                ratio = new.value / old.value if old.value else math.inf
                parts.append(f"{ratio:.2f}x at {arm.commit[:8]}")
        troubles = list(self._troubles(results))
        if parts or troubles:
            write = log.error if troubles else log.info
            write(f"{self._prefix()} {case.name}  {'; '.join([*parts, *troubles])}")  # type: ignore[no-untyped-call]
        if self._show_stderr:
            self._show_output(case, results.values())
        log.flush()

    def _show_output(self, case: Case, results: Iterable[Result]) -> None:
        texts = []
        for result in results:
            skipped = f"skipped {case.name}: " if result.is_skipped else ""
            texts.append(f"{result.output}{skipped}{result.cause}".strip())
        with log.indent():
            for text in filter(None, dict.fromkeys(texts)):
                log.warning(self._settings.loggable(text))
