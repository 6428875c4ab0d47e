"""Gives the changes that blame has confirmed their causes, with as few processes as it can."""

import dataclasses
from collections.abc import Sequence

from ...measure.causes.inquiry import Inquiry
from ...model.arms import Arm
from ...model.causes import Cause
from ...model.changes import Change
from ...project.settings import Settings


def _causes_of_its_time(change: Change, known: Sequence[Change]) -> list[Cause]:
    """A count or a peak has no evidence beyond that of the same call's time."""
    case = change.case
    for other in known:
        is_the_same_call = (other.case.family, other.case.params) == (case.family, case.params)
        is_alike = other.case.is_timed and other.verdict == change.verdict
        if is_the_same_call and is_alike and other.causes:
            return [cause for cause in other.causes if cause.kind != "python"]
    return []


def explained(
    changes: Sequence[Change],
    earlier: Sequence[Change],
    a: Arm,
    b: Arm,
    inquiry: Inquiry,
    settings: Settings,
) -> list[Change]:
    """Returns each with its causes, or its reason. `earlier` are between the same two arms."""
    times = [change for change in changes if change.case.is_timed]
    causes = inquiry.causes(times, a, b)
    known = [*earlier, *(dataclasses.replace(time, causes=causes.get(time.case)) for time in times)]
    for count in (change for change in changes if not change.case.is_timed):
        if of_its_time := _causes_of_its_time(count, known):
            causes[count.case] = of_its_time
    others = [change for change in changes if not (change.case.is_timed or change.case in causes)]
    causes |= inquiry.causes(others, a, b)

    def reportable(change: Change) -> Change:
        reason = settings.publishable(change.reason)
        return dataclasses.replace(change, reason=reason, causes=causes.get(change.case))

    return list(map(reportable, changes))
