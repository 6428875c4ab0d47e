"""Times the cases of one benchmark in a block: its workers take turns, a sample at a time."""

import dataclasses
import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..model.arms import Arm
from ..model.cases import Case
from ..model.sampling import ENDLESS, SAMPLE_SECONDS, USUAL_REPEAT
from ..stats.call_cost import Sample, mean_costs
from ..stats.rounds import Rounds
from ..worker.protocol import Opened, Sampled, Turn
from .host import Conditions

# A call that is far slower than its peers is not batched beyond this time.
LONGEST_BATCH_SECONDS = 0.04
# Before each sample, a call that is shorter than the first figure is repeated for the second,
# untimed. That refills the caches, which the other arms have used meanwhile.
WARMED_SECONDS, WARM_UP_SECONDS = 0.003, 0.0003
# In a run of many cases, the first blocks share these seconds for each arm. A case still gets the
# fewest seconds, since any less would be paid for in later blocks.
SECONDS_OF_A_RUN, FEWEST_SECONDS = 30.0, 0.1
# Later blocks are longer: an undecided case gains more from samples than from further processes.
FIRST_BLOCKS, LATER_BLOCKS_LONGER = 2, 2
# Longer again while a mean's standard error is above this, as with a rare cost or a busy machine.
FAIR_ERROR, NOISY_BLOCKS_LONGER = 0.025, 3

Job = tuple[Case, Arm]
# Gives a job its turn, and returns None if the job has ended.
Take = Callable[[Job, Turn], Sampled | None]


def _is_precise(rows: Sequence[Mapping[Job, Sample]]) -> bool:
    """The load is not known until the samples end, so all that was lost is taken off."""
    return all(cost.error < FAIR_ERROR for cost in mean_costs(rows, load=1).values())


class Size(NamedTuple):
    """Of one turn."""

    calls: int
    warm_up: int


def _sizes(seconds: Mapping[Job, float]) -> dict[Job, Size]:
    """Returns the size of each job's turns, from the seconds of its call.

    All span as many calls, so that the start of a sample weighs the same in each.
    """
    shortest = max(min(seconds.values()), 1e-9)
    calls = math.ceil(SAMPLE_SECONDS / shortest)
    warm_up = math.ceil(WARM_UP_SECONDS / shortest) if shortest < WARMED_SECONDS else 0
    by_job = {}
    for job, of_a_call in seconds.items():
        is_comparable = of_a_call < 10 * shortest or of_a_call * calls < LONGEST_BATCH_SECONDS
        by_job[job] = Size(calls, warm_up) if is_comparable else Size(1, min(warm_up, 1))
    return by_job


def _checked_sizes(opened: Mapping[Job, Opened], take: Take) -> dict[Job, Size]:
    """Returns the sizes for the jobs of one case, once each short call has been timed alone.

    The workers warm up all at once, and one that waited for a core seems far slower than it is.
    Its turns would then be single calls on cold caches, and it would read slow in the whole block.
    """
    seconds = {job: answer.seconds or SAMPLE_SECONDS for job, answer in opened.items()}
    in_doubt = [job for job, x in opened.items() if x.seconds and not x.counts_its_samples]
    while in_doubt and min(seconds.values()) < SAMPLE_SECONDS:
        before, sizes = dict(seconds), _sizes(seconds)
        for job in in_doubt:
            if sampled := take(job, Turn(*sizes[job], round_number=0)):
                seconds[job] = min(seconds[job], sampled.seconds)
        in_doubt = [job for job in in_doubt if seconds[job] < before[job] / 2]
    return _sizes(seconds)


@dataclasses.dataclass(frozen=True)
class Allowance:
    """How long one case is sampled in one block. The seconds are those of all its arms."""

    least_rounds: int
    most_rounds: int
    usual_seconds: float
    longest_seconds: float

    @classmethod
    def of(cls, opened: Opened, arms: int, block: int, conditions: Conditions) -> "Allowance":
        repeat = 1 if conditions.quick else opened.repeat or USUAL_REPEAT
        least, most, seconds = (repeat, repeat, 0.0) if isinstance(repeat, int) else repeat
        is_ours_to_choose, is_later = repeat == USUAL_REPEAT, block >= FIRST_BLOCKS
        if is_later:
            seconds *= LATER_BLOCKS_LONGER
        elif is_ours_to_choose:
            share = SECONDS_OF_A_RUN / conditions.timed_cases
            seconds = min(seconds, max(FEWEST_SECONDS, share))
        stretch = NOISY_BLOCKS_LONGER if is_later and is_ours_to_choose else 1
        return cls(least, most, seconds * arms, seconds * arms * stretch)

    def is_spent(self, seconds: float, rows: Sequence[Mapping[Job, Sample]]) -> bool:
        """However steady the samples look, a rarer cost may be yet to come."""
        if seconds > self.longest_seconds:
            return True
        return seconds > self.usual_seconds and _is_precise(rows)


class Turns:
    """The turns of one case's jobs."""

    def __init__(
        self, opened: Mapping[Job, Opened], block: int, conditions: Conditions, take: Take
    ) -> None:
        first = next(iter(opened.values()))
        self._sizes, self._take, self._quick = _checked_sizes(opened, take), take, conditions.quick
        self._allowance = allowance = Allowance.of(first, len(opened), block, conditions)
        self._round_number = random.randrange(1024)
        self.latest: dict[Job, Sampled] = {}
        if first.counts_its_samples:
            self.rounds = Rounds(self._round, list(opened), ENDLESS, self._has_asvs_samples)
        else:
            limits = allowance.least_rounds, allowance.most_rounds, allowance.longest_seconds
            self.rounds = Rounds(self._round, list(opened), limits, self._has_had_time)

    def _has_had_time(self, rounds: Rounds[Job, Sample]) -> bool:
        return self._allowance.is_spent(rounds.seconds, rounds.rows)

    def _has_asvs_samples(self, rounds: Rounds[Job, Sample]) -> bool:
        latest = [self.latest[job] for job in rounds.keys]
        if self._quick or all(sampled.is_done for sampled in latest):
            return True
        if any(sampled.owes_samples for sampled in latest):
            return False
        # Its `setup` does not count, and a job that has ended counts as the others do.
        of_each = statistics.fmean(sampled.seconds_so_far for sampled in latest)
        return self._allowance.is_spent(of_each * len(self._sizes), rounds.rows)

    def _round(self, order: Sequence[Job]) -> dict[Job, Sample]:
        # With samples of one length, a periodic cost could fall into the warm-up every time.
        one_more = random.randrange(2)
        row = {}
        for job in order:
            calls, warm_up = self._sizes[job]
            turn = Turn(calls + one_more if warm_up else calls, warm_up, self._round_number)
            if sampled := self._take(job, turn):
                self.latest[job] = sampled
                row[job] = Sample(sampled.seconds, sampled.calls, sampled.lost)
        self._round_number += 1
        return row
