"""The base class of JAX benchmarks. It starts JAX, and times each call to completion."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, ClassVar, cast

import jax

from ..model.sampling import USUAL_REPEAT
from . import devices, timing, versioning
from .errors import Skip
from .library import skipping_unsupported

SERIES = re.compile(r"(time|peakmem|track)_.+")


class Benchmark:
    """An asv class whose `setup` runs once in a process, after JAX has started.

    The body of a `time_*` method is timed, with the wait for what it returns. Or it returns a
    sampler (`to_completion`, `dispatch_only`, `compilation`), which names the call to time.
    `Skip` skips a case, wherever it is raised.
    """

    params: ClassVar[Any] = ()
    param_names: ClassVar[Any] = ()
    title: ClassVar[str] = ""

    # Methods that run in one process, in this order, so that a costly `setup` runs once. Cases
    # share the process if their parameters differ only in `shared_axes`. A case that fails in a
    # shared process is retried in a process of its own.
    together: ClassVar[tuple[str, ...]] = ()
    shared_axes: ClassVar[tuple[str, ...]] = ()
    # Measure in every run, even if the benchmark runs no code that a commit changed.
    every_run: ClassVar[bool] = False
    # It measures the machine and not the project, so its steps are never listed as regressions.
    is_limit: ClassVar[bool] = False
    # On an accelerator, classes share a process. Set this if `setup` needs JAX not yet started.
    own_process: ClassVar[bool] = False

    # Samples in each process: the minimum, the maximum, and a time limit in seconds.
    repeat: Any = USUAL_REPEAT
    rounds = 1
    number = 1
    warmup_time = 0
    timeout = 300

    # Members that cannot change a measurement, and so are left out of the code's fingerprint.
    unversioned = frozenset(
        {"params", "param_names", "workloads", "title", "repeat", "rounds", "timeout"}
        | {"shared_axes", "every_run", "is_limit", "own_process", "lowered_program", "choices"}
    )

    devices: list[jax.Device]

    def __init__(self) -> None:
        self._clock = 0.0
        self._prepared_for: tuple[Any, ...] | None = None
        self._samplers: dict[Any, timing.Sampler] = {}

    def device_count(self, *params: Any) -> int:
        """How many devices to start for `self.devices`. 0 leaves starting JAX to `setup`."""
        return 1

    def setup(self, *params: Any) -> None:
        """Builds what the case needs."""

    def lowered_program(self, series: str, *params: Any) -> str:
        """The lowered text of a compiled call. Builds with the same text are measured once."""
        raise NotImplementedError

    def choices(self, *params: Any) -> dict[str, tuple[str, str]]:
        """For each op that the case calls, the implementation chosen and why. Follows `setup`."""
        return {}

    def sampler(self, series: str, *params: Any) -> timing.Sampler:
        """Runs `setup` if needed, and returns the result of the `time_*` method."""
        self.prepare(*params)
        with skipping_unsupported():
            return cast(timing.Sampler, inspect.unwrap(getattr(type(self), series))(self, *params))

    def timed_sampler(self, series: str, *params: Any) -> timing.Sampler:
        """The sampler that a `time_*` method returns, or else one that times its body."""
        if isinstance(returned := self.sampler(series, *params), timing.Sampler):
            return returned
        return timing.to_completion(inspect.unwrap(getattr(type(self), series)), self, *params)

    def prepare(self, *params: Any) -> None:
        """Starts JAX and runs the class's own `setup`, unless that is done."""
        if self._prepared_for == params:
            return
        if count := self.device_count(*params):
            self.devices = devices.start(count)
        with skipping_unsupported():
            inspect.unwrap(type(self).setup)(self, *params)
        self._prepared_for = params

    def before_case(self, series: str, *params: Any) -> None:
        """Called by the worker before it measures a case."""
        self.prepare(*params)

    def timer(self) -> float:
        """The clock that asv reads when the plugin is off. Each sample advances it by its time."""
        return self._clock

    def _run(self, series: str, method: Callable[..., Any], params: tuple[Any, ...]) -> Any:
        if not series.startswith("time_"):
            return _plain(method(self, *params))
        if (series, params) not in self._samplers:
            self._samplers[series, params] = self.timed_sampler(series, *params)
        self._clock += self._samplers[series, params].sample()
        return None

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(f"{__package__}."):
            return
        cls.setup = _as_asv_setup(inspect.unwrap(cls.setup))  # type: ignore[method-assign]
        if inspect.isfunction(teardown := inspect.getattr_static(cls, "teardown", None)):
            cls.teardown = _as_asv_teardown(teardown)  # type: ignore[attr-defined]
        functions = inspect.getmembers(cls, inspect.isfunction)
        if not (methods := {name: function for name, function in functions if SERIES.match(name)}):
            return
        confirmed = versioning.confirmed(cls, benchmark_name(cls), cls.unversioned.__contains__)
        for name, method in methods.items():
            setattr(cls, name, _as_asv_series(cls, name, inspect.unwrap(method), confirmed))


def benchmark_name(cls: type[Benchmark]) -> str:
    """The name of a benchmark class in asv and in versions.toml."""
    return f"{cls.__module__}.{cls.__name__}".partition(".")[2]


def series_version(cls: type[Benchmark], series: str) -> str:
    def irrelevant(member: str) -> bool:
        return member in cls.unversioned or (member != series and bool(SERIES.match(member)))

    return versioning.version(cls, benchmark_name(cls), irrelevant, series)


def series(**attributes: Any) -> Callable[[Any], Any]:
    """Sets asv attributes, such as `unit` or `params`, on one method."""

    def decorate(method: Any) -> Any:
        vars(method).update(attributes)
        return method

    return decorate


def _plain(value: Any) -> Any:
    """asv writes results as JSON, which takes no NumPy or JAX scalars."""
    return value.item() if hasattr(value, "item") else value


def _source(function: Callable[..., Any]) -> str:
    return textwrap.dedent(inspect.getsource(function))


def _as_asv_setup(setup: Callable[..., None]) -> Any:
    @series(pretty_source=_source(setup))
    @functools.wraps(setup)
    def wrapper(self: Benchmark, *params: Any) -> None:
        self.prepare(*params)

    return wrapper


def _as_asv_teardown(teardown: Callable[..., None]) -> Any:
    """Without the plugin, asv tears a case down between samples, so `setup` has to run again."""

    @functools.wraps(teardown)
    def wrapper(self: Benchmark, *params: Any) -> None:
        self._prepared_for = None
        self._samplers.clear()
        teardown(self, *params)

    return wrapper


def _as_asv_series(
    cls: type[Benchmark], name: str, method: Callable[..., Any], confirmed: str
) -> Any:
    # asv's site shows only a benchmark's source, so the class's docstring is added to that.
    docstring = inspect.cleandoc(cls.__doc__ or "")
    label = name.partition("_")[2].replace("_", " ")

    @series(
        version=f"{timing.METHOD_VERSION}.{series_version(cls, name)}",
        harness={
            "order": cls.together.index(name) if name in cls.together else None,
            "shared_axes": list(cls.shared_axes),
            "every_run": cls.every_run,
            "own_process": cls.own_process,
            "compiled": cls.lowered_program is not Benchmark.lowered_program,
            "is_limit": cls.is_limit,
            "confirmed": confirmed,
            "unversioned": sorted(cls.unversioned),
        },
        pretty_name=f"{cls.title or cls.__name__}: {getattr(method, 'label', label)}",
        pretty_source=f'"""{docstring}"""\n\n{_source(method)}',
    )
    @functools.wraps(method)
    def wrapper(self: Benchmark, *params: Any) -> Any:
        try:
            with skipping_unsupported():
                return self._run(name, method, params)
        except Skip as skip:
            # Outside `setup`, asv recognises only its own exception as a skip.
            from asv_runner.benchmarks.mark import SkipNotImplemented

            print(f"asv: skipped: {skip!r}")
            raise SkipNotImplemented(str(skip)) from skip

    return wrapper
