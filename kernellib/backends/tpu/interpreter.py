"""Runs a Mosaic TPU kernel on the CPU, and raises on the faults that JAX lets pass.

JAX 0.10 only prints a race, and no version reports a copy that is never awaited. Both show in the
interpreter's private state, which is reached from this module alone.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as _state
from jax.experimental import io_callback
from jax.experimental.pallas import tpu as pltpu

# Copies run as late as they can and fresh memory is NaN, so a missing wait also spoils the result.
PARAMETERS = pltpu.InterpretParams(
    detect_races=True, dma_execution_mode="on_wait", uninitialized_memory="nan"
)


def checked(run: Callable[[pltpu.InterpretParams], Any], name: str) -> Any:
    """The outputs of `run(parameters)`, a Pallas call, followed by a check of how it went."""
    # The interpreter drops its memory as the kernel ends, so hold on to it from inside.
    held: dict[str, tuple[Any, Any]] = {}

    def remember(token: Any, *_: Any) -> Any:
        held["run"] = _state._get_shared_memory(), _state.races
        return token

    def check(outputs: Any) -> Any:
        if latest := held.pop("run", None):  # Devices share it, and one of them checks.
            memory, races = latest
            if races.races_found:
                raise RuntimeError(f"RACE DETECTED in the TPU kernel {name}")
            if any(any(semaphore.tasks) for semaphore in memory.sem.values()):
                raise RuntimeError(f"the TPU kernel {name} started a copy and never awaited it")
        return outputs

    outputs = run(dataclasses.replace(PARAMETERS, grid_point_recorder=remember))
    # The outputs pass through the check, so that whoever reads them meets its error.
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs)
    return io_callback(check, shapes, outputs, ordered=True)
