"""From the log ratios of independent pairs of processes to an interval and a verdict."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from scipy import special

RISK = 0.05
# A case is judged when it has this many pairs, and once more if time runs out between two looks.
LOOKS = (4, 6, 8, 12, 16, 24, 32, 48, 64)
RISK_OF_A_LOOK = RISK / (len(LOOKS) + 1)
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


def from_pairs(logs: Sequence[float], threshold: float, cases: int) -> Estimate:
    """Student's interval, with the risk shared among the looks and among the `cases` of the run.

    False alarms add up over the cases, so a ratio within the threshold is ruled out only at that
    shared risk. A missed change is one case's error, so a ratio beyond the threshold is ruled out
    at the risk of one look. That is why the interval of a `same` can end just at the threshold.
    """
    margin, count = math.log1p(threshold), len(logs)
    if count < 2 or not all(map(math.isfinite, logs)):
        return _estimate(statistics.median_low(logs), -math.inf, math.inf, margin)
    centre = statistics.fmean(logs)
    error = math.sqrt(math.fsum((x - centre) ** 2 for x in logs) / (count - 1) / count)
    narrow = -error * float(special.stdtrit(count - 1, RISK_OF_A_LOOK))
    wide = -error * float(special.stdtrit(count - 1, RISK_OF_A_LOOK / 2 / cases))
    if count < LOOKS[0]:
        return dataclasses.replace(
            _estimate(centre, centre - wide, centre + wide, margin), verdict="unsure"
        )
    if abs(centre) + narrow <= margin:
        return _estimate(centre, max(centre - wide, -margin), min(centre + wide, margin), margin)
    return _estimate(centre, centre - wide, centre + wide, margin)
