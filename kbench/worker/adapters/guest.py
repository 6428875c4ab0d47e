"""A benchmark that runs in a greenlet, and is sampled from outside its own loop.

Its adapter calls `imported`, then takes the size of each sample from `pause`.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

from ...model.endings import Refusal
from ...model.sampling import SAMPLE_SECONDS, CallSampler, Repeat, calls_to_fill_a_sample
from ...stats.rounds import repeated
from .turns import Turns

# The wait for a device that has nothing queued is shorter than this.
IDLE_WAIT_SECONDS = 0.0003


class Listed(NamedTuple):
    """One case, as an adapter finds it."""

    file: str
    function: str  # Its name in the file.
    argument: str  # Tells it from the function's other cases.
    code: str
    options: str  # Those that change what its time means.
    rounds: int = 0
    values: str = ""  # A digest of its parameters, if `argument` does not state them.


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a benchmark says of how it is to be sampled."""

    repeat: Repeat | None = None
    exactly: tuple[int, int] | None = None  # So many samples of so many calls, and no other call.
    warm_up_seconds: float = 0.0
    is_by_the_wall: bool = True


def source_of(function: Any) -> str:
    """Returns its text without decorators, so that a new parameter keeps the others' history."""
    while isinstance(function, functools.partial):
        function = function.func
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        text = textwrap.dedent(inspect.getsource(function))
        return "".join(text.splitlines(True)[ast.parse(text).body[0].lineno - 1 :])
    return getattr(function, "__qualname__", type(function).__qualname__)


def refuse(what: str) -> Refusal:
    return Refusal("failed", f"UnsupportedError: kbench cannot honour {what}")


_turns: Turns  # A process has one guest.


def imported() -> None:
    """Its file has been imported, and nothing of the case has run."""
    _turns.suspend(None)


def pause(message: Rules | float) -> int:
    """Gives its rules, or the seconds of the last sample. Returns the calls of the next, or 0."""
    if isinstance(message, Rules):
        return int(_turns.suspend(message))
    # JAX keeps its order for each thread, so the one that has dispatched must wait.
    return int(_turns.suspend((message, _wait_for_jax())))


def sample_with(timed: Callable[[int], float], rules: Rules) -> None:
    """For an adapter that has a function to time. `timed(calls)` gives their seconds."""
    calls = pause(rules)
    while calls:
        calls = pause(timed(calls))


@functools.cache
def _markers(jax: Any) -> list[Callable[[], Any]]:
    """Tiny programs that run after all that this thread has dispatched.

    A CPU keeps that order on each device, and among the programs that span several.
    """

    def compiled(place: Any) -> Callable[[], Any]:
        zero = jax.device_put(0, place)
        return functools.partial(jax.jit(lambda x: -x).lower(zero).compile(), zero)

    devices, sharding = jax.local_devices(), jax.sharding
    everywhere = sharding.NamedSharding(sharding.Mesh(devices, "all"), sharding.PartitionSpec())
    with ThreadPoolExecutor(1) as thread:  # The benchmark may have set a mesh for this one.
        return list(thread.map(compiled, [*devices, everywhere] if devices[1:] else devices))


def _wait_for_jax() -> float:
    """Work that was only dispatched would run on into another commit's sample."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if not (bridge and bridge.backends_are_initialized()):
        return 0.0
    jax = sys.modules["jax"]
    markers = _markers(jax)
    started = perf_counter()
    with jax.disable_jit(False):
        jax.block_until_ready([marker() for marker in markers])
    return max(0.0, perf_counter() - started - len(markers) * IDLE_WAIT_SECONDS)


class Guest(CallSampler):
    """`run()` imports the benchmark, sets it up, loops and ends it."""

    spans_calls = True

    def __init__(self, run: Callable[[], None]) -> None:
        global _turns
        _turns = Turns(run)
        self._switch("was not found")
        self.calls, self.samples, self._is_in_its_loop = 1, 0, False

    def _switch(self, otherwise: str, *message: int) -> Any:
        answer = _turns.resume(*message)
        if _turns.has_ended:
            raise Refusal("failed", f"UsageError: the benchmark {otherwise}")
        return answer

    def set_up(self, quick: bool) -> float | None:
        """Runs it up to its loop, and warms it up. Returns the wall seconds of a call."""
        self.rules: Rules = self._switch("ended before it timed anything")
        self.is_by_the_wall, self._is_in_its_loop = self.rules.is_by_the_wall, True
        if self.rules.exactly:
            self.calls = self.rules.exactly[1]
            return None
        self._run(1)  # It may compile.
        for _ in repeated(1, 1 if quick else sys.maxsize, self.rules.warm_up_seconds):
            seconds = self._calibrate()
        return seconds

    def _calibrate(self) -> float:
        while True:
            started = perf_counter()
            self._run(self.calls)
            seconds = perf_counter() - started
            if seconds >= SAMPLE_SECONDS:
                return seconds / self.calls
            self.calls = calls_to_fill_a_sample(self.calls, seconds)

    def _run(self, calls: int) -> float:
        """In a long loop, dispatch waits for the device. So here the wait at the end counts."""
        seconds, waited = self._switch("left its loop early", calls)
        return float(seconds + (waited if self.is_by_the_wall and not self.rules.exactly else 0.0))

    def resume(self, calls: int, warm_up: int) -> None:
        if not self.rules.exactly:
            self.calls = calls
            if warm_up:
                self._run(warm_up)

    def sample(self) -> float:
        self.samples += 1
        return self._run(self.calls) / self.calls

    def close(self) -> None:
        """Runs what follows its loop, such as a test's assertions."""
        if self._is_in_its_loop and not _turns.has_ended:
            _turns.resume(0)
