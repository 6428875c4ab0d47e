"""The suite's workloads, chosen by the kernels that their ops have."""

import functools

from benchmarks import workloads
from kernellib import registry

ALL = {workload.name: workload for workload in workloads.load()}


@functools.cache
def _implementations(op):
    first = next(workload for workload in ALL.values() if workload.op == op)
    return registry.implementations_for(first.function("xla"), *first.arguments())


def _is_served(workload, implementation):
    # Paged attention takes JAX's kernel, which has tests of its own. No Mosaic kernel has 4 bits.
    is_narrow = getattr(workload, "quantised", "") in ("int4", "uint4", "float4_e2m1fn")
    if workload.op == "paged_attention" or is_narrow:
        return False
    return implementation in _implementations(workload.op) & workload.implementations.keys()


def workloads_with(implementation):
    return {name: w for name, w in ALL.items() if _is_served(w, implementation)}
