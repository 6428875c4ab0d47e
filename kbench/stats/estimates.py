"""The estimate of a ratio, from paired readings or from two stored results."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, Protocol

# A process's peak memory moves by some pages from run to run, so one reading has this error.
PEAK_ERROR = 0.005
KNOWN_DF = 30  # Stands for the degrees of freedom of an error that is known beforehand.
NEGLIGIBLE_TRIM = 0.02  # Trimming may always move a log ratio by this much.


class Estimate(NamedTuple):
    """Of the logarithm of a ratio: the later arm's value over the earlier one's."""

    log_ratio: float
    error: float  # The standard error.
    df: int  # The error's degrees of freedom. 0: the error is unknown.
    blocks: int  # The replicates that it rests on.
    trimmed_off: float = 0.0  # What the blocks that were trimmed would add to `log_ratio`.


class Mean(NamedTuple):
    value: float
    squares: float  # The sum of the squared deviations.
    kept: int  # How many values it is the mean of.


def log_ratio(a: float, b: float) -> float:
    """Infinite if they differ and one is not positive, as when a count rises from zero."""
    if a == b:
        return 0.0
    return math.log(b) - math.log(a) if a > 0 and b > 0 else math.copysign(math.inf, b - a)


def plain_mean(values: Sequence[float]) -> Mean:
    """Returns the mean of all the values."""
    mean = statistics.fmean(values)
    return Mean(mean, math.fsum((value - mean) ** 2 for value in values), len(values))


def trimmed_mean(values: Sequence[float]) -> Mean:
    """Returns the trimmed mean, with the winsorised sum of squares (Yuen, 1974).

    A few processes are always outliers, so from eight values on a fifth is cut at each end.
    """
    cut = len(values) // 5 if len(values) >= 8 else 0
    kept = sorted(values)[cut : len(values) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    return Mean(statistics.fmean(kept), plain_mean(winsorised).squares, len(kept))


def may_trim(trimmed_off: float, change: float) -> bool:
    """Returns whether the trimmed mean, which shows `change`, may stand for all the blocks.

    The machine's outliers strike both arms, and mostly cancel. Those that do not may be the
    program's own doing. They are left out only if they add little, or if the change is there
    with them and without them.
    """
    return abs(trimmed_off) <= max(NEGLIGIBLE_TRIM, abs(change) / 2)


def of_pairs(log_ratios: Sequence[float]) -> Estimate:
    """Returns the estimate from one log ratio for each block."""
    blocks = len(log_ratios)
    if blocks < 2 or not all(map(math.isfinite, log_ratios)):
        return Estimate(statistics.median_low(log_ratios), 0.0, 0, blocks)
    plain, trimmed = plain_mean(log_ratios), trimmed_mean(log_ratios)
    mean = trimmed if may_trim(plain.value - trimmed.value, trimmed.value) else plain
    error = math.sqrt(mean.squares / mean.kept / (mean.kept - 1))
    return Estimate(mean.value, error, mean.kept - 1, blocks, plain.value - mean.value)


class StoredErrors(Protocol):
    """The fields of a stored record that say how well its result is known."""

    @property
    def group(self) -> str: ...
    @property
    def error(self) -> float: ...
    @property
    def freedom(self) -> int: ...
    @property
    def control(self) -> str: ...
    @property
    def control_error(self) -> float: ...
    @property
    def inherited(self) -> float: ...
    @property
    def carried_freedom(self) -> int: ...
    @property
    def transient(self) -> float: ...


def variance_between(a: StoredErrors, b: StoredErrors) -> float:
    """Returns the variance of two stored results' log ratio, with that of the controls between."""
    if a.group == b.group:
        return 0.0
    of_the_two = a.error**2 + b.error**2
    if a.control == b.control and a.inherited == b.inherited and a.transient == b.transient:
        return of_the_two  # One run gave both the same scale.
    return of_the_two + abs(a.inherited - b.inherited) + a.transient + b.transient


def error_between(a: StoredErrors, b: StoredErrors) -> tuple[float, int]:
    """Returns the standard error of their log ratio, and its degrees of freedom."""
    old, new = (b, a) if a.control == b.group else (a, b)
    if new.control == old.group:  # They were measured together, so the older run's error cancels.
        return math.sqrt(new.control_error**2 + new.error**2), new.freedom
    of_the_controls = abs(new.carried_freedom - old.carried_freedom)
    return math.sqrt(variance_between(old, new)), of_the_controls + max(old.freedom, new.freedom)


# The report's page runs these too, as units.py explains.
FOR_THE_PAGE = variance_between, error_between


def of_stored(a: float, of_a: StoredErrors, b: float, of_b: StoredErrors) -> Estimate:
    """Returns the estimate from two results that are on one scale."""
    if of_a.group == of_b.group:
        return Estimate(0.0, 0.0, 0, 0)
    error, df = error_between(of_a, of_b)
    return Estimate(math.log(b / a), error, df, 0)
