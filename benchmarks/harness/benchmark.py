"""The base class of every benchmark: it makes an asv class measure what its name says."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax

from . import devices, handoff, timing, versioning
from .errors import Skip
from .library import skipping_unsupported

SERIES = re.compile(r"(time|peakmem|track)_.+")


class Benchmark:
    """An asv class whose `setup` runs once in a process, after JAX has started.

    A `time_*` method returns a sampler (`to_completion`, `dispatch_only`, `compilation`), and asv
    is given that sampler's seconds through `timer`. `Skip` skips a case, wherever it is raised.
    """

    params: ClassVar[Any] = ()
    param_names: ClassVar[Any] = ()
    title: ClassVar[str] = ""

    # `time_*` methods with equal parameters that one process samples in turn, to share a costly
    # `setup`. If one of them raises, each is measured on its own.
    together: ClassVar[tuple[str, ...]] = ()

    # At least, at most, and the seconds after which to stop. A sample is about 3 ms, or one call.
    repeat: Any = (5, 10, 0.25)
    rounds = 1
    number = 1
    warmup_time = 0
    timeout = 300

    # Members that do not change what a case measures, and so stay out of its version.
    unversioned = frozenset(
        {"params", "param_names", "workloads", "title", "repeat", "rounds", "timeout"}
    )

    devices: list[jax.Device]

    def __init__(self) -> None:
        self._clock = 0.0
        self._prepared_for: tuple[Any, ...] | None = None
        self._streams: dict[Any, Iterator[float]] = {}

    def device_count(self, *params: Any) -> int:
        """How many devices to start for `self.devices`. 0 leaves starting JAX to `setup`."""
        return 1

    def setup(self, *params: Any) -> None:
        """Builds what the case needs."""

    def timer(self) -> float:
        return self._clock

    def sampler(self, series: str, *params: Any) -> timing.Sampler:
        """A live sampler for a `time_*` method, for a driver that chooses when to sample."""
        self.prepare(*params)
        with skipping_unsupported():
            return inspect.unwrap(getattr(type(self), series))(self, *params)

    def prepare(self, *params: Any) -> None:
        """Starts JAX and runs the class's own `setup`, unless that is done."""
        if self._prepared_for == params:
            return
        if count := self.device_count(*params):
            self.devices = devices.start(count)
        with skipping_unsupported():
            inspect.unwrap(type(self).setup)(self, *params)
        self._prepared_for = params

    def before_case(self, *params: Any) -> None:
        """What asv calls as `setup`, before every sample."""
        if self._streams or self._prepared_for == params:
            return
        waiting = (handoff.peek(self._key(series, params)) for series in self.together)
        samples = next(filter(None, waiting), None)
        if samples is None:
            self.prepare(*params)
            samples = self._sample_together(params)
        if samples:
            self.repeat = len(samples)

    def recorded_samples(self, series: str, *params: Any) -> list[float]:
        """Samples of this case that were taken ahead of time, for this commit in this run."""
        return handoff.take(self._key(series, params)) or [] if series in self.together else []

    def _key(self, series: str, params: tuple[Any, ...]) -> tuple[Any, ...]:
        return type(self).__module__, type(self).__name__, series, params

    def _sample_together(self, params: tuple[Any, ...]) -> list[float]:
        if not self.together:
            return []
        try:
            samplers = {series: self.sampler(series, *params) for series in self.together}
            samples = timing.alternate(samplers, *type(self).repeat)
        except Exception:  # The case that is to blame raises it again, on its own.
            return []
        for series, values in samples.items():
            handoff.put(self._key(series, params), values)
        return values

    def _stream(self, series: str, params: tuple[Any, ...]) -> Iterator[float]:
        yield from self.recorded_samples(series, *params)
        sampler = self.sampler(series, *params)
        while True:
            yield sampler.sample()

    def _run(self, series: str, method: Callable[..., Any], params: tuple[Any, ...]) -> Any:
        if series.startswith("time_"):
            stream = self._streams.setdefault((series, params), self._stream(series, params))
            self._clock += next(stream)
            return None
        if self.together:
            self.prepare(*params)
        return _plain(method(self, *params))

    @classmethod
    def _version(cls, series: str) -> str:
        def irrelevant(member: str) -> bool:
            return member in cls.unversioned or (member != series and bool(SERIES.match(member)))

        return f"{timing.METHOD_VERSION}.{versioning.fingerprint(cls, irrelevant)}"

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(f"{__package__}."):
            return
        cls.setup = _as_asv_setup(inspect.unwrap(cls.setup))  # type: ignore[method-assign]
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if SERIES.match(name):
                setattr(cls, name, _as_asv_series(cls, name, inspect.unwrap(method)))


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
        self.before_case(*params)

    return wrapper


def _as_asv_series(cls: type[Benchmark], name: str, method: Callable[..., Any]) -> Any:
    # The site shows a benchmark's source, and no docstring but what is in there.
    about = inspect.cleandoc(cls.__doc__ or "")
    label = name.partition("_")[2].replace("_", " ")

    @series(
        version=cls._version(name),
        pretty_name=f"{cls.title or cls.__name__}: {getattr(method, 'label', label)}",
        pretty_source=f'"""{about}"""\n\n{_source(method)}',
    )
    @functools.wraps(method)
    def wrapper(self: Benchmark, *params: Any) -> Any:
        try:
            with skipping_unsupported():
                return self._run(name, method, params)
        except Skip as skip:
            # Outside `setup`, asv takes only its own exception for a skip.
            from asv_runner.benchmarks.mark import SkipNotImplemented

            print(f"asv: skipped: {skip!r}")
            raise SkipNotImplemented(str(skip)) from skip

    return wrapper
