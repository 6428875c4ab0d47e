"""Causes in words: those of one case, and those of many grouped by their line of source."""

import dataclasses
from collections.abc import Sequence

from ..errors import abridged
from ..history.entries import Entry
from ..history.steps import Step
from ..model.causes import SEPARATOR, Cause, Remark

NOTHING_FOUND = "no cause was found: the programs, native code, Python calls and packages agree"
NOT_SEEN = "the case did not run again, so no cause was sought"
MOST_ITEMS, MOST_NAMES, LONGEST_GIST = 4, 8, 200


def shortened(text: str) -> str:
    items = text.split(SEPARATOR)
    if len(items) > MOST_ITEMS + 1:
        items[MOST_ITEMS:] = [f"and {len(items) - MOST_ITEMS} more"]
    return SEPARATOR.join(items)


def in_words(causes: list[Cause] | None) -> list[str]:
    if not causes:
        return [NOT_SEEN if causes is None else NOTHING_FOUND]
    return [f"{cause.kind}: {shortened(cause.text)}" for cause in causes]


@dataclasses.dataclass
class Group:
    """A source line or file, or else a kind of cause that has none."""

    title: str
    is_source: bool
    # In a few words, and without the shapes and sizes that differ from case to case.
    gists: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    cases: list[tuple[Step, list[str]]] = dataclasses.field(default_factory=list)

    @property
    def gist(self) -> str:
        """One line, however many cases and names there are."""
        parts = []
        for verb, names in self.gists.items():
            more = [f"and {len(names) - MOST_NAMES} more"] if names[MOST_NAMES:] else []
            parts.append(f"{shortened(verb)} {', '.join([*names[:MOST_NAMES], *more])}".strip())
        return abridged(SEPARATOR.join(parts), LONGEST_GIST)

    def add(self, step: Step, remark: Remark) -> None:
        if not self.cases or self.cases[-1][0] is not step:
            self.cases.append((step, []))
        self.cases[-1][1].append(remark.text)
        # A remark with no name has a case's own figures in its verb, so the first case's serve.
        if remark.name or len(self.cases) == 1:
            names = self.gists.setdefault(remark.verb, [])
            if remark.name and remark.name not in names:
                names.append(remark.name)


def by_source(steps: Sequence[Step]) -> list[Group]:
    """Returns the groups. Another implementation or JAX comes first, and then the sources."""
    groups: dict[str, Group] = {}
    leading = set()
    for step in steps:
        for cause in step.causes or (step.twin and step.twin.causes) or ():
            if cause.comes_first:
                leading.add(cause.kind)
            for remark in cause.remarks():
                title = remark.source or cause.kind
                groups.setdefault(title, Group(title, bool(remark.source))).add(step, remark)
    return sorted(
        groups.values(), key=lambda group: (group.title not in leading, not group.is_source)
    )


def nearest(entry: Entry) -> list[Group]:
    """Returns the causes of an entry's nearest steps. The likeliest is first."""
    leads = entry.leads
    return by_source([*leads, *(step for step in entry.nearest if step not in leads)])


def every(entry: Entry) -> list[Group]:
    """Returns those, and then the causes of the steps that span more commits."""
    longer = [step for step in entry.steps if step.span > entry.parts[0].span]
    return [*nearest(entry), *by_source(longer)]
