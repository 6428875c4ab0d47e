"""The base class of every benchmark: it makes an asv class measure what its name says."""

import functools
import inspect
import itertools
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
        self._series = ""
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

    def before_case(self, series: str, *params: Any) -> None:
        """What asv's call of `setup` comes to. It calls before every sample."""
        if not series.startswith("time_"):
            self.prepare(*params)
        elif (series, params) not in self._streams:
            recorded = self.recorded_samples(series, *params)
            if recorded:
                self.repeat = len(recorded)
            else:
                self.prepare(*params)
            self._streams[series, params] = itertools.chain(recorded, self._live(series, params))

    def recorded_samples(self, series: str, *params: Any) -> list[float]:
        """Samples of this case that are taken along with another's, in this commit's run."""
        if series not in self.together:
            return []
        case = type(self).__module__, type(self).__name__, params
        if waiting := handoff.take((case, series)):
            return waiting
        self.prepare(*params)
        try:
            samplers = {name: self.sampler(name, *params) for name in self.together}
            samples = timing.alternate(samplers, *type(self).repeat)
        except Exception:  # The case that is to blame raises it again, on its own.
            return []
        for name in samples.keys() - {series}:
            handoff.put((case, name), samples[name])
        return samples[series]

    def _live(self, series: str, params: tuple[Any, ...]) -> Iterator[float]:
        sampler = self.sampler(series, *params)
        while True:
            yield sampler.sample()

    def _run(self, series: str, method: Callable[..., Any], params: tuple[Any, ...]) -> Any:
        self.before_case(series, *params)
        if not series.startswith("time_"):
            return _plain(method(self, *params))
        self._clock += next(self._streams[series, params])
        return None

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
                setattr(cls, name, _Series(name, _as_asv_series(cls, name, inspect.unwrap(method))))


class _Series:
    """A method that notes its name when asv picks it up: asv does not tell `setup` whose it is."""

    def __init__(self, name: str, function: Any) -> None:
        self._name, self._function = name, function

    def __get__(self, instance: Benchmark | None, owner: type) -> Any:
        if instance is not None:
            instance._series = self._name
        return self._function.__get__(instance, owner)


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
        self.before_case(self._series, *params)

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
