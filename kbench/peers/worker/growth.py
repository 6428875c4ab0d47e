"""How a kernel's time and memory grow when its workload does."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ...harness import data
from ...harness.memory import call_bytes
from ..targets import paired_ratio
from .contenders import timed
from .interleaving import sample

FACTOR = 10


def _one_pass(bytes_moved: int) -> Any:
    return timed(jax.jit(lambda x: x.max(1)), jnp.ones((bytes_moved // 4096 + 1, 1024)))


def measure(workload: Any, seconds: float) -> dict[str, float] | None:
    """Ratios of the tenfold workload to the usual one, or None for an op with no rule to grow by.

    `plain_pass` is the growth in the time to read as many bytes, which shows what the caches do.
    """
    if (changes := workload.grown(FACTOR)) is None:
        return None
    grown = dataclasses.replace(workload, label=f"{workload.label}_tenfold", **changes)
    samplers, memory = {}, {}
    for name, entry in (("usual", workload), ("grown", grown)):
        compiled = entry.jitted(None).lower(*entry.arguments()).compile()
        samplers[name] = timed(entry.repeatable(compiled, data.on_device(entry, entry.inputs())))
        samplers[f"{name} pass"] = _one_pass(entry.bytes_moved())
        memory[name] = max(call_bytes(compiled), 1)
    samples = sample(samplers, seconds)
    return {
        "time": paired_ratio(samples["grown"], samples["usual"]),
        "plain_pass": paired_ratio(samples["grown pass"], samples["usual pass"]),
        "memory": memory["grown"] / memory["usual"],
    }
