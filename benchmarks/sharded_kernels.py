"""Each op on inputs that are spread over devices."""

import re
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .harness import Benchmark, Sampler, data, handoff, require_large, series, to_completion
from .workloads import by_parameter

COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|(ragged-)?all-to-all|reduce-scatter|collective-(permute|broadcast))"
    r"(-start)?\("
)


def count_collectives(compiled: jax.stages.Compiled) -> int:
    text = compiled.as_text()
    if not text:
        raise RuntimeError("the compiled program has no text to count collectives in")
    return len(COLLECTIVE.findall(text))


class ShardedKernel(Benchmark):
    """The default implementation under jit, with batch, heads, rows or entries sharded."""

    title = "sharded kernel"
    workloads = by_parameter("sharded")
    params = (list(workloads), [1, 2, 8])
    param_names = ("workload", "devices")

    def device_count(self, workload: str, devices: int) -> int:
        return devices

    def setup(self, workload: str, devices: int) -> None:
        self.entry = self.workloads[workload]
        if self.entry.large:
            require_large()
        mesh = Mesh(self.devices, ("x",))
        self.shardings = [
            NamedSharding(mesh, PartitionSpec(*([] if axis is None else [None] * axis + ["x"])))
            for axis in self.entry.sharded_axes()
        ]
        self.jitted = self.entry.jitted(None)

    def before_case(self, series: str, *params: Any) -> None:
        if series != "track_collectives":  # It starts JAX only if it has to count for itself.
            super().before_case(series, *params)

    def arguments(self) -> list[Any]:
        return jax.device_put([x.copy() for x in data.inputs(self.entry)], self.shardings)

    def time_to_completion(self, workload: str, devices: int) -> Sampler:
        args = self.arguments()
        compiled = self.jitted.lower(*args).compile()
        call = self.entry.repeatable(self.jitted, args)
        self.entry.check(call(), data.expected(self.entry, data.inputs(self.entry)))
        handoff.put((__name__, workload, devices), count_collectives(compiled))
        return to_completion(call)

    @series(unit="collectives")
    def track_collectives(self, workload: str, devices: int) -> int:
        """How many collective operations the compiled program holds."""
        count = handoff.take((__name__, workload, devices))
        if count is None:
            self.prepare(workload, devices)
            count = count_collectives(self.jitted.lower(*self.arguments()).compile())
        return count
