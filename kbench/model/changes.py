"""How one case differs between two arms or two commits. Every command reports this one type."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .cases import Case

if TYPE_CHECKING:  # `kbench tune` has changes and no causes, and so runs without msgspec.
    from .causes import Cause


@dataclasses.dataclass(frozen=True, kw_only=True)
class Change:
    case: Case
    case_at_b: Case | None = None  # What B ran in its place, under `--cases`.
    # slower, faster, same or unsure; or, with no ratio, failed, lost or skipped.
    verdict: str = "unsure"
    before: float | None = None
    after: float | None = None
    # After over before, and its confidence interval.
    ratio: float | None = None
    low: float = 0.0
    high: float = math.inf
    # A one-sided test rules out any larger slowdown. 0.2 is 20%.
    largest_slowdown: float = math.inf
    pairs: Sequence[float] = ()  # The ratio in each block.
    is_shared: bool = False  # Both arms run the same program, so one process stood for both.
    is_of_medians: bool = False  # `before` and `after` are medians of several commits' results.
    # Where a case without a ratio ended (A, B or both), and why.
    ended_at: str = ""
    reason: str = ""  # Whoever makes a report of it takes any secret out first.
    causes: "list[Cause] | None" = None  # Of a change. None: there is no evidence.

    @property
    def is_slower(self) -> bool:
        return self.verdict == "slower"

    @property
    def has_changed(self) -> bool:
        return self.verdict in ("slower", "faster")

    @property
    def is_regression(self) -> bool:
        return self.is_slower or (self.ended_at == "B" and self.verdict != "skipped")

    @property
    def factor(self) -> float:
        """The size of the change as a number of at least 1, whichever way it went."""
        low, high = sorted((self.before or 0, self.after or 0))
        return high / low if low > 0 else math.inf
