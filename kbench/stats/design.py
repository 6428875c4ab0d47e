"""The sequential design that every command decides with: a group-sequential t-test.

There is an interim analysis after each block. Testing again and again would multiply the errors,
so each error rate is spent over all the analyses by Pocock's (1977) constant boundary. That gives
repeated confidence intervals (Jennison and Turnbull, 1989), which hold wherever measuring stops.

A case is `slower` or `faster` when its interval excludes a ratio of 1, and the change is surely
more than the smallest effect of interest. It is the `same` when the change is less than that, and
two one-sided tests put it within the equivalence bound. Until then it is `unsure`.
"""

import bisect
import dataclasses
import functools
import math

import numpy as np
from scipy import special

from .estimates import Estimate, StoredErrors, of_stored

SLOWER, FASTER, SAME, UNSURE = "slower", "faster", "same", "unsure"
LEAST_BLOCKS_OF_THE_GATE = 4
# An unsure case may pass only if a slowdown of this size is ruled out, at this error rate.
LARGEST_DOUBT, ERROR_OF_RULING_OUT = 0.2, 0.05


def largest_doubt(threshold: float) -> float:
    """Returns the slowdown that has to be ruled out before an unsure case may pass."""
    return max(LARGEST_DOUBT, 2 * threshold)


@functools.cache
def t_quantile(df: int, tail: float) -> float:
    """The value that Student's t exceeds with the probability `tail`."""
    return -float(special.stdtrit(df, tail)) if df else math.inf


def _crossing_probability(z: float, analyses: int) -> float:
    """That the z-score of a running mean of pure noise exceeds `z` at some analysis.

    The density of the sum is carried from one analysis to the next on a grid, less the part
    that has crossed (Armitage, McPherson and Rowe, 1969).
    """
    step = 0.1
    sums = np.arange(-6 * math.sqrt(analyses), z * math.sqrt(analyses) + 8, step)
    noise = np.exp(-(np.linspace(-8, 8, 161) ** 2) / 2) * step / math.sqrt(math.tau)
    mass, crossed = np.exp(-(sums**2) / 2) * step / math.sqrt(math.tau), 0.0
    for count in range(1, analyses + 1):
        beyond = np.clip((sums - z * math.sqrt(count)) / step + 0.5, 0, 1)  # Of each cell.
        crossed += float(mass @ beyond)
        mass = np.convolve(mass * (1 - beyond), noise)[80:-80]
    return crossed


@functools.cache
def nominal_level(rate: float, analyses: int) -> float:
    """The one-sided level at which each analysis tests, so that together they err at `rate`."""
    hundredths = bisect.bisect(
        range(800), False, key=lambda bound: _crossing_probability(bound / 100, analyses) <= rate
    )
    return float(special.ndtr(-hundredths / 100))


@dataclasses.dataclass(frozen=True)
class Design:
    # The false-alarm rate: how often two equal arms are found to differ.
    alpha: float
    # How often a change right at the equivalence bound is called `same`. It is also how often one
    # right at the smallest effect is called `slower`.
    beta: float
    # The smallest effect of interest, and the equivalence bound. 0.05 is a change of 5%.
    effect: float
    bound: float
    # The budget.
    least_blocks: int
    most_blocks: int
    most_seconds: float = math.inf  # For each arm. It never cuts `blocks_for_a_change` short.
    # A large change is certain long before its size is known. So it is measured until it has this
    # many blocks, and at most this standard error.
    blocks_for_a_change: int = 0
    error_of_a_change: float = math.inf

    def _margin(self, estimate: Estimate, rate: float) -> float:
        # Pocock's boundary is for plain means of known variance. Successive trimmed t-statistics
        # are less alike, and so err more often. A boundary for twice the analyses makes up for it.
        level = nominal_level(rate, 2 * self.most_blocks)
        return t_quantile(estimate.df, level) * estimate.error if estimate.df else math.inf

    def interval(self, estimate: Estimate) -> tuple[float, float]:
        """The repeated confidence interval of the log ratio, at the level 1 - alpha."""
        if math.isinf(margin := self._margin(estimate, self.alpha / 2)):
            return -margin, margin
        return estimate.log_ratio - margin, estimate.log_ratio + margin

    def is_significant(self, estimate: Estimate) -> bool:
        low, high = self.interval(estimate)
        return low > 0 or high < 0

    def verdict(self, estimate: Estimate) -> str:
        if estimate.blocks < self.least_blocks:
            return UNSURE
        size, margin = abs(estimate.log_ratio), self._margin(estimate, self.beta)
        # 105 over 100 is no more than 5%, however it rounds.
        effect, bound = (math.log1p(change) + 1e-12 for change in (self.effect, self.bound))
        # A verdict that lets a case pass must not rest on blocks having been trimmed.
        of_all_blocks = estimate.log_ratio + estimate.trimmed_off
        if max(size, abs(of_all_blocks)) <= effect and size + margin <= bound:
            return SAME
        if not (self.is_significant(estimate) and size - margin > effect):
            return UNSURE
        if estimate.log_ratio > 0:
            return SLOWER
        return FASTER if of_all_blocks < -effect else UNSURE

    def rules_out(self, estimate: Estimate, slowdown: float) -> bool:
        """Whether a one-sided test shows that any slowdown is less than this one."""
        return self.largest_slowdown(estimate) < slowdown

    def largest_slowdown(self, estimate: Estimate) -> float:
        """Returns the slowdown above which a one-sided test rules all out. 0.2 is 20%."""
        margin = self._margin(estimate, ERROR_OF_RULING_OUT)
        largest = estimate.log_ratio + max(estimate.trimmed_off, 0) + margin
        return math.exp(largest) - 1 if largest < 700 else math.inf

    def is_finished(self, estimate: Estimate, seconds: float = 0.0) -> bool:
        """Whether to take no further block, when each arm has had `seconds`."""
        verdict = self.verdict(estimate)
        if verdict == SAME or estimate.blocks >= self.most_blocks:
            return True
        is_sized = verdict != UNSURE and estimate.error <= self.error_of_a_change
        is_out_of_time = seconds > self.most_seconds
        return (is_sized or is_out_of_time) and estimate.blocks >= self.blocks_for_a_change

    def smallest_listed(self, estimate: Estimate, threshold: float) -> float:
        """Returns the slowdown that, with this error, is listed as a step 19 times in 20.

        A step has to be measured beyond the threshold, and to be significant.
        """
        needed = max(math.log1p(threshold), self._margin(estimate, self.alpha / 2))
        log = needed + t_quantile(estimate.df, 0.05) * estimate.error if estimate.df else math.inf
        return math.expm1(log) if log < 700 else math.inf

    def minimum_detectable_effect(self, estimate: Estimate) -> float | None:
        """The change that, with this error, would not have passed for `same` 19 times in 20."""
        if not estimate.df:
            return None
        passes = min(
            math.log1p(self.effect), math.log1p(self.bound) - self._margin(estimate, self.beta)
        )
        return math.expm1(min(5.0, max(passes, 0) + t_quantile(estimate.df, 0.05) * estimate.error))


# `asv run`, for two neighbouring commits. The effect is a little under the 5% from which asv's site
# lists a change, and the bound is the 10% from which `asv compare` flags one. Beta is high since a
# change of just 10% is flagged only half of the time, however long it is measured. asv's own rank
# test needs seven samples to flag anything.
HISTORY = Design(
    alpha=0.0025,
    beta=0.4,
    effect=0.04,
    bound=0.1,
    least_blocks=2,
    most_blocks=24,
    most_seconds=30,
    blocks_for_a_change=7,
    error_of_a_change=0.035,
)
# The same for the peak memory of a process, which moves only by some pages.
PEAKS = dataclasses.replace(HISTORY, effect=0.02, bound=0.05, least_blocks=1, blocks_for_a_change=3)
# `kbench peers`. The ratio is that of a time to the time that its target allows.
TARGETS = Design(alpha=0.05, beta=0.025, effect=0, bound=0, least_blocks=4, most_blocks=12)


def gate(threshold: float, shares: int, most_blocks: int = 64) -> Design:
    """`kbench compare`, and the confirmations of `blame` and `tune`.

    One run in a hundred may have a false alarm. That rate is divided into `shares`, and each case
    gets one (Bonferroni).
    """
    alpha = 0.01 / max(shares, 1)
    return Design(alpha, 0.05, threshold, threshold, LEAST_BLOCKS_OF_THE_GATE, most_blocks)


def screening(threshold: float) -> Design:
    """`kbench blame`'s first pass. It is lenient, since the gate confirms whatever it suspects."""
    return Design(0.3, 0.15, 0.6 * threshold, threshold, least_blocks=1, most_blocks=6)


def are_different(a: float, of_a: StoredErrors, b: float, of_b: StoredErrors) -> bool:
    """Whether two stored results on one scale differ by more than their errors."""
    return HISTORY.is_significant(of_stored(a, of_a, b, of_b))
