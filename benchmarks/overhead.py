"""kernellib's fixed costs: the overhead of a call, and the time to import it."""

import contextlib
import functools
import os
import sys
import timeit

from kbench.harness import Benchmark, Sampler, checked_call, data, measured_by, to_completion
from kbench.harness.errors import MeasurementError
from kbench.measure.children import Server
from kbench.model.endings import Ending

from .harness.library import require_kernellib
from .workloads import by_parameter


class TinyCall(Benchmark):
    """Each op on a tiny input. For the prepared write, see kernels.paged_kv.PreparedWrite."""

    title = "call on a tiny input"
    workloads = by_parameter("overhead")
    params = (list(workloads),)
    param_names = ("workload",)
    together = ("time_eager_to_completion", "time_jitted_to_completion")

    def setup(self, workload: str) -> None:
        self.entry = self.workloads[workload]

    def choices(self, *params: str) -> dict[str, tuple[str, str]]:
        return self.entry.choices(None)

    def time_eager_to_completion(self, workload: str) -> Sampler:
        host = data.inputs(self.entry)
        call = self.entry.eager_call(data.on_device(self.entry, host))
        self.entry.check(call(), data.expected(self.entry, host))
        return to_completion(call)

    def time_jitted_to_completion(self, workload: str) -> Sampler:
        return to_completion(checked_call(self.entry, None, self.entry.jitted(None)))


class Import(Benchmark):
    """`import kernellib` in a new process that has imported JAX and nothing else."""

    title = "kernellib"
    own_process = True
    repeat = (3, 16, 0.2)

    def device_count(self) -> int:
        return 0

    def setup(self) -> None:
        require_kernellib()
        # Importing JAX takes seconds and is not ours, so it is done once, before the forks.
        self.server = Server(sys.executable, os.environ)
        self.server.call(self.timeout, exec, "import jax, jax.numpy", {})

    def teardown(self) -> None:
        self.server.close()

    def seconds(self) -> float:
        timer = functools.partial(timeit.Timer, "import kernellib")
        with contextlib.closing(self.server.fork(timer)) as child:
            seconds = child.ask(self.timeout, timeit.Timer.timeit, 1)
        if isinstance(seconds, Ending):
            raise MeasurementError(seconds.cause)
        return seconds

    def time_import(self) -> Sampler:
        return measured_by(self.seconds)
