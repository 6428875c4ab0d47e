"""How a kernel's time and memory grow when its workload does."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..harness import data
from ..harness.memory import call_bytes
from .contenders import timed
from .sampling import paired_ratio, take_turns

FACTOR = 10


def _times(*keys: str) -> Callable[[Any], dict[str, Any]]:
    return lambda workload: {key: FACTOR * getattr(workload, key) for key in keys}


def _longer_first_axis(workload: Any) -> dict[str, Any]:
    return {"shape": (FACTOR * workload.shape[0], *workload.shape[1:])}


_GROW = {
    "rope": _longer_first_axis,
    "argmax": _longer_first_axis,
    "argmin": _longer_first_axis,
    "segmented_matmul": _times("sizes"),  # Ten times as many segments.
    "grouped_matmul": _times("sizes"),
    "paged_write": _times("batch", "pages"),
    "decode_step": _times("batch", "pages"),
    "fromdense": _times("rows", "entries"),
    "todense": _times("rows", "entries"),
    "matvec": _times("rows", "entries"),
}


def _one_pass(bytes_moved: int) -> Any:
    return timed(jax.jit(lambda x: x.max(1)), jnp.ones((bytes_moved // 4096 + 1, 1024)))


def measure(workload: Any, seconds: float) -> dict[str, float] | None:
    """Ratios of the tenfold workload to the usual one, or None for an op with no rule to grow by.

    `plain_pass` is the growth in the time to read as many bytes, which shows what the caches do.
    """
    if workload.op not in _GROW:
        return None
    changes = _GROW[workload.op](workload)
    grown = dataclasses.replace(workload, label=f"{workload.label}_tenfold", **changes)
    samplers, memory = {}, {}
    for name, entry in (("usual", workload), ("grown", grown)):
        compiled = entry.jitted(None).lower(*entry.arguments()).compile()
        samplers[name] = timed(entry.repeatable(compiled, data.on_device(entry, entry.inputs())))
        samplers[f"{name} pass"] = _one_pass(entry.bytes_moved())
        memory[name] = max(call_bytes(compiled), 1)
    samples = take_turns(samplers, seconds)
    return {
        "time": paired_ratio(samples["grown"], samples["usual"]),
        "plain_pass": paired_ratio(samples["grown pass"], samples["usual pass"]),
        "memory": memory["grown"] / memory["usual"],
    }
