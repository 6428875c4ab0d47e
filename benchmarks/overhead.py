"""What kernellib charges for a call, apart from the work, and for its import."""

import json
import subprocess
import sys
from collections.abc import Iterator

from .harness import Benchmark, Sampler, checked_call, data, measured_by, to_completion
from .harness.library import require_kernellib
from .workloads import by_parameter

# Importing JAX takes seconds and is not ours, so it is done once, before a fork for each sample.
TIME_THE_IMPORT = """
import json, os, sys, time
sys.path[:] = json.loads(sys.argv[1])
import jax, jax.numpy
for _ in range(5):
    if os.fork() == 0:
        start = time.perf_counter()
        import kernellib
        print(time.perf_counter() - start, flush=True)
        os._exit(0)
    if os.wait()[1]:
        sys.exit("importing kernellib failed")
"""


class TinyCall(Benchmark):
    """Each op on a tiny input. kernels.paged_kv.PreparedWrite has the prepared call on it."""

    title = "call on a tiny input"
    workloads = by_parameter("overhead")
    params = (list(workloads),)
    param_names = ("workload",)
    together = ("time_eager_to_completion", "time_jitted_to_completion")

    def setup(self, workload: str) -> None:
        self.entry = self.workloads[workload]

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
    repeat = 5

    def device_count(self) -> int:
        return 0

    def setup(self) -> None:
        require_kernellib()

    def samples(self) -> Iterator[float]:
        while True:
            command = [sys.executable, "-c", TIME_THE_IMPORT, json.dumps(sys.path)]
            yield from map(float, subprocess.check_output(command).split())

    def time_import(self) -> Sampler:
        return measured_by(self.samples().__next__)
