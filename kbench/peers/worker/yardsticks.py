"""What speed targets are set against, other than the contenders."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ...harness import Sampler, limits
from ...harness.peers import DENSE, READ
from ..targets import DISPATCH
from . import machine
from .contenders import Contenders, timed


def samplers(contenders: Contenders) -> Iterator[tuple[str, Sampler]]:
    workload: Any = contenders.workload
    targets = workload.targets.get(workload.label, ())
    named = {name for target in targets for name in (target.rival, target.ours)}
    if not named:
        yield DISPATCH, timed(jax.jit(lambda x: x + 1), jnp.zeros(()))
    for name in named & {READ, DENSE}:
        forms = machine.reads() if name == READ else machine.dense_products(workload.arithmetic)
        work = workload.bytes_moved() / 1e9 if name == READ else workload.flops() / 1e12
        for number, form in enumerate(forms):
            yield f"{name}, form {number + 1}" if number else name, limits.per(work, 1, form)
    for name, make in workload.yardsticks(contenders).items():
        if name in named:
            yield name, make()
