"""The series that every kernel workload gets."""

import abc
from collections.abc import Callable
from typing import Any

import jax

from . import data, device_time, devices, handoff, manifest, memory, session, timing
from .benchmark import SERIES, Benchmark, series
from .errors import MeasurementError, Skip
from .workload import BASELINE, UNMEASURED, Workload

# The platform that each of kernellib's implementations runs on. None: all.
IMPLEMENTATIONS = {"xla": None, "native": "cpu", "mosaic_tpu": "tpu", "mosaic_gpu": "gpu"}


def require_runnable(workload: Workload, implementation: str) -> None:
    needed = IMPLEMENTATIONS.get(implementation)
    if needed not in (None, devices.platform()):
        raise Skip(f"{implementation} runs on a {needed}, and this is a {devices.platform()}")
    if workload.is_large(implementation):
        devices.require_large()


def checked_call(
    workload: Workload, implementation: str | None, function: Any
) -> Callable[[], Any]:
    """A repeatable call of `function` on the workload's inputs, whose result has proved right."""
    host = data.inputs(workload)
    call = workload.repeatable(function, data.on_device(workload, host))
    workload.check(call(), data.expected(workload, host), implementation)
    return call


class KernelBenchmark(Benchmark, abc.ABC):
    """Subclass it and set `workload_type`: the parameters come from workloads.toml."""

    param_names = ("workload", "implementation")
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
        cls.workloads = {entry.parameter: entry for entry in entries if entry.use == "kernel"}
        cls.params = [list(cls.workloads), [*IMPLEMENTATIONS, *workload_type.baselines]]
        cls.title = vars(cls).get("title", workload_type.op)
        data.recipe(workload_type)  # Once here, not once in every fork.
        super().__init_subclass__()
        for name in filter(SERIES.match, dir(cls)):
            method = getattr(cls, name)
            method.skip_benchmark = not cls.workloads
            method.implementation_platforms = IMPLEMENTATIONS  # The plugin saves a fork by it.
            if name == "track_ratio_to_baseline":
                method.params = [list(cls.workloads), list(IMPLEMENTATIONS)]

    def setup(self, workload: str, implementation: str) -> None:
        self.workload = self.workloads[workload]
        require_runnable(self.workload, implementation)

    def before_case(self, series: str, *params: Any) -> None:
        if devices.labelled_platform() is None:
            raise MeasurementError("KBENCH_DEVICE is not set: is the plugin in asv.conf.json?")
        # JAX is not started yet, as the session needs a process that can still fork.
        self.workload = self.workloads[params[0]]
        require_runnable(self.workload, params[1])
        if series.startswith("time_"):
            super().before_case(series, *params)

    def _records(self, series: str, implementation: str) -> dict[str, session.Record]:
        """A session's records serve each case once: a second round gets a new session."""
        name, case = self.workload.name, (series, implementation)
        records, served = handoff.peek((name, "records")), handoff.take((name, "served")) or set()
        if records is None or case in served:
            runnable = list(filter(self._can_run, self.params[1]))
            records, served = session.measure(self.workload, runnable), set()
            handoff.put((name, "records"), records)
        handoff.put((name, "served"), served | {case})
        return records

    def _can_run(self, implementation: str) -> bool:
        try:
            require_runnable(self.workload, implementation)
        except Skip:
            return False
        return True

    def _record(self, series: str, implementation: str) -> session.Record:
        return self._records(series, implementation)[implementation].confirm()

    def _call_once(self, series: str, implementation: str) -> None:
        record = self._record(series, implementation)
        self.devices = devices.start()
        program = session.restore(self.workload, implementation, record)
        args = data.on_device(self.workload, data.inputs(self.workload, mapped=True))
        memory.forget_host_peak()
        jax.block_until_ready(program(*args))

    def _live_call(self, implementation: str) -> Callable[[], Any]:
        program = self.workload.jitted(implementation).lower(*self.workload.arguments()).compile()
        return checked_call(self.workload, implementation, program)

    def recorded_samples(self, series: str, *params: Any) -> list[float]:
        if series == "time_to_completion":
            return self._record(series, params[1]).seconds
        if series == "time_compile":
            return self._record(series, params[1]).compile_seconds
        return []

    def time_to_completion(self, workload: str, implementation: str) -> timing.Sampler:
        """One compiled call and the wait for its outputs. On a GPU the L2 cache starts cold."""
        call = self._live_call(implementation)
        return timing.to_completion(call, before_each=devices.cache_evictor())

    @series(label="compile time")
    def time_compile(self, workload: str, implementation: str) -> timing.Sampler:
        """Tracing, lowering and compiling, from empty caches."""
        return timing.Compilation(
            lambda: self.workload.jitted(implementation).lower(*self.workload.arguments()).compile()
        )

    @series(label="device time", accelerator_only=True, repeat=5)
    def time_on_device(self, workload: str, implementation: str) -> timing.Sampler:
        """The accelerator's own time for one call, from its profiler."""
        devices.require_accelerator()
        return device_time.on_device(self._live_call(implementation))

    @series(label="peak memory of the process")
    def peakmem_process(self, workload: str, implementation: str) -> None:
        """The whole process during one call: JAX, the arguments and whatever the call takes."""
        self._call_once("peakmem_process", implementation)

    @series(label="bytes that the call needs", unit="bytes")
    def track_call_bytes(self, workload: str, implementation: str) -> int:
        """The compiler's temporaries, and the outputs that do not reuse a donated argument."""
        return self._record("track_call_bytes", implementation).call_bytes

    @series(label="peak memory of the device", unit="bytes", accelerator_only=True)
    def track_device_peak_bytes(self, workload: str, implementation: str) -> int:
        """The accelerator's peak in a fresh process that holds the arguments and calls once."""
        devices.require_accelerator()
        self._call_once("track_device_peak_bytes", implementation)
        return memory.device_peak_bytes(self.devices[0])

    @series(label="time over the baseline's", unit="ratio")
    def track_ratio_to_baseline(self, workload: str, implementation: str) -> dict[str, Any]:
        """The time to completion over the plain-JAX baseline's, from alternating samples."""
        records = self._records("track_ratio_to_baseline", implementation)
        pairs = zip(
            records[implementation].confirm().seconds,
            records[BASELINE].confirm().seconds,
            strict=True,
        )
        return {"samples": [ours / theirs for ours, theirs in pairs], "number": 1}
