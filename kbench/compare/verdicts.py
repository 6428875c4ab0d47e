"""From the log ratios of independent pairs of processes to an interval and a verdict."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from scipy import special

RISK = 0.05
# A case is judged when it has this many pairs, and once more if time runs out between two looks.
LOOKS = (4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64)
ALARM_RISK_OF_A_LOOK = RISK / (len(LOOKS) + 1)
# The looks share most of their pairs, so over all of them this stays below RISK. A test shows it.
MISS_RISK_OF_A_LOOK = 0.007
LARGEST_LOG = 700


@dataclasses.dataclass(frozen=True)
class Estimate:
    """B over A. `high` is infinite, and `low` zero, where nothing bounds the ratio."""

    ratio: float
    low: float
    high: float
    verdict: str


def log_ratio(a: float, b: float) -> float:
    if a == b:
        return 0.0
    return math.log(b) - math.log(a) if a > 0 and b > 0 else math.copysign(math.inf, b - a)


def _estimate(centre: float, low: float, high: float, margin: float) -> Estimate:
    if low > margin:
        verdict = "slower"
    elif high < -margin:
        verdict = "faster"
    else:
        verdict = "same" if -margin <= low and high <= margin else "unsure"
    ratios = (math.exp(x) if x < LARGEST_LOG else math.inf for x in (centre, low, high))
    return Estimate(next(ratios), next(ratios), next(ratios), verdict)


def direct(a: float, b: float, threshold: float, resolution: float = 0.0) -> Estimate:
    """For a series that repeats, to within the fraction `resolution`."""
    centre, slack = log_ratio(a, b), math.log1p(resolution)
    rounding = 1e-12  # 105 over 100 is not more than 5%.
    return _estimate(centre, centre - slack, centre + slack, math.log1p(threshold) + rounding)


def _trimmed_mean(logs: Sequence[float]) -> tuple[float, float, int]:
    """With Yuen's standard error and its degrees of freedom."""
    cut = len(logs) // 8
    kept = sorted(logs)[cut : len(logs) - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    mean = statistics.fmean(winsorized)
    squares = math.fsum((x - mean) ** 2 for x in winsorized)
    return statistics.fmean(kept), math.sqrt(squares / len(kept) / (len(kept) - 1)), len(kept) - 1


def from_pairs(logs: Sequence[float], threshold: float, cases: int) -> Estimate:
    """Student's interval, with the risk shared among the looks and among the `cases` of the run.

    False alarms add up over the cases, so a ratio within the threshold is ruled out only at that
    shared risk. A missed change is one case's error, so a ratio beyond the threshold is ruled out
    at that case's own risk. That is why the interval of a `same` can end just at the threshold.
    """
    margin, count = math.log1p(threshold), len(logs)
    if count < 2 or not all(map(math.isfinite, logs)):
        return _estimate(statistics.median_low(logs), -math.inf, math.inf, margin)
    centre, error, freedom = _trimmed_mean(logs)
    narrow = -error * float(special.stdtrit(freedom, MISS_RISK_OF_A_LOOK))
    wide = -error * float(special.stdtrit(freedom, ALARM_RISK_OF_A_LOOK / 2 / cases))
    if count < LOOKS[0]:
        return dataclasses.replace(
            _estimate(centre, centre - wide, centre + wide, margin), verdict="unsure"
        )
    if abs(centre) + narrow <= margin:
        return _estimate(centre, max(centre - wide, -margin), min(centre + wide, margin), margin)
    return _estimate(centre, centre - wide, centre + wide, margin)
