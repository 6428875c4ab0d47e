"""Each op on inputs that are spread over devices."""

import re
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kbench.harness import Benchmark, Sampler, data, require_large, series, to_completion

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
    together = ("time_to_completion", "track_collectives")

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

    def lower(self) -> jax.stages.Lowered:
        pairs = zip(self.entry.arguments(), self.shardings, strict=True)
        return self.jitted.lower(*(spec.update(sharding=sharding) for spec, sharding in pairs))

    def lowered_program(self, series: str, *params: Any) -> str:
        self.prepare(*params)
        return self.lower().compile().as_text() or super().lowered_program(series, *params)

    def choices(self, *params: Any) -> dict[str, tuple[str, str]]:
        return self.entry.choices(None)

    def arguments(self) -> list[Any]:
        return jax.device_put(data.on_device(self.entry, data.inputs(self.entry)), self.shardings)

    def time_to_completion(self, workload: str, devices: int) -> Sampler:
        call = self.entry.repeatable(self.jitted, self.arguments())
        self.entry.check(call(), data.expected(self.entry, data.inputs(self.entry)))
        return to_completion(call)

    @series(unit="collectives")
    def track_collectives(self, workload: str, devices: int) -> int:
        """How many collective operations the compiled program holds."""
        return count_collectives(self.lower().compile())
