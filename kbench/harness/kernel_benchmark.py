"""The series that every kernel workload gets."""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import jax

from . import data, device_time, devices, manifest, memory, timing
from .benchmark import SERIES, Benchmark, series
from .errors import MeasurementError, Skip
from .workload import BASELINE, DEFAULT, UNMEASURED, Workload


def require_runnable(workload: Workload, implementation: str) -> None:
    needed = workload.implementations.get(implementation)
    if needed not in (None, devices.platform()):
        raise Skip(f"{implementation} runs on a {needed}, and this is a {devices.platform()}")
    if workload.is_large(implementation):
        devices.require_large()


@functools.lru_cache(1)
def _shared_arguments(workload: Workload) -> tuple[list[Any], list[Any]]:
    """The host and device arguments, made once for all the implementations in a process."""
    host = data.inputs(workload, mapped=True)
    return host, data.on_device(workload, host)


def _call_and_check(
    workload: Workload, implementation: str | None, function: Any
) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    host, shared = _shared_arguments(workload)
    call = workload.repeatable(function, data.on_device(workload, host, shared))
    named, expected = (
        None if implementation == DEFAULT else implementation,
        data.expected(workload, host),
    )
    return call, lambda result: workload.check(result, expected, named)


def checked_call(
    workload: Workload, implementation: str | None, function: Any
) -> Callable[[], Any]:
    """Checks `function` against the workload's reference, and returns a repeatable call of it."""
    call, check = _call_and_check(workload, implementation, function)
    check(call())
    return call


class KernelBenchmark(Benchmark, abc.ABC):
    """Subclass it and set `workload_type`: the parameters come from workloads.toml."""

    param_names = ("workload", "implementation")
    shared_axes = ("implementation",)
    # time_compile is last because it clears JAX's caches. Peak memory needs a fresh process.
    together = (
        "time_to_completion",
        "time_on_device",
        "track_call_bytes",
        "track_scratch_bytes",
        "time_compile",
    )
    timeout = 1200
    unversioned = Benchmark.unversioned | UNMEASURED
    workloads: dict[str, Workload]

    @property
    @abc.abstractmethod
    def workload_type(self) -> Any:
        """The op's subclass of Workload."""

    def __init_subclass__(cls) -> None:
        workload_type: Any = cls.workload_type
        entries = manifest.entries(workload_type)
        platforms = workload_type.platforms()
        cls.workloads = {entry.parameter: entry for entry in entries if entry.use == "kernel"}
        cls.params = [list(cls.workloads), [*platforms, *workload_type.baselines]]
        cls.title = vars(cls).get("title", workload_type.op)
        data.recipe(workload_type)  # Cached now, so that forked workers inherit it.
        super().__init_subclass__()
        for name in filter(SERIES.match, dir(cls)):
            method = getattr(cls, name)
            method.skip_benchmark = not cls.workloads
            method.implementation_platforms = platforms  # Lets the plugin skip without a fork.
            if name == "track_ratio_to_baseline":
                method.params = [list(cls.workloads), list(platforms)]
            elif name == "track_scratch_bytes":
                method.params = [list(cls.workloads), list(workload_type.with_scratch)]
                method.skip_benchmark |= not workload_type.with_scratch

    def device_count(self, workload: str, implementation: str) -> int:
        require_runnable(self.workloads[workload], implementation)  # Before JAX starts.
        return 1

    def setup(self, workload: str, implementation: str) -> None:
        self.workload = self.workloads[workload]
        self.implementation = implementation

    def lower(self) -> jax.stages.Lowered:
        return cast(
            jax.stages.Lowered,
            self.workload.jitted(self.implementation).lower(*self.workload.arguments()),
        )

    @functools.cached_property
    def _lowered_text(self) -> str:
        return self.lower().as_text()

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.lower().compile()

    def lowered_program(self, series: str, *params: Any) -> str:
        if inspect.unwrap(getattr(type(self), series)) is not vars(KernelBenchmark).get(series):
            raise NotImplementedError("a subclass's own series may run anything")
        self.prepare(*params)
        # Two implementations can lower to the same program and still differ in tracing time.
        return self._lowered_text + (self.implementation if series == "time_compile" else "")

    def choices(self, *params: Any) -> dict[str, tuple[str, str]]:
        is_ours = self.implementation not in self.workload.baselines
        return self.workload.choices(self.implementation) if is_ours else {}

    def _call_once(self) -> None:
        program = self.compiled
        args = data.on_device(self.workload, data.inputs(self.workload, mapped=True), borrow=True)
        memory.forget_host_peak()
        jax.block_until_ready(program(*args))

    def time_to_completion(self, workload: str, implementation: str) -> timing.Sampler:
        """One compiled call and the wait for its outputs. On a GPU the L2 cache starts cold."""
        call, check = _call_and_check(self.workload, implementation, self.compiled)
        return timing.to_completion(call, check=check, before_each=devices.cache_evictor())

    @series(label="compile time", depends_on="compiling")
    def time_compile(self, workload: str, implementation: str) -> timing.Sampler:
        """Tracing, lowering and compiling, from empty caches."""
        return timing.Compilation(lambda: self.lower().compile(), is_warm=bool(self.compiled))

    @series(label="device time", accelerator_only=True, repeat=5)
    def time_on_device(self, workload: str, implementation: str) -> timing.Sampler:
        """One call's time on the accelerator, from its profiler. Copies and idle gaps count."""
        devices.require_accelerator()
        return device_time.on_device(checked_call(self.workload, implementation, self.compiled))

    @series(label="peak memory of the process")
    def peakmem_process(self, workload: str, implementation: str) -> None:
        """Peak resident memory of the process during one call, JAX and the arguments included."""
        self._call_once()

    @series(label="bytes that the call needs", unit="bytes", depends_on="program")
    def track_call_bytes(self, workload: str, implementation: str) -> int:
        """The compiler's temporaries, and the outputs that do not reuse a donated argument."""
        return memory.call_bytes(self.compiled)

    @series(label="scratch memory of the native kernels", unit="bytes")
    def track_scratch_bytes(self, workload: str, implementation: str) -> int:
        """The memory that one call allocates outside XLA, which the compiler does not report."""
        before = self.workload.scratch_bytes()
        args = data.on_device(self.workload, *_shared_arguments(self.workload))
        jax.block_until_ready(self.compiled(*args))
        return self.workload.scratch_bytes() - before

    @series(label="peak memory of the device", unit="bytes", accelerator_only=True, is_a_peak=True)
    def track_device_peak_bytes(self, workload: str, implementation: str) -> int:
        """The accelerator's peak in a fresh process that holds the arguments and calls once."""
        devices.require_accelerator()
        self._call_once()
        return memory.device_peak_bytes(self.devices[0])

    @series(
        label="time over the baseline's",
        unit="ratio",
        quotient={
            "of": "time_to_completion",
            "on_device": "time_on_device",
            "over": {"implementation": repr(BASELINE)},
        },
    )
    def track_ratio_to_baseline(self, workload: str, implementation: str) -> float:
        """The time divided by the baseline's, from interleaved samples on the device's clock."""
        raise MeasurementError("kbench's plugin derives this series: is it in asv.conf.json?")
