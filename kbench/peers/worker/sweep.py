"""Every op beside plain JAX over seeded random shapes, tiny and skinny ones included."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from ...harness import Workload
from ...harness.workload import BASELINE, nbytes
from ...stats.rounds import alternate
from ..protocol import OURS, Samples
from .contenders import Contenders

SHAPES, SEED = 200, 3
# So that no shape takes more than a few seconds.
MOST_BYTES, MOST_FLOPS = 48 << 20, 10**9
_REPEAT = (5, 41, 0.05)


def entries(types: Sequence[type[Workload]], count: int = SHAPES) -> Iterator[Workload]:
    """The ops in rotation, and then any further shapes. Log-uniform lengths make most lopsided."""
    rng = random.Random(SEED)

    def size(most: int) -> int:
        return round(math.exp(rng.random() * math.log(most)))

    def pick(*options: Any) -> Any:
        return options[int(rng.random() * len(options))]

    def drawn(cls: type[Workload], label: str) -> Workload:
        while True:
            workload = cls(label=label, **cls.swept(size, pick) or {})
            if sum(map(nbytes, workload.arguments())) > MOST_BYTES:
                continue
            if workload.flops() <= MOST_FLOPS and workload.bytes_moved() <= 2 * MOST_BYTES:
                return workload

    swept = itertools.cycle(cls for cls in types if cls.swept(size, pick))
    further = (cls for cls in types for _ in range(cls.further_swept * count // SHAPES))
    every = itertools.chain(itertools.islice(swept, count), further)
    return (drawn(cls, f"sweep{n}") for n, cls in enumerate(every))


def sample(workload: Workload) -> Samples:
    """Returns the samples of one block."""
    contenders = Contenders(workload)
    samplers = {OURS: contenders.jitted(None), BASELINE: contenders.jitted(BASELINE)}
    samplers |= {name: make() for name, make in workload.swept_rivals(contenders).items()}
    return alternate({name: sampler.sample for name, sampler in samplers.items()}, _REPEAT)


def describe(workload: Workload) -> dict[str, Any]:
    keys = {
        key: value
        for key, value in vars(workload).items()
        if value != getattr(type(workload), key, None)
    }
    return {"op": workload.op, "keys": keys}
