"""Measures every implementation of one workload in one process.

Starting JAX, loading the inputs and compiling are most of a kernel case's cost, and a ratio needs
its two sides in one process anyway. The process is a child of the case that first asks, so that a
crash or a hang is laid on the implementation that caused it and the others are measured again.
"""

import contextlib
import dataclasses
import functools
import mmap
import signal
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.experimental import serialize_executable

from . import data, devices, forking, memory, timing
from .errors import MeasurementError, Skip
from .library import skipping_unsupported
from .workload import Workload

# At least, at most, and the seconds after which to stop.
COMPILES = (1, 3, 0.05)
ROUNDS = (3, 15, 0.1)
SLOW_ROUND_SECONDS = 0.4  # Two rounds this long are enough: each averages over much noise.
STEP_TIMEOUT_SECONDS = 240


@dataclasses.dataclass
class Record:
    """What became of one implementation. `seconds[i]` of all records come from round `i`."""

    skipped: str = ""
    failed: str = ""
    compile_seconds: list[float] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    call_bytes: int = 0
    executable: tuple[Any, ...] = ()
    has_custom_calls: bool = False

    def confirm(self) -> "Record":
        if self.skipped:
            raise Skip(self.skipped)
        if self.failed:
            raise MeasurementError(self.failed)
        return self


def restore(workload: Workload, implementation: str, record: Record) -> jax.stages.Compiled:
    """The program that the session checked, without the time and memory of compiling it again."""
    if record.has_custom_calls:  # Lowering is what registers their handlers in this process.
        workload.jitted(implementation).lower(*workload.arguments())
    else:  # Lowering anything loads 20 MB of code, which must weigh on all implementations alike.
        jax.jit(jax.lax.neg).lower(0.0)
    code, in_tree, out_tree = record.executable
    return serialize_executable.deserialize_and_load(
        code, in_tree, out_tree, execution_devices=jax.devices()[:1]
    )


class _Session:
    def __init__(self, workload: Workload, names: Sequence[str], running: mmap.mmap) -> None:
        self.workload = workload
        self.records = {name: Record() for name in names}
        self.running = running

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[Record]:
        record = self.records[name]
        self.running[0] = 1 + list(self.records).index(name)
        signal.alarm(STEP_TIMEOUT_SECONDS)
        try:
            with skipping_unsupported():
                yield record
        except Skip as skip:
            record.skipped = str(skip)
        except Exception:
            record.failed = traceback.format_exc()
        signal.alarm(0)
        self.running[0] = 0

    def compile(self) -> dict[str, Any]:
        programs = {}
        jax.jit(jax.lax.neg).lower(0.0).compile()  # A process's first also starts the compiler.
        for name in self.records:
            with self.blaming(name) as record:
                sampler = timing.compilation(
                    self.workload.function(name),
                    *self.workload.arguments(),
                    donate_argnums=tuple(range(self.workload.donated)),
                )
                record.compile_seconds = [sampler.sample() for _ in timing.rounds(*COMPILES)]
                record.call_bytes = memory.call_bytes(sampler.result)
                record.executable = serialize_executable.serialize(sampler.result)
                record.has_custom_calls = "custom_call_target" in sampler.result.as_text()
                programs[name] = sampler.result
        return programs

    def check(self, programs: dict[str, Any]) -> dict[str, timing.Sampler]:
        workload, samplers = self.workload, {}
        host = data.inputs(workload)
        expected = data.expected(workload, host)
        args: list[Any] = []
        for name, program in programs.items():
            args = data.on_device(workload, host, args)
            with self.blaming(name):
                call = workload.repeatable(program, args)
                samplers[name] = timing.to_completion(
                    call,
                    before_each=devices.cache_evictor(),
                    check=functools.partial(workload.check, expected=expected, implementation=name),
                )
        return samplers

    def seconds_timed(self) -> float:
        return sum(sum(record.seconds) for record in self.records.values())

    def run(self) -> dict[str, Record]:
        devices.start()
        programs = self.compile()
        samplers = self.check(programs) if programs else {}
        for done, _ in enumerate(timing.rounds(*ROUNDS)):
            if done == 2 and self.seconds_timed() > 2 * SLOW_ROUND_SECONDS:
                break
            for name, sampler in samplers.items():
                if not self.records[name].failed:
                    with self.blaming(name) as record:
                        record.seconds.append(sampler.sample())
        return self.records


def measure(workload: Workload, names: Sequence[str]) -> dict[str, Record]:
    """A record for each implementation or baseline in `names`. JAX must not have started here."""
    with mmap.mmap(-1, 1) as running:
        try:
            return forking.in_child(_Session(workload, names, running).run)
        except forking.ChildEndedError as error:
            culprit, ending = running[0], str(error)
    if not culprit:
        return {name: Record(failed=f"the process for {workload.name} {ending}") for name in names}
    name = names[culprit - 1]
    others = [other for other in names if other != name]
    return {name: Record(failed=f"{workload.name} ({name}) {ending}"), **measure(workload, others)}
