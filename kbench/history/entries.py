"""An entry: the steps at one commit, in every environment, in the order in which they matter."""

import dataclasses
import functools
import re
import shlex
from collections.abc import Iterable

from ..model.cases import KINDS
from .series import Commit, Environment
from .steps import Step, counted_once


def _worst_first(step: Step) -> tuple[int, bool, float]:
    return KINDS.index(step.case.kind), not step.is_slower, -step.factor


@dataclasses.dataclass(frozen=True)
class Part:
    """The steps of an entry that one environment measured against one earlier commit."""

    environment: Environment
    last_before: Commit
    steps: list[Step]

    @property
    def span(self) -> int:
        return self.steps[0].span

    @property
    def is_gradual(self) -> bool:
        return self.steps[0].is_gradual


@dataclasses.dataclass(frozen=True)
class Entry:
    commit: Commit
    steps: list[Step]  # Worst first, with `default` counted once.

    @property
    def cases(self) -> int:
        return len({step.case.name for step in self.steps})

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Its parts, beginning with the one that spans the fewest commits."""
        by_place: dict[tuple[Environment, Commit, bool], list[Step]] = {}
        for step in self.steps:
            key = step.series.environment, step.last_before, step.is_gradual
            by_place.setdefault(key, []).append(step)
        parts = (Part(where, since, steps) for (where, since, _), steps in by_place.items())
        return sorted(parts, key=lambda part: part.span)

    @functools.cached_property
    def nearest(self) -> list[Step]:
        """The steps that span the fewest commits. A longer one may be an earlier commit's work."""
        return [step for step in self.steps if step.span == self.parts[0].span]

    @functools.cached_property
    def leads(self) -> list[Step]:
        """Of the kind that matters most, the worst step of each topic. Kernels come first."""
        kind, worst = self.nearest[0].case.kind, dict[str, Step]()
        for step in sorted(self.nearest, key=lambda step: not step.series.is_of_a_kernel):
            if step.case.kind == kind:
                worst.setdefault(step.series.topic, step)
        return list(worst.values())

    @property
    def other_kinds(self) -> dict[str, list[Step]]:
        by_kind: dict[str, list[Step]] = {}
        for step in self.nearest:
            if step.case.kind != self.leads[0].case.kind:
                by_kind.setdefault(step.case.kind, []).append(step)
        return by_kind

    @property
    def blame(self) -> str:
        """The command that would confirm its worst step."""
        lead = self.leads[0]
        name = lead.case.name
        quoted = shlex.quote(name) if re.search(r'["$`\\!]', name) else f'"{name}"'
        return f"kbench blame {lead.last_before.short} {self.commit.short} -b {quoted}"


def by_commit(steps: Iterable[Step]) -> list[Entry]:
    """Returns an entry for each commit that has steps, newest first."""
    steps_at: dict[Commit, list[Step]] = {}
    for step in sorted(counted_once(steps), key=_worst_first):
        steps_at.setdefault(step.commit, []).append(step)
    return [Entry(commit, steps_at[commit]) for commit in sorted(steps_at, reverse=True)]
