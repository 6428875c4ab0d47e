"""The one loop that takes blocks, for every command. A stopping rule says when it ends.

It prints and stores nothing. Its caller is told of each block, and may stop early.
"""

import dataclasses
import itertools
import random
from collections.abc import Collection, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

Member = TypeVar("Member")  # Such as a case.
Wish = TypeVar("Wish")  # What to measure of it, such as some arms.


class Batch(Protocol[Member, Wish]):
    """Things that are measured together."""

    def has(self, member: Member) -> bool: ...

    def take_block(self, wanted: dict[Member, Wish], number: int) -> float:
        """Adds a replicate, and returns the seconds of it in which an accelerator was starting."""


class StoppingRule(Protocol[Member, Wish]):
    def wanted(self, blocks: int) -> dict[Member, Wish]:
        """Returns what needs another block, after that many. The loop ends when nothing does."""


@dataclasses.dataclass(frozen=True)
class BlockBegins:
    number: int  # From 0.
    waiting: int  # How many members it measures, in all the batches.


@dataclasses.dataclass(frozen=True)
class BlockTaken(Generic[Member]):
    """Of one batch."""

    members: Collection[Member]
    startup_seconds: float


class Stopped:
    """The rule wants no more."""


def take_blocks(
    batches: Sequence[Batch[Member, Wish]], rule: StoppingRule[Member, Wish]
) -> Iterator[BlockBegins | BlockTaken[Member] | Stopped]:
    for number in itertools.count():
        wanted = rule.wanted(number)
        if not wanted:
            break
        yield BlockBegins(number, len(wanted))
        # In random order, so that a caller that stops early leaves no batch out every time.
        for batch in random.sample(batches, len(batches)):
            of_the_batch = {member: wish for member, wish in wanted.items() if batch.has(member)}
            if of_the_batch:
                startup_seconds = batch.take_block(of_the_batch, number)
                yield BlockTaken(of_the_batch.keys(), startup_seconds)
    yield Stopped()
