"""Turns the evidence of two arms into causes. Each names something that was seen to differ."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from ...model.causes import (
    Cause,
    EditedFile,
    ExtraOperation,
    LostDonation,
    LostJit,
    MoreCalls,
    MoreTemporaries,
    OtherEnvironment,
    OtherImplementation,
    OtherNativeCode,
    OtherOperations,
    Retrace,
    SlowerFunction,
    SlowerHandler,
)
from ...model.evidence import Evidence, Function, Operation, Traced

MOST_FUNCTIONS = 4
# Of the time that a call has gained, the share for which a function is named.
TELLING_SHARE = 0.15
OFTEN = 0.5  # In a call. It stands for every call, with room for a warm-up's share.
PROFILE_NOISE = 0.05
# Less than this is bookkeeping, such as a tuple's table.
TELLING_BYTES = 1024
CHEAP = ("add", "broadcast", "compare", "convert", "iota", "multiply", "select", "subtract")
NO_FUNCTION = Function(0, "", 0.0, 0.0)


def _implementations(a: Evidence, b: Evidence) -> Iterator[Cause]:
    for op in filter(a.choices.__contains__, b.choices):
        (before, _), (now, reason) = a.choices[op], b.choices[op]
        if before != now:
            yield OtherImplementation(op, before, now, reason)


def _retraces(a: Evidence, b: Evidence) -> Iterator[Cause]:
    """Yields the costliest function that a call now traces. Others mostly lie within it."""
    before = collections.defaultdict(Traced, a.retraced)
    gains = [
        (now.seconds - before[name].seconds, name)
        for name, now in b.retraced.items()
        if now.events >= before[name].events + OFTEN
    ]
    in_a, in_b = (sum(traced.events for traced in arm.retraced.values()) for arm in (a, b))
    if gains and in_b >= in_a + OFTEN:
        gain, name = max(gains)
        now = b.retraced[name]
        is_compiled = bool(now.compilations)
        yield Retrace(name, now.source, is_compiled, before[name].traces, now.traces, gain)


def _lost_jits(a: Evidence, b: Evidence) -> Iterator[Cause]:
    """Under jit, a function's Python does not run in a warm call.

    It does if it is traced again, so beside a retrace it counts only if it leads to that.
    """
    lost = a.compiled - b.compiled
    new = [traced for name, traced in b.retraced.items() if name not in a.retraced]
    for (path, name), now in b.functions.items():
        is_new = now.calls >= OFTEN > a.functions.get((path, name), NO_FUNCTION).calls
        is_eager = not new or any(name in traced.callers for traced in new)
        if is_new and is_eager and now.is_own and name.rpartition(".")[2] in lost:
            yield LostJit(name, f"{path}:{now.line}")


def _operations_of(evidence: Evidence, collectives: bool) -> list[Operation]:
    every = (operation for program in evidence.programs for operation in program.operations)
    return [operation for operation in every if operation.is_collective == collectives]


def _only_in(arm: Evidence, other: Evidence, collectives: bool) -> tuple[ExtraOperation, ...]:
    """Returns them largest first, and of equal ones those that are seldom cheap."""
    ours, theirs = _operations_of(arm, collectives), _operations_of(other, collectives)
    # Where several are alike, the new one is at a line that the other arm does not have.
    known = {(op, op.source) for op in theirs}
    likeliest_last = sorted(ours, key=lambda op: (bool(op.source), (op, op.source) not in known))
    sources = {op: op.source for op in likeliest_last}
    extra = collections.Counter(ours) - collections.Counter(theirs)
    ranked = sorted(extra, key=lambda op: (-op.size, op.name in CHEAP, op.name))
    return tuple(ExtraOperation(op.name, op.shape, extra[op], sources[op]) for op in ranked)


def _operations(a: Evidence, b: Evidence, is_a_gain: bool) -> Iterator[Cause]:
    """Yields the slower arm's own operations before the faster arm's."""
    for collectives in (True, False):
        for are_added in (not is_a_gain, is_a_gain):
            operations = _only_in(b, a, collectives) if are_added else _only_in(a, b, collectives)
            if operations:
                yield OtherOperations(collectives, are_added, operations)


def _memory(a: Evidence, b: Evidence) -> Iterator[Cause]:
    before, now = (sum(program.aliased_bytes for program in arm.programs) for arm in (a, b))
    if before - now >= TELLING_BYTES:
        yield LostDonation(before - now)
    before, now = (sum(program.temporary_bytes for program in arm.programs) for arm in (a, b))
    if now - before >= TELLING_BYTES:
        yield MoreTemporaries(before, now)


def _native(a: Evidence, b: Evidence, sources: Sequence[EditedFile]) -> Iterator[Cause]:
    """A library with a new name counts if it has taken another's place."""
    is_one_gone = bool(a.libraries.keys() - b.libraries.keys())
    comparable = (name for name in b.libraries if is_one_gone or name in a.libraries)
    known = set(a.libraries.values())
    if changed := tuple(name for name in comparable if b.libraries[name] not in known):
        yield OtherNativeCode(changed, tuple(sources))


def _handlers(a: Evidence, b: Evidence) -> Iterator[Cause]:
    """Yields those that both arms call, and that have a telling share of what all have gained."""
    gains = {name: b.handlers[name] - a.handlers[name] for name in a.handlers if name in b.handlers}
    least_gain = TELLING_SHARE * sum(gain for gain in gains.values() if gain > 0)
    for name in sorted(gains, key=gains.__getitem__, reverse=True):
        if gains[name] > max(least_gain, PROFILE_NOISE * a.handlers[name]):
            yield SlowerHandler(name, a.handlers[name], b.handlers[name])


def _environment(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[Cause]:
    names = sorted({*before, *now}, key=lambda name: (not name.startswith("jax"), name.lower()))
    changed = [name for name in names if before.get(name) != now.get(name)]
    if changed:
        yield OtherEnvironment(
            tuple((name, before.get(name, ""), now.get(name, "")) for name in changed)
        )


def _is_busier(before: Function, now: Function) -> bool:
    return now.calls > 1.1 * before.calls + 0.25


def _stands_out(before: Function, now: Function, a: Evidence, b: Evidence) -> bool:
    """Returns whether a function gained far more than a busy machine could have cost it."""
    others_before, others_now = a.seconds - before.seconds, b.seconds - now.seconds
    drift = 1.0
    if others_before > PROFILE_NOISE * a.seconds:
        drift = max(1.0, others_now / others_before)
    return now.seconds - b.lost > 1.5 * drift * before.seconds


def _python(a: Evidence, b: Evidence, is_explained: bool) -> Iterator[Cause]:
    """Yields the functions that gained time.

    One with the same code and as many calls may only be waiting longer. It is not named if another
    cause explains the wait, or if a busy machine could.
    """
    if b.seconds - b.lost <= (1 + PROFILE_NOISE) * (a.seconds - a.lost):
        return
    least_gain = max(TELLING_SHARE * (b.seconds - a.seconds), PROFILE_NOISE * a.seconds)
    pairs = {key: (a.functions.get(key, NO_FUNCTION), now) for key, now in b.functions.items()}
    gains = {key: now.seconds - before.seconds for key, (before, now) in pairs.items()}
    largest_first = sorted(gains, key=gains.__getitem__, reverse=True)

    for path, name in largest_first[:MOST_FUNCTIONS]:
        (before, now), gain = pairs[path, name], gains[path, name]
        has_changed = before.code != now.code or _is_busier(before, now)
        stands_out = not is_explained and _stands_out(before, now, a, b)
        if gain >= least_gain and (has_changed or stands_out):
            source = f"{path}:{now.line}"
            yield SlowerFunction(name, source, gain, before.calls, now.calls, not has_changed)

    # Many small functions can gain what no one of them does.
    busier = tuple(key for key in largest_first if _is_busier(*pairs[key]))
    in_a = round(sum(function.calls for function in a.functions.values()))
    in_b = round(sum(function.calls for function in b.functions.values()))
    gained_together = sum(gains[key] for key in busier)
    if len(busier) > 1 and in_b > 1.1 * in_a and gained_together >= least_gain:
        yield MoreCalls(in_a, in_b, busier)


def between(
    a: Evidence,
    b: Evidence,
    sources: Sequence[EditedFile],
    settings: Sequence[Mapping[str, str]],
    is_a_gain: bool = False,
) -> list[Cause]:
    """Returns why `b` is slower, or with `is_a_gain` faster. The most telling cause is first.

    `settings` holds each arm's variables.
    """
    fast, slow = (b, a) if is_a_gain else (a, b)

    def directed(costs: Iterable[Cause]) -> list[Cause]:
        return [msgspec.structs.replace(cost, is_a_gain=is_a_gain) for cost in costs]

    native = list(_native(a, b, sources))
    of_the_call = [
        *_implementations(a, b),
        *directed([*_lost_jits(fast, slow), *_retraces(fast, slow), *_memory(fast, slow)]),
        *_operations(a, b, is_a_gain),
        *native,
        *directed(_handlers(fast, slow) if native else ()),
    ]
    around = [*_environment(a.packages, b.packages), *_environment(*settings)]
    # Another JAX explains nothing by itself: its user wants to know which part of it.
    is_another_jax = any(cause.comes_first for cause in around)
    is_explained = bool(of_the_call or (around and not is_another_jax))
    return [*of_the_call, *directed(_python(fast, slow, is_explained)), *around]
