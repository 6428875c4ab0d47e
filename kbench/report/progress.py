"""What a run prints as it goes: a line for each case, after a bar and the time left."""

import statistics
from collections.abc import Iterable, Iterator, Mapping
from time import monotonic

from asv.console import log

from ..errors import cause_in
from ..measure.events import Abandoned, Deduplicated, Event, Keyed, Measured, Measuring, Planned
from ..model.arms import Arm
from ..model.cases import Case
from ..model.results import Result
from ..project.settings import Settings
from ..units import counted, one_line
from .asv_values import readable
from .forecast import Forecast
from .heartbeat import Heartbeat
from .tally import duration, steps_in

# Until this share of the work is done, an estimate would mislead.
ENOUGH_TO_ESTIMATE = 0.03
BAR_WIDTH = 10
LONGEST_CAUSE = 200


def _bar(share: float) -> str:
    return f"{'#' * int(share * BAR_WIDTH):.<{BAR_WIDTH}} {share:4.0%}"


class Progress:
    """For a run of that many `stretches`, counting those of each environment."""

    def __init__(self, settings: Settings, show_stderr: bool, stretches: int = 1) -> None:
        self._settings, self._show_stderr = settings, show_stderr
        self._stretches_left = stretches
        self._forecast, self._workers = Forecast({}), ""
        self._stretch_began = self._measuring_began = monotonic()
        self._task, self._share_keyed = "", 0.0
        self._stretch_seconds: list[float] = []

    def follow(self, events: Iterable[Event], environment: str) -> None:
        """Prints the events of one stretch."""
        self._stretch_began = monotonic()
        self._stretches_left -= 1
        with Heartbeat(self._say_what_goes_on) as heartbeat:
            for event in events:
                with heartbeat.held():
                    self._note(event, environment)
                if isinstance(event, Planned | Measured):
                    heartbeat.restart()
        self._stretch_seconds.append(monotonic() - self._stretch_began)

    def _note(self, event: Event, environment: str) -> None:
        if isinstance(event, Planned) and event.plans:
            distinct = len({arm.build for arm in event.arms})
            what = f"{len(event.arms)} commits, {distinct} distinct builds"
            log.info(f"Measuring {what}, in {environment}")
            log.flush()
            self._task, self._share_keyed = "", 0.0
        elif isinstance(event, Keyed):
            self._share_keyed = event.share
        elif isinstance(event, Deduplicated):
            self._forecast, self._measuring_began = Forecast(event.work), monotonic()
        elif isinstance(event, Measuring):
            self._task = event.task
        elif isinstance(event, Abandoned):
            self._forecast.drop(event.cases)
        elif isinstance(event, Measured):
            self._show_family(event)

    def _say_what_goes_on(self) -> None:
        if self._task:
            log.info(f"{self._prefix()} still measuring {one_line(self._task)}")
        else:
            log.info(f"[{_bar(self._share_keyed)}] finding which cases the commits can affect")
        log.flush()

    def _show_family(self, family: Measured) -> None:
        self._forecast.add(family.seconds)
        self._workers = "" if family.workers is None else f", {counted(family.workers, 'worker')}"
        prefix = self._prefix()
        for case, results in family.results.items():
            self.show(case, results, prefix)

    def _prefix(self) -> str:
        share, now = self._forecast.share_done(), monotonic()
        if share < ENOUGH_TO_ESTIMATE:
            return f"[{_bar(share)}{self._workers}]"
        left = (now - self._measuring_began) * (1 / share - 1)
        of_this_stretch = now - self._stretch_began + left
        left += self._stretches_left * statistics.fmean([*self._stretch_seconds, of_this_stretch])
        so_far = sum(self._stretch_seconds) + now - self._stretch_began
        is_alone = not (self._stretch_seconds or self._stretches_left)
        of_the_run = share if is_alone else so_far / (so_far + left)
        return f"[{_bar(of_the_run)}, {duration(left)} left{self._workers}]"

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

    def show(self, case: Case, results: Mapping[Arm, Result], prefix: str) -> None:
        """Prints the newest value, and where along the way it changed or failed."""
        ran = [(arm, result) for arm, result in results.items() if not result.is_skipped]
        parts = [readable(case.benchmark, result.value, case.unit) for _, result in ran[-1:]]
        parts += [f"{ratio:.2f}x at {arm.commit[:8]}" for arm, ratio in steps_in(ran)]
        troubles = list(self._troubles(results))
        if parts or troubles:
            write = log.error if troubles else log.info
            write(f"{prefix} {case.name}  {'; '.join([*parts, *troubles])}")  # type: ignore[no-untyped-call]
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
