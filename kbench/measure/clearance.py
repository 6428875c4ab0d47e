"""When a fresh comparison of a case lets it pass, and the evidence for calling a run clear."""

from collections.abc import Iterable
from typing import NamedTuple

from ..model.changes import Change
from ..stats.design import LEAST_BLOCKS_OF_THE_GATE, UNSURE, largest_doubt
from ..units import counted


def why_not_judged(change: Change, threshold: float) -> str:
    """Returns why a case that could run is neither slower nor clear, or else an empty string."""
    if change.verdict == "failed" and not change.is_regression:
        return "it fails at A" if change.ended_at == "A" else "it fails in both arms"
    if change.verdict != UNSURE:
        return ""
    if change.ratio is None:
        return "not reached in time"
    if len(change.pairs) < LEAST_BLOCKS_OF_THE_GATE:
        return f"only {counted(len(change.pairs), 'block')} ran"
    doubt = largest_doubt(threshold)
    if change.largest_slowdown >= doubt:
        return f"a slowdown of {100 * doubt:g}% is not ruled out"
    return ""


class Evidence(NamedTuple):
    """What a command's verdict rests on."""

    judged_cases: int
    suite_cases: int | None  # None: a report of an earlier release does not say.
    ruled_out: float  # In each case that passed, any larger slowdown is ruled out. 0.05 is 5%.


def slowdown_ruled_out(changes: Iterable[Change], threshold: float) -> float:
    """Returns the slowdown that none of the cases which passed can exceed."""
    unsure = [change for change in changes if change.verdict == UNSURE]
    passed = [change for change in unsure if not why_not_judged(change, threshold)]
    return max([threshold, *(change.largest_slowdown for change in passed)])
