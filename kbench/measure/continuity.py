"""Whether a run's results of a case continue the stored ones, or the suite has changed since."""

import functools
from collections.abc import Callable
from typing import Any

from ..model.arms import Arm
from ..model.results import Fingerprint, Record, Result
from ..project.suite_data import SuiteData
from . import joining
from .experiment import Experiment
from .plans import Plan


class Continuity:
    """`readings(arm)` returns what this run has read of that arm so far.

    With `suite_data`, the case is watched for the files that it reads.
    """

    def __init__(
        self,
        plan: Plan,
        experiment: Experiment,
        suite_data: SuiteData | None,
        readings: Callable[[Arm], list[Any]],
    ) -> None:
        self._plan, self._experiment, self._readings = plan, experiment, readings
        self._suite_data = suite_data

    @functools.cached_property
    def suite(self) -> Fingerprint | None:
        """The plan's, with the files that an ordinary case is seen to read."""
        suite = self._plan.suite
        if not (suite and self._suite_data):
            return suite
        paths = self._experiment.inputs(self._plan.case)
        return suite if paths is None else suite.having_opened(self._suite_data.digest(paths))

    @property
    def failed_when_watched(self) -> bool:
        return bool(self._suite_data and self.suite and self.suite.opened is None)

    def _has_our_suite(self, record: Record | None) -> bool:
        return not (self.suite and record and record.suite) or self.suite.continues(record.suite)

    def has_another_count(self, arm: Arm) -> bool:
        """Whether a count that repeats exactly is no longer the one stored for that commit."""
        stored, now = self._plan.stored[arm], self._readings(arm)
        if self._plan.case.is_noisy or not now:
            return False
        is_steady = all(count == now[0] for count in now) and len(set(stored.samples or ())) <= 1
        return is_steady and now[0] != stored.value

    def still_valid(self) -> dict[Arm, Result]:
        """Returns the stored results that the suite would still give, but for any drift."""
        return {
            arm: stored
            for arm, stored in self._plan.stored.items()
            if self._has_our_suite(stored.record) and not self.has_another_count(arm)
        }

    def across_a_break(self) -> list[Arm]:
        """Returns the stored commits that are measured again, and give the run no scale."""
        control = self._plan.control
        outdated = [control] if control and control not in self.still_valid() else []
        return [*self._plan.neighbours, *outdated]

    def edition(self) -> str:
        """Returns that of the nearest stored result, unless the suite has changed since."""
        for stored in self.still_valid().values():
            return stored.record.edition if stored.record else ""
        nearest = self._plan.nearest
        if not nearest:  # Stretches of history that never meet still agree on this name.
            return f"{self.suite.code}{self.suite.data}" if self.suite else ""
        is_the_same = self._has_our_suite(nearest) and not self._plan.stored
        return nearest.edition if is_the_same else joining.new_name()
