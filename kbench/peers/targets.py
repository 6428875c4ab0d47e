"""Speed-ups with their intervals, and the verdicts on speed targets.

A block is one fresh process that samples all the contenders of a workload in turn.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..harness.peers import JAX, Target
from ..model.verdicts import Status
from ..stats import design
from ..stats.estimates import Estimate, of_pairs
from .worker.contenders import is_peer
from .worker.interleaving import paired_ratio

DISPATCH = "one jitted dispatch"
MET, MISSED, UNDECIDED = "met", "missed", "undecided"

Samples = Mapping[str, list[float]]  # Of one block: each contender's seconds, by round.


def pooled(blocks: Sequence[Samples]) -> dict[str, list[float]]:
    return {name: [x for block in blocks for x in block[name]] for name in blocks[0]}


def fastest(blocks: Sequence[Samples], names: Sequence[str]) -> str:
    return min(names, key=lambda name: statistics.median(pooled(blocks)[name]))


def _shortfall(blocks: Sequence[Samples], rival: str, ours: str, least: float) -> Estimate:
    """Returns the estimate of our time over the time that is `least` times the rival's speed."""
    return of_pairs([math.log(least / paired_ratio(x[rival], x[ours])) for x in blocks])


def speedup(blocks: Sequence[Samples], rival: str, ours: str, least: float = 1) -> dict[str, float]:
    """Returns the speed-up and its interval, as the test against the target `least` sees them."""
    shortfall = _shortfall(blocks, rival, ours, least)
    high, low = (least * math.exp(-end) for end in design.TARGETS.interval(shortfall))
    return {"speedup": least * math.exp(-shortfall.log_ratio), "low": low, "high": high}


def judge(blocks: Sequence[Samples], rival: str, ours: str, least: float) -> dict[str, Any]:
    """Whether `ours` is `least` times as fast as `rival`."""
    verdicts = {design.SLOWER: MISSED, design.UNSURE: UNDECIDED}
    verdict = verdicts.get(design.TARGETS.verdict(_shortfall(blocks, rival, ours, least)), MET)
    outcome = {"target": least, "verdict": verdict, "met": verdict == MET}
    return {"ours": ours, "rival": rival, **speedup(blocks, rival, ours, least), **outcome}


def missing_rivals(targets: Sequence[Target], block: Samples) -> list[str]:
    """Returns the rival of each target that cannot be judged, since that rival did not run."""
    return [target.rival for target in targets if target.rival not in block]


def status(judged: Sequence[Mapping[str, Any]], missing: Sequence[str] = ()) -> Status:
    """Returns the verdict on some targets. `missing` are the rivals of those that had none."""
    verdicts = {each["verdict"] for each in judged}
    return Status.of(MISSED in verdicts, is_judged=verdicts == {MET} and not missing)


def judge_all(
    targets: Sequence[Target], blocks: Sequence[Samples], peers: Sequence[str], project: str
) -> Iterator[dict[str, Any]]:
    """Each target whose rival ran.

    A workload with no target of its own may trail its fastest peer by one jitted dispatch.
    """
    if not targets:
        rival, every = fastest(blocks, peers), pooled(blocks)
        yield judge(blocks, rival, project, 1 / (1 + paired_ratio(every[DISPATCH], every[rival])))
    for target in (target for target in targets if target.rival in blocks[0]):
        forms = [x for x in blocks[0] if is_peer(x, project) and x.startswith(f"{target.rival},")]
        # The fastest of a rival's forms counts. JAX's forms have targets of their own.
        rival = fastest(blocks, [target.rival, *([] if target.rival == JAX else forms)])
        yield judge(blocks, rival, target.ours or project, target.least)


def need_another_block(blocks: int, judged: Sequence[Mapping[str, Any]]) -> bool:
    is_undecided = any(each["verdict"] == UNDECIDED for each in judged)
    return blocks < (design.TARGETS.most_blocks if is_undecided else design.TARGETS.least_blocks)
