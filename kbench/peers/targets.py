"""Speed-ups with their intervals, and the verdicts on speed targets.

A block is one fresh process that samples all the contenders of a workload in turn.
"""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic

from ..harness.peers import JAX, Target
from ..harness.workload import BASELINE
from ..measure.loop import Member
from ..model.verdicts import Status
from ..stats import design
from ..stats.estimates import Estimate, of_pairs
from .protocol import OURS, Samples, is_peer

DISPATCH = "one jitted dispatch"
# A swept shape may be this fast beside plain JAX, or else this much slower.
LEAST_SPEEDUP, ALLOWED_SECONDS = 0.9, 5e-6
MET, MISSED, UNDECIDED = "met", "missed", "undecided"


def paired_ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def pooled(blocks: Sequence[Samples]) -> dict[str, list[float]]:
    return {name: [seconds for block in blocks for seconds in block[name]] for name in blocks[0]}


def fastest(blocks: Sequence[Samples], names: Sequence[str]) -> str:
    return min(names, key=lambda name: statistics.median(pooled(blocks)[name]))


def _shortfall(blocks: Sequence[Samples], rival: str, ours: str, least: float) -> Estimate:
    """Returns the estimate of our time over the time that is `least` times the rival's speed."""
    return of_pairs([math.log(least / paired_ratio(block[rival], block[ours])) for block in blocks])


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
    verdicts = {target["verdict"] for target in judged}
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
        forms = [
            name
            for name in blocks[0]
            if is_peer(name, project) and name.startswith(f"{target.rival},")
        ]
        # The fastest of a rival's forms counts. JAX's forms have targets of their own.
        rival = fastest(blocks, [target.rival, *([] if target.rival == JAX else forms)])
        yield judge(blocks, rival, target.ours or project, target.least)


@dataclasses.dataclass(frozen=True)
class UntilDecided(Generic[Member]):
    """The stopping rule of the speed targets. `judged` has each member's verdicts so far."""

    judged: Mapping[Member, Sequence[Mapping[str, Any]]]

    def wanted(self, blocks: int) -> dict[Member, None]:
        if blocks < design.TARGETS.least_blocks:
            return dict.fromkeys(self.judged)
        if blocks >= design.TARGETS.most_blocks:
            return {}
        return {
            member: None
            for member, targets in self.judged.items()
            if any(target["verdict"] == UNDECIDED for target in targets)
        }


def judge_swept(blocks: Sequence[Samples]) -> dict[str, Any]:
    """Returns the verdict beside plain JAX. `rivals` has those beside the workload's own rivals."""
    seconds = {name: statistics.median(samples) for name, samples in pooled(blocks).items()}
    judged = {
        name: judge(blocks, name, OURS, min(LEAST_SPEEDUP, theirs / (theirs + ALLOWED_SECONDS)))
        for name, theirs in seconds.items()
        if name != OURS
    }
    return {"seconds": seconds[OURS], **judged.pop(BASELINE), "rivals": list(judged.values())}


def of_a_shape(result: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns all the verdicts on one swept shape."""
    return [result, *result["rivals"]]
