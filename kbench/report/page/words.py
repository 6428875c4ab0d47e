"""What each word in a table of changes means. The page explains those that a table uses."""

import re
from collections.abc import Iterable

from ...stats.design import HISTORY

INTERVAL = f"{100 * (1 - HISTORY.alpha):g}% interval"
WORDS = {
    "wrong result": "its output differs from the reference, so it was not timed",
    "failed": "it raised an error, crashed or timed out",
    "lost": "it is skipped, though an earlier commit ran it",
    "mended": "it has a value at B, and had none at A",
    "slower": "its time rose by more than its threshold, and by more than noise explains",
    "faster": "its time fell by more than its threshold, and by more than noise explains",
    "larger": "its bytes or its count rose by more than its threshold",
    "smaller": "its bytes or its count fell by more than its threshold",
    "since undone": "a later commit took the change back",
    "accepted": "asv.accepted.toml has it, so it no longer counts against the verdict",
    "unsure": "the ratio is beyond the threshold, but noise could explain it",
    "no change seen": "the ratio is within the threshold, but a larger change is not ruled out",
    "within": "the whole interval lies within the threshold",
    "same": "the two values are equal",
    "shared": "the commits cannot differ in this case, so it was measured once for both",
    "exact": "it is a count that repeats, and so has no interval",
    "medians": "A and B are medians of the results on each side, which have no interval",
    "across a break": "the two were measured on different scales, and are given raw",
    "no verdict": "two environments are not measured together, so the ratio includes their load",
    "one side only": "only one of the two has a result",
}


def used_in(cells: Iterable[str]) -> dict[str, str]:
    text = "|".join(set(cells))
    return {word: meaning for word, meaning in WORDS.items() if re.search(rf"\b{word}\b", text)}
