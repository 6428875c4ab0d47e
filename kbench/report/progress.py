"""What a run prints as it goes: a line for each case that ran, with the time that is left."""

import itertools
from collections.abc import Mapping
from time import monotonic

from asv.console import log

from ..model.arms import Arm
from ..model.cases import Case, cause_in
from ..model.results import UNPAIRED, Result
from ..stats.design import are_different
from ..system import privacy, safeguards
from ..units import counted
from .asv_values import readable

# Until this share of the work is done, an estimate would mislead.
ENOUGH_TO_ESTIMATE = 0.03
ASV_FACTOR = 1.1


def notify(message: str) -> None:
    log.warning(message)
    log.flush()


def say(message: str) -> None:
    log.flush()  # asv leaves its last line open.
    safeguards.say(message)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"


def _logged(cause: str) -> str:
    return privacy.without_secrets(cause)[:200]


def _has_changed(old: Result, new: Result) -> bool:
    """Whether `asv compare` would flag two results of one run."""
    if not (old.record and new.record) or old.record.origin == UNPAIRED:
        return False
    low, high = sorted((old.value, new.value))
    return low < high / ASV_FACTOR and (
        not old.record.is_paired or are_different(old.value, old.record, new.value, new.record)
    )


class Progress:
    def __init__(self, work: float, show_stderr: bool) -> None:
        self._work, self._done, self._show_stderr = work, 0.0, show_stderr
        self._seconds, self._last, self._workers = 0.0, monotonic(), ""

    def pass_over(self, work: float) -> None:
        self._work -= work
        self._last = monotonic()

    def advance(self, work: float, workers: int | None = None) -> None:
        self._workers = "" if workers is None else f", {counted(workers, 'worker')}"
        self._done += work
        self._seconds += monotonic() - self._last
        self._last = monotonic()

    def _prefix(self) -> str:
        share = min(1, self._done / max(self._work, 1))
        left = (
            f", {_duration(self._seconds * (1 / share - 1))} left"
            if share >= ENOUGH_TO_ESTIMATE
            else ""
        )
        return f"[{share:4.0%}{left}{self._workers}]"

    def show(self, case: Case, results: Mapping[Arm, Result]) -> None:
        """The newest value, and where along the way it changed or failed."""
        ran = {arm: result for arm, result in results.items() if not result.is_skipped}
        notes = [
            f"{new.value / old.value if old.value else float('inf'):.2f}x at {arm.commit[:8]}"
            for (_, old), (arm, new) in itertools.pairwise(ran.items())
            if _has_changed(old, new)
        ]
        if failed := [arm for arm, result in ran.items() if result.value is None]:
            more = f" and {len(failed) - 1} more" if failed[1:] else ""
            where = (failed[0].commit[:8] or "this commit") + more
            notes.append(f"failed at {where}: {_logged(cause_in(ran[failed[0]].cause))}")
        lost = [arm for arm, result in results.items() if result.is_lost]
        notes += [f"lost at {x.commit[:8]}: {_logged(results[x].cause)}" for x in lost[:1]]
        values = [readable(case.benchmark, x.value, case.unit) for x in ran.values()]
        if ran or lost:
            line = f"{self._prefix()} {case.name}  {'; '.join([*values[-1:], *notes])}"
            (log.error if failed or lost else log.info)(line)
        if self._show_stderr:
            texts = (
                f"{x.output}{f'skipped {case.name}: ' if x.is_skipped else ''}{x.cause}".strip()
                for x in results.values()
            )
            with log.indent():
                for text in filter(None, dict.fromkeys(texts)):
                    log.warning(privacy.without_secrets(text))
        log.flush()
