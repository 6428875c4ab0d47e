"""Groups the causes of many cases by the line of source that they point to."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from ..history.steps import Step
from ..measure.causes.differences import SEPARATOR, is_another_jax
from ..model.results import Cause

OPERATION = re.compile(r"(?P<text>(?:\d+ x )?(?P<name>\S+) .*?)(?: at (?P<source>.+:\d+))?")
FUNCTION = re.compile(r"(?P<name>.+?) \((?P<source>.+:\d+)\) gained .*")
OF_JIT = re.compile(r"(?P<name>.+?) \((?P<source>.+:\d+)\) (is traced|has lost).*")
VERBS = {"retrace": "retraces", "jit": "lost the jit of"}
NATIVE = re.compile(r".* is built from changed sources: (?P<source>.+)")
# Results of format 2 hold only the first few operations of a cause.
CUT_SHORT = re.compile(r"and (\d+) more")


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
        return "; ".join(f"{x} {', '.join(names)}".strip() for x, names in self.gists.items())


def _findings(cause: Cause) -> Iterator[tuple[str | None, str, str, str]]:
    """Each as its source, a verb and a name for the gist, and its whole text."""
    if cause.kind in ("program", "collectives"):
        verb, _, listed = cause.text.partition(": ")
        for item in listed.split(SEPARATOR):
            if CUT_SHORT.fullmatch(item):
                yield None, verb, "others", f"{verb}: {item.removeprefix('and ')}, not stored"
            elif found := OPERATION.fullmatch(item):
                # The line of an operation that is gone is one of the earlier commit.
                is_added = verb == "added"
                source, text = (found["source"], found["text"]) if is_added else (None, item)
                yield source, verb, found["name"], f"{verb}: {text}"
    elif cause.kind == "python" and (found := FUNCTION.fullmatch(cause.text)):
        yield found["source"], "more time in", found["name"], cause.text
    elif cause.kind in VERBS and (found := OF_JIT.fullmatch(cause.text)):
        yield found["source"], VERBS[cause.kind], found["name"], cause.text
    elif cause.kind == "native" and (found := NATIVE.fullmatch(cause.text)):
        yield found["source"], "changed native code", "", cause.text
    else:
        yield None, cause.text, "", cause.text


def by_source(steps: Sequence[Step]) -> list[Group]:
    """Another implementation or JAX comes first. Sources follow, in the order of their steps."""
    groups: dict[str, Group] = {}
    leading = {"implementation"}
    for step in steps:
        for cause in step.causes or (step.twin and step.twin.causes) or ():
            leading |= {cause.kind} if is_another_jax(cause) else set()
            for source, verb, name, text in _findings(cause):
                title = source or cause.kind
                group = groups.setdefault(title, Group(title, is_source=bool(source)))
                if not group.cases or group.cases[-1][0] is not step:
                    group.cases.append((step, []))
                group.cases[-1][1].append(text)
                if name or len(group.cases) == 1:
                    names = group.gists.setdefault(verb, [])
                    names += [name] if name and name not in names else []
    return sorted(groups.values(), key=lambda x: (x.title not in leading, not x.is_source))
