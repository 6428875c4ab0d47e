"""Sentinels: a few cases that are timed to show that a change of the import has moved nothing.

Importing a library runs the top level of all its modules. A case's own key leaves out the bindings
that it does not use, yet making one could have any effect. So where two neighbouring builds differ
in what importing runs, every case is timed again, unless the sentinels are the `same` across them.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from ..model.arms import Arm
from ..model.cases import RUN_TIME, Case, families
from ..model.changes import Change
from ..stats.design import HISTORY, SAME, UNSURE
from .comparison import Comparison
from .footprints import Key
from .keys import Keys
from .runner import Runner

SENTINELS = 3
# With fewer families than this, timing them all again costs no more than the sentinels.
FEWEST_FAMILIES = 2 * SENTINELS
SECONDS_OF_A_STEP = 60
# A smaller call times little but its dispatch. A larger one is slow to set up, and noisy.
BEST_ELEMENTS = 1 << 18


def _distance_from_the_best_size(key: Key) -> float:
    return abs(math.log(max(key.size.elements, 1) / BEST_ELEMENTS))


def _chosen(keys: Keys, before: Arm, after: Arm) -> list[Case]:
    """Returns programs of a middling size whose own keys stay, each with other native code."""
    candidates = []
    for case, by_arm in keys.items():
        old, new = by_arm.get(before), by_arm.get(after)
        is_a_run_time = case.is_timed and case.kind == RUN_TIME
        if is_a_run_time and old and new and old.own == new.own and old.imported != new.imported:
            candidates.append((case, new))
    if len(families(case for case, _ in candidates)) < FEWEST_FAMILIES:
        return []
    candidates.sort(key=lambda candidate: _distance_from_the_best_size(candidate[1]))
    by_libraries: dict[tuple[str, ...], Case] = {}
    for case, key in candidates:
        by_libraries.setdefault(key.libraries, case)
    others = (case for case, _ in candidates)
    return list(dict.fromkeys([*by_libraries.values(), *others]))[:SENTINELS]


def _has_stayed(change: Change) -> bool:
    """One that noise leaves unsure will do, if it shows no change and rules a slowdown out."""
    if change.verdict != UNSURE:
        return change.verdict == SAME
    return change.low < 1 < change.high and change.largest_slowdown < HISTORY.bound


def _have_stayed(runner: Runner, sentinels: Sequence[Case], before: Arm, after: Arm) -> bool:
    comparison = Comparison([before, after], HISTORY, deduplicate=False)
    changes = comparison.changes(runner, sentinels, SECONDS_OF_A_STEP)
    return all(map(_has_stayed, changes))


def vouched(runner: Runner, keys: Keys, arms: Sequence[Arm]) -> Keys:
    """Returns the keys, with one name for the imports that the sentinels cannot tell apart.

    `arms` are in the order of history.
    """
    as_good_as: dict[str, str] = {}
    for before, after in itertools.pairwise(arms):
        sentinels = _chosen(keys, before, after)
        if not sentinels:
            continue
        old, new = (keys[sentinels[0]][arm].imported for arm in (before, after))
        as_good_as.setdefault(old, old)
        if new not in as_good_as:
            have_stayed = _have_stayed(runner, sentinels, before, after)
            as_good_as[new] = as_good_as[old] if have_stayed else new
    return {
        case: {
            arm: dataclasses.replace(key, imported=as_good_as.get(key.imported, key.imported))
            for arm, key in by_arm.items()
        }
        for case, by_arm in keys.items()
    }
