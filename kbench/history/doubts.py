"""What the stored results leave unjudged. A verdict is clear only if there is none of it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from ..model.results import Record, origin
from ..stats.change_points import TRUSTED_RESULTS, Level
from ..stats.design import HISTORY, SAME, largest_doubt
from ..stats.estimates import of_stored
from .series import Commit, Environment, Point, Series

# In the order in which they are reported.
KINDS = UNFINISHED, MISSING, BREAK, UNPAIRED, UNSURE = (
    "unfinished",
    "missing",
    "break",
    "unpaired",
    "unsure",
)
# How many later results may settle an unsure pair.
LATER_RESULTS = 8


@dataclasses.dataclass(frozen=True)
class Doubt:
    """The series that one commit may have slowed unseen, for one reason."""

    kind: str
    commit: Commit
    environment: Environment
    series: Sequence[Series] = ()


def is_cleared(a: float, of_a: Record, b: float, of_b: Record, threshold: float) -> bool:
    """Whether two paired results are the same, or at least rule a large slowdown out."""
    if of_a.group == of_b.group:
        return True
    estimate = of_stored(a, of_a, b, of_b)
    if HISTORY.verdict(estimate._replace(blocks=HISTORY.least_blocks)) == SAME:
        return True
    return HISTORY.rules_out(estimate, largest_doubt(threshold))


def _is_ruled_out(before: Point, after: Point, series: Series) -> bool:
    old, new = before.result, after.result
    if not (old.number and new.number and old.record and new.record):
        return False
    return is_cleared(old.value, old.record, new.value, new.record, series.threshold)


def _stays_close(before: Point, after: Point, series: Series) -> bool:
    """Returns whether the quartiles of two tracked values rule a large rise out.

    Such values have no standard error.
    """
    old, new = before.result, after.result
    low = old.value if not old.spread or old.spread.q_25 is None else old.spread.q_25
    high = new.value if not new.spread or new.spread.q_75 is None else new.spread.q_75
    return bool(high <= low + abs(low) * largest_doubt(series.threshold))


def _results_to_trust(threshold: float) -> int:
    """Returns how many unpaired results a large slowdown needs on each side to be listed."""
    share = math.log1p(threshold) / math.log1p(largest_doubt(threshold))
    return math.ceil(TRUSTED_RESULTS * share)


def _ends_a_longer_dip(series: Series, old: Level, new: Level) -> bool:
    """Whether a rise passes for the end of a one-commit dip only as its scale lacks a commit."""
    if not (new.is_undone and len(old.places) == 1):
        return False
    before, after = (series.readings[level.places[0]].commit for level in (old, new))
    return any(before < point.commit < after for point in series.measured)


def _pairs(series: Series, stretch: Sequence[Level]) -> Iterator[tuple[Commit, Commit, str]]:
    """Yields each two neighbouring commits of one scale, with their kind of doubt or ""."""
    points = [series.readings[place] for level in stretch for place in level.places]
    rises = {
        series.readings[new.places[0]].commit: BREAK if _ends_a_longer_dip(series, old, new) else ""
        for old, new in itertools.pairwise(stretch)
        if new.value > old.value
    }
    record = points[-1].result.record
    for count, (before, after) in enumerate(itertools.pairwise(points), 1):
        if after.commit in rises:
            kind = rises[after.commit]
        elif series.is_exact:
            kind = ""
        elif not series.case.is_noisy or (before.result.number or 0) <= 0:
            kind = "" if _stays_close(before, after, series) else UNSURE
        elif record and record.is_paired:
            later = points[count : count + LATER_RESULTS]
            kind = "" if any(_is_ruled_out(before, point, series) for point in later) else UNSURE
        else:
            fewest = min(count, len(points) - count)
            kind = "" if fewest >= _results_to_trust(series.threshold) else UNPAIRED
        yield before.commit, after.commit, kind


def unjudged_commits(series: Series) -> Iterator[tuple[Commit, str]]:
    """Yields each measured commit that no scale shows to be clear or slower, with the reason.

    A scale judges every commit between two of its results, whatever lies between them.
    """
    commits = [point.commit for point in series.measured]
    places = {commit: place for place, commit in enumerate(sorted({*commits, *series.bridged}))}
    kinds = dict.fromkeys(places.values(), BREAK)
    for stretch in series.stretches:
        for before, after, kind in _pairs(series, stretch):
            for place in range(places[before] + 1, places[after] + 1):
                kinds[place] = kinds[place] and kind
    for commit in commits[1:]:
        if kind := kinds[places[commit]]:
            yield commit, kind


def first_missing(series: Series, newest: Commit) -> Commit | None:
    """Returns the commit from which a series that ran has no result, if that is up to `newest`."""
    last = series.points[-1]
    if last.commit >= newest or last.result.status:  # A failure is listed as such.
        return None
    environment = series.environment
    later = (commit for commit in environment.commits if last.commit < commit <= newest)
    return next((commit for commit in later if commit not in environment.unbuilt), None)


def is_compared_at(series: Series, commit: Commit) -> bool:
    """Returns whether its result at that commit has an earlier one on its scale."""
    there = next((point for point in reversed(series.measured) if point.commit == commit), None)
    if not there:
        return False
    scale = origin(there.result.record)
    earlier = (point for point in reversed(series.readings) if point.commit < commit)
    return any(origin(point.result.record) == scale for point in earlier)
