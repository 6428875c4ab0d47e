"""The adapter for google_benchmark. It takes the package's place, whose loop is in C++."""

import contextlib
import dataclasses
import itertools
import operator
import runpy
import sys
import time
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...model.endings import Refusal
from ...model.sampling import USUAL_REPEAT
from ..protocol import AdaptedSetup
from . import guest

# These choose how Google's own runner prints, or what it derives from the times.
OF_THE_REPORT = ("unit", "complexity", "report_aggregates_only", "display_aggregates_only")
UNITS = ("kNanosecond", "kMicrosecond", "kMillisecond", "kSecond")
ORDERS = ("oNone", "o1", "oN", "oNSquared", "oNCubed", "oLogN", "oNLogN", "oAuto", "oLambda")
COUNTER_FLAGS = (
    *("kDefaults", "kIsRate", "kAvgThreads", "kAvgThreadsRate", "kIsIterationInvariant"),
    *("kIsIterationInvariantRate", "kAvgIterations", "kAvgIterationsRate", "kInvert"),
    *("kIs1000", "kIs1024"),
)
SETTINGS = ("iterations", "repetitions", "min_time", "min_warmup_time")
CLOCKS = ("use_real_time", "use_manual_time", "measure_process_cpu_time")


class _Builder:
    """What a function's options add up to. Its methods are those that give arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.arguments = function, list[tuple[int, ...]]()
        self.pending: list[tuple[str, Any, Any]] = []
        self.settings: dict[str, Any] = {}
        self._names, self._multiplier = list[str](), 8

    def apply(self) -> None:
        """From the top down, as they stand above the function."""
        for name, args, options in reversed(self.pending):
            if method := getattr(self, f"_with_{name}", None):
                method(*args, **options)
            elif name not in OF_THE_REPORT:
                self.settings[name] = args[0] if args else True

    def label(self, arguments: Sequence[int]) -> str:
        named = zip(itertools.chain(self._names, itertools.repeat("")), arguments, strict=False)
        return "/".join(f"{name}:{value}" if name else str(value) for name, value in named)

    def _between(self, low: int, high: int) -> list[int]:
        """Returns both ends, with 0 and the multiplier's powers of either sign between them."""
        powers = [self._multiplier**exponent for exponent in range(64)]
        every = (0, *powers, *(-value for value in powers))
        return sorted({low, high, *(value for value in every if low < value < high)})

    def _with_arg(self, value: int) -> None:
        self.arguments.append((value,))

    def _with_args(self, values: Sequence[int]) -> None:
        self.arguments.append(tuple(values))

    def _with_args_product(self, axes: Sequence[Sequence[int]]) -> None:
        self.arguments += (
            row[::-1] for row in itertools.product(*axes[::-1])
        )  # The first is fastest.

    def _with_range(self, start: int, limit: int) -> None:
        self._with_ranges([(start, limit)])

    def _with_range_pair(self, lo1: int, hi1: int, lo2: int, hi2: int) -> None:
        self._with_ranges([(lo1, hi1), (lo2, hi2)])

    def _with_ranges(self, ends: Sequence[tuple[int, int]]) -> None:
        self._with_args_product([self._between(*pair) for pair in ends])

    def _with_dense_range(self, start: int, limit: int, step: int = 1) -> None:
        self._with_args_product([range(start, limit + 1, step)])

    def _with_range_multiplier(self, multiplier: int) -> None:
        self._multiplier = multiplier

    def _with_arg_name(self, name: str) -> None:
        self._names = [name]

    def _with_arg_names(self, names: Sequence[str]) -> None:
        self._names = list(names)


class _Options:
    def __getattr__(self, name: str) -> Callable[..., Callable[[Any], _Builder]]:
        def decorate(target: Any, call: tuple[str, Any, Any]) -> _Builder:
            builder = target if isinstance(target, _Builder) else _Builder(target)
            builder.pending.append(call)
            return builder

        return lambda *args, **options: lambda target: decorate(target, (name, args, options))


@dataclasses.dataclass
class Counter:
    value: float = 0.0
    flags: int = 0
    k: int = 0


for _flag in COUNTER_FLAGS:
    setattr(Counter, _flag, 0)


def _unpaired(called: str, missing: str) -> Refusal:
    return Refusal("failed", f"UsageError: state.{called}() has no matching state.{missing}()")


class State:
    """`while state` takes its answers from `turns`."""

    threads, thread_index, error_occurred = 1, 0, False
    items_processed = bytes_processed = complexity_n = 0

    def __init__(self, name: str, arguments: Sequence[int], settings: dict[str, Any]) -> None:
        self.name, self._arguments, self._settings = name, arguments, settings
        self.counters: dict[str, Any] = {}
        is_cpu_time = settings.keys() & CLOCKS == {"measure_process_cpu_time"}
        self._clock = time.process_time if is_cpu_time else time.perf_counter
        self._paused = self._manual = 0.0
        self._paused_at: float | None = None
        self._granted = 0  # The iterations of all samples so far, with the one that is under way.
        self._sample: Iterator[bool] = iter(())

    @property
    def iterations(self) -> int:
        """Those that have begun. They are counted only when asked for, which spares the loop."""
        return self._granted - operator.length_hint(self._sample)

    def _rules(self) -> guest.Rules:
        get: Any = self._settings.get
        return guest.Rules(
            get("min_time") and (USUAL_REPEAT[0], sys.maxsize, get("min_time")),
            get("iterations") and (1, get("iterations")),
            get("min_warmup_time", 0.0),
            self._clock is time.perf_counter and not get("use_manual_time"),
        )

    def turns(self) -> Iterator[Iterator[bool]]:
        calls = guest.pause(self._rules())
        while calls:
            self._granted += calls
            self._paused = self._manual = 0.0
            sample = self._sample = itertools.repeat(True, calls)
            started = self._clock()
            yield sample
            seconds = self._clock() - started - self._paused
            if self._paused_at is not None:
                raise _unpaired("pause_timing", "resume_timing")
            calls = guest.pause(self._manual if "use_manual_time" in self._settings else seconds)
        yield iter([False])
        raise guest.refuse("a second loop over one state")

    @property
    def keep_running(self) -> bool:
        return bool(self)

    def range(self, pos: int = 0) -> int:
        return self._arguments[pos]

    def pause_timing(self) -> None:
        now = self._clock()
        if self._paused_at is not None:
            raise _unpaired("pause_timing", "resume_timing")
        self._paused_at = now

    def resume_timing(self) -> None:
        paused_at, self._paused_at = self._paused_at, None
        if paused_at is None:
            raise _unpaired("resume_timing", "pause_timing")
        self._paused += self._clock() - paused_at

    def set_iteration_time(self, seconds: float) -> None:
        self._manual += seconds

    def set_label(self, label: str) -> None:
        print(label)

    def skip_with_error(self, reason: str) -> None:
        raise Refusal("skipped", reason)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else guest.refuse(f"state.{name}")


def _run_case(name: str, builder: _Builder, arguments: Sequence[int]) -> None:
    guest.imported()
    for option in builder.settings.keys() - {*SETTINGS, *CLOCKS}:
        raise guest.refuse(f"option.{option}")
    subclass: Any = type("State", (State,), {})
    state = subclass(name, arguments, builder.settings)
    # No Python runs between two iterations.
    subclass.__bool__ = staticmethod(itertools.chain.from_iterable(state.turns()).__next__)
    builder.function(state)
    if state.counters or state.items_processed or state.bytes_processed:
        print("kbench stores the time, and not state.counters or the items and bytes processed")


class _Done(BaseException):
    """Ends the file's own `main`."""


def _with_registry(
    file: Path, home: Path, use: Callable[[dict[tuple[str, str], tuple[_Builder, Any]]], None]
) -> None:
    """Runs the file as a script. `use` gets its cases where it calls `main`, or else at its end."""
    cases: dict[tuple[str, str], tuple[_Builder, Any]] = {}

    def register(target: Any = None, *, name: str | None = None) -> Any:
        if target is None:
            return lambda target: register(target, name=name)
        builder = target if isinstance(target, _Builder) else _Builder(target)
        builder.apply()
        name = name or builder.function.__name__
        for arguments in dict.fromkeys(builder.arguments or [()]):
            names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
            label = builder.label(arguments)
            unique = next(candidate for candidate in names if (candidate, label) not in cases)
            cases[unique, label] = builder, arguments
        return builder.function

    def main(*_: Any) -> None:
        if (flags := sys.modules.get("absl.flags")) and not flags.FLAGS.is_parsed():
            flags.FLAGS(sys.argv)
        use(cases)
        raise _Done

    sys.modules["google_benchmark"] = module = types.ModuleType("google_benchmark")
    vars(module).update(dict.fromkeys((*UNITS, *ORDERS), 0), State=State, Counter=Counter)
    vars(module).update(register=register, option=_Options(), main=main, run_benchmarks=main)
    vars(module).update(initialize=lambda argv: argv, add_custom_context=lambda *_: None)
    sys.argv[:], sys.path[:0] = [str(file)], [str(file.parent), str(home)]
    with contextlib.suppress(_Done):
        runpy.run_path(str(file), run_name="__main__")
        main()


def listed(adapted: AdaptedSetup, files: Sequence[Path]) -> list[guest.Listed]:
    (file,) = files
    listing: list[guest.Listed] = []

    def note(cases: dict[tuple[str, str], tuple[_Builder, Any]]) -> None:
        for (name, label), (builder, _) in cases.items():
            code, settings = guest.source_of(builder.function), builder.settings
            meaning = repr(
                [(key, settings[key]) for key in ("iterations", *CLOCKS[1:]) if key in settings]
            )
            rounds = settings.get("repetitions", 0)
            listing.append(guest.Listed(str(file), name, label, code, meaning, rounds))

    _with_registry(file, adapted.home, note)
    return listing


def run(adapted: AdaptedSetup, file: Path, function: str, argument: str, _: str) -> None:
    def run_it(cases: dict[tuple[str, str], tuple[_Builder, Any]]) -> None:
        if (function, argument) not in cases:
            raise Refusal("skipped", "its file does not register it at this commit")
        _run_case(f"{function}/{argument}".rstrip("/"), *cases[function, argument])

    _with_registry(file, adapted.home, run_it)
