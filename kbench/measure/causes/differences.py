"""Turns the evidence of two arms into causes. Each names something that was seen to differ."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from ...model.results import Cause
from ...units import counted, quantity
from ...worker.evidence import Evidence, Function
from ...worker.hlo import Operation
from ...worker.tracing import Traced

SEPARATOR = "; "  # Between the items of a cause's text.
MOST_FUNCTIONS = 4
# Of the time that a call has gained, the share for which a function is named.
TELLING_SHARE = 0.15
OFTEN = 0.5  # In a call. It stands for every call, with room for a warm-up's share.
PROFILE_NOISE = 0.05
# Less than this is bookkeeping, such as a tuple's table.
TELLING_BYTES = 1024
CHEAP = ("add", "broadcast", "compare", "convert", "iota", "multiply", "select", "subtract")
NO_FUNCTION = Function(0, "", 0.0, 0.0)


def _listed(items: Sequence[str]) -> str:
    return SEPARATOR.join(items)


def _implementations(a: Evidence, b: Evidence) -> Iterator[Cause]:
    for op, (now, reason) in b.choices.items():
        if (before := a.choices.get(op, (now,))[0]) != now:
            yield Cause("implementation", f"{op} takes {now}, and took {before}: {reason}")


def _retraces(a: Evidence, b: Evidence) -> Iterator[Cause]:
    """The costliest function that a call now traces or compiles. Others mostly lie within it."""
    before = collections.defaultdict(Traced, a.retraced)
    more = [
        (now.seconds - before[name].seconds, name)
        for name, now in b.retraced.items()
        if now.events >= before[name].events + OFTEN
    ]
    totals = [sum(x.events for x in arm.retraced.values()) for arm in (a, b)]
    if more and totals[1] >= totals[0] + OFTEN:
        gain, name = max(more)
        now = b.retraced[name]
        what = "traced and compiled" if now.compilations else "traced"
        where = f" ({now.source})" if now.source else ""
        counts = f"{before[name].traces:.3g} -> {now.traces:.3g} traces"
        cost = quantity(gain, "seconds")
        yield Cause("retrace", f"{name}{where} is {what} again on every call: {counts}, {cost}")


def _lost_jits(a: Evidence, b: Evidence) -> Iterator[Cause]:
    """Under jit, a function's Python does not run in a warm call.

    It does if it is traced again, so beside a retrace it counts only if it leads to that.
    """
    lost = a.compiled - b.compiled
    new = [x for name, x in b.retraced.items() if name not in a.retraced]
    for (path, name), now in b.functions.items():
        is_new = now.calls >= OFTEN > a.functions.get((path, name), NO_FUNCTION).calls
        is_eager = not new or any(name in traced.callers for traced in new)
        if is_new and is_eager and now.is_own and name.rpartition(".")[2] in lost:
            text = "has lost its jit, and runs operation by operation"
            yield Cause("jit", f"{name} ({path}:{now.line}) {text}")


def _only_in(arm: Evidence, other: Evidence, collectives: bool) -> list[str]:
    """Largest first, and of equal ones those that are seldom cheap."""

    def every(evidence: Evidence) -> list[Operation]:
        found = (x for program in evidence.programs for x in program.operations)
        return [x for x in found if x.is_collective == collectives]

    ours, theirs = every(arm), every(other)
    old_sources = {(x, x.source) for x in theirs}
    # Where several are alike, the new one is at a line that the other arm does not have.
    ranked = sorted(ours, key=lambda x: (bool(x.source), (x, x.source) not in old_sources))
    sources = {x: x.source for x in ranked}
    extra = collections.Counter(ours) - collections.Counter(theirs)
    return [
        f"{f'{extra[x]} x ' if extra[x] > 1 else ''}{x.name} {x.shape}"
        + (f" at {sources[x]}" if sources[x] else "")
        for x in sorted(extra, key=lambda x: (-x.size, x.name in CHEAP, x.name))
    ]


def _operations(a: Evidence, b: Evidence) -> Iterator[Cause]:
    for kind in ("collectives", "program"):
        for verb, arms in (("added", (b, a)), ("gone", (a, b))):
            if found := _only_in(*arms, collectives=kind == "collectives"):
                yield Cause(kind, f"{verb}: {_listed(found)}")


def _memory(a: Evidence, b: Evidence) -> Iterator[Cause]:
    def totals(field: str) -> list[int]:
        return [sum(getattr(x, field) for x in arm.programs) for arm in (a, b)]

    before, now = totals("aliased_bytes")
    if before - now >= TELLING_BYTES:
        lost = quantity(before - now, "bytes")
        yield Cause("memory", f"a donation is lost: {lost} of results no longer reuse an argument")
    before, now = totals("temporary_bytes")
    if now - before >= TELLING_BYTES:
        sizes = quantity(before, "bytes"), quantity(now, "bytes")
        yield Cause("memory", "temporaries grew from {} to {}".format(*sizes))


def _native(a: Evidence, b: Evidence, sources: Sequence[str]) -> Iterator[Cause]:
    changed = [name for name, x in b.libraries.items() if a.libraries.get(name, x) != x]
    if changed and sources:
        yield Cause(
            "native", f"{_listed(changed)} is built from changed sources: {_listed(sources)}"
        )
    elif changed:
        yield Cause(
            "native", f"{_listed(changed)} was built otherwise, from the same native sources"
        )


def _changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    names = sorted({*before, *now}, key=lambda name: (not name.startswith("jax"), name.lower()))
    return [
        f"{name} {before.get(name) or '(none)'} -> {now.get(name) or '(none)'}"
        for name in names
        if before.get(name) != now.get(name)
    ]


def _python(a: Evidence, b: Evidence, explained: bool) -> Iterator[Cause]:
    """The functions that gained time.

    One with the same code and as many calls may only be waiting longer. It is not named if another
    cause has `explained` the wait, or if a busy machine could.
    """
    least = max(TELLING_SHARE * (b.seconds - a.seconds), PROFILE_NOISE * a.seconds)
    if b.seconds - b.lost <= (1 + PROFILE_NOISE) * (a.seconds - a.lost):
        return
    pairs = {key: (a.functions.get(key, NO_FUNCTION), now) for key, now in b.functions.items()}
    gains = {key: now.seconds - before.seconds for key, (before, now) in pairs.items()}
    busier = [key for key, (x, y) in pairs.items() if y.calls > 1.1 * x.calls + 0.25]
    for path, name in sorted(gains, key=gains.__getitem__, reverse=True)[:MOST_FUNCTIONS]:
        before, now = pairs[path, name]
        has_changed = before.code != now.code or (path, name) in busier
        others = a.seconds - before.seconds, b.seconds - now.seconds
        drift = max(1, others[1] / others[0]) if others[0] > PROFILE_NOISE * a.seconds else 1
        is_clear = not explained and now.seconds - b.lost > 1.5 * drift * before.seconds
        if gains[path, name] >= least and (has_changed or is_clear):
            calls = f"{before.calls:.3g} -> {counted(round(now.calls), 'call')}"
            gain = quantity(gains[path, name], "seconds")
            yield Cause("python", f"{name} ({path}:{now.line}) gained {gain}, profiled; {calls}")
    totals = [round(sum(x.calls for x in arm.functions.values())) for arm in (a, b)]
    # Many small functions can gain what no one of them does.
    if busier[1:] and totals[1] > 1.1 * totals[0] and sum(map(gains.__getitem__, busier)) >= least:
        busier.sort(key=gains.__getitem__, reverse=True)
        named = _listed([f"{name} ({path})" for path, name in busier])
        yield Cause("python", f"Python calls rose from {totals[0]:,} to {totals[1]:,}: {named}")


def is_another_jax(cause: Cause) -> bool:
    """Then most other differences follow from that one."""
    return cause.kind == "environment" and cause.text.startswith("jax ")


def between(
    a: Evidence, b: Evidence, native_sources: Sequence[str], settings: Sequence[Mapping[str, str]]
) -> list[Cause]:
    """The most telling first. `settings` holds each arm's environment variables."""
    found = [
        *_implementations(a, b),
        *_lost_jits(a, b),
        *_retraces(a, b),
        *_memory(a, b),
        *_operations(a, b),
        *_native(a, b, native_sources),
    ]
    around = _changes(a.packages, b.packages), _changes(*settings)
    found += _python(a, b, explained=bool(found or any(around)))
    found += (Cause("environment", _listed(changes)) for changes in around if changes)
    return sorted(found, key=lambda cause: not is_another_jax(cause))
