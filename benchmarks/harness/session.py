"""Measures every implementation of one workload in one process.

Starting JAX, loading the inputs and compiling are most of a kernel case's cost, and a ratio needs
its two sides in one process anyway. The process is a child of the case that first asks, so that a
crash or a hang is laid on the implementation that caused it and the others are measured again.
"""

import contextlib
import dataclasses
import functools
import mmap
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import jax
from jax.experimental import serialize_executable

from . import data, devices, memory, timing
from .errors import MeasurementError, Skip
from .library import skipping_unsupported
from .workload import Workload

COMPILE_SAMPLES = 3  # The first also pays for whatever loads lazily, and the median drops it.
LEAST_ROUNDS, MOST_ROUNDS, ROUNDS_SECONDS = 3, 15, 0.25
STEP_TIMEOUT_SECONDS = 240


@dataclasses.dataclass
class Record:
    """What became of one implementation. `seconds[i]` of all records come from round `i`."""

    skipped: str = ""
    failed: str = ""
    compile_seconds: list[float] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    call_bytes: int = 0
    executable: bytes = b""

    def confirm(self) -> "Record":
        if self.skipped:
            raise Skip(self.skipped)
        if self.failed:
            raise MeasurementError(self.failed)
        return self


def restore(workload: Workload, implementation: str, record: Record) -> jax.stages.Compiled:
    """The program that the session checked, without the time and memory of compiling it again."""
    # Lowering is also what makes kernellib register its kernels in this process.
    lowered = workload.jitted(implementation).lower(*workload.arguments())
    return serialize_executable.deserialize_and_load(
        record.executable, lowered.in_tree, lowered.out_tree, execution_devices=jax.devices()[:1]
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
        for name in self.records:
            with self.blaming(name) as record:
                sampler = timing.compilation(
                    self.workload.function(name),
                    *self.workload.arguments(),
                    donate_argnums=tuple(range(self.workload.donated)),
                )
                record.compile_seconds = [sampler.sample() for _ in range(COMPILE_SAMPLES)]
                record.call_bytes = memory.call_bytes(sampler.result)
                record.executable = serialize_executable.serialize(sampler.result)[0]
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

    def run(self) -> dict[str, Record]:
        devices.start()
        programs = self.compile()
        samplers = self.check(programs) if programs else {}
        deadline = perf_counter() + ROUNDS_SECONDS
        for done in range(MOST_ROUNDS):
            if done >= LEAST_ROUNDS and perf_counter() > deadline:
                break
            for name, sampler in samplers.items():
                if not self.records[name].failed:
                    with self.blaming(name) as record:
                        record.seconds.append(sampler.sample())
        return self.records


def _in_child(session: _Session, results: Any) -> int:
    """Runs the session in a child that cannot outlive this process, and returns its exit code."""
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        code = 1
        try:
            pickle.dump(session.run(), results)
            results.flush()
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)


def measure(workload: Workload, names: Sequence[str]) -> dict[str, Record]:
    """A record for each implementation or baseline in `names`. JAX must not have started here."""
    with mmap.mmap(-1, 1) as running, tempfile.TemporaryFile() as results:
        code = _in_child(_Session(workload, names, running), results)
        if code == 0:
            results.seek(0)
            return pickle.load(results)
        culprit = running[0]
    ending = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    if code == -signal.SIGALRM:
        ending = f"took over {STEP_TIMEOUT_SECONDS} s for one step"
    if not culprit:
        return {name: Record(failed=f"the process for {workload.name} {ending}") for name in names}
    name = names[culprit - 1]
    others = [other for other in names if other != name]
    return {name: Record(failed=f"{workload.name} ({name}) {ending}"), **measure(workload, others)}
