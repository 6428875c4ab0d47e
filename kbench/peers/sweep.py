"""Every op beside plain JAX over seeded random shapes, tiny and skinny ones included."""

import itertools
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from ..harness import Workload, timing
from ..harness.workload import BASELINE, nbytes
from .contenders import Contenders
from .sampling import paired_ratio

SHAPES, SEED = 200, 3
LEAST_SPEEDUP, ALLOWED_SECONDS = 0.9, 5e-6
# So that no shape takes more than a few seconds.
MOST_BYTES, MOST_FLOPS = 48 << 20, 10**9
_REPEAT = (9, 41, 0.15)


def entries(types: Sequence[type[Workload]], count: int = SHAPES) -> Iterator[Workload]:
    """The types take turns. Lengths are log-uniform, so most shapes are lopsided."""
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
    return (drawn(cls, f"sweep{n}") for n, cls in zip(range(count), swept, strict=False))


def measure(workload: Workload) -> dict[str, Any]:
    contenders = Contenders(workload)
    samplers = {name: contenders.jitted(name) for name in (None, BASELINE)}
    samples = timing.alternate(samplers, *_REPEAT)
    ours, theirs = samples[None], samples[BASELINE]
    speedup = paired_ratio(theirs, ours)
    behind = statistics.median(a - b for a, b in zip(ours, theirs, strict=True))
    return {
        "op": workload.op,
        "keys": {
            key: x for key, x in vars(workload).items() if x != getattr(type(workload), key, None)
        },
        "seconds": statistics.median(ours),
        "speedup": speedup,
        "met": speedup >= LEAST_SPEEDUP or behind <= ALLOWED_SECONDS,
    }


def line(result: dict[str, Any]) -> str:
    keys = " ".join(f"{key}={value}" for key, value in result["keys"].items() if key != "label")
    figures = f"{result['speedup']:.2f}x in {result['seconds'] * 1e6:.0f} µs"
    return f"MISSED {result['op']} {keys}: {figures}"


def summary(results: Sequence[dict[str, Any]]) -> str:
    met, speedups = sum(x["met"] for x in results), [x["speedup"] for x in results]
    return (
        f"{met} of {len(results)} shapes ran at {LEAST_SPEEDUP}x plain JAX's speed or within "
        f"{ALLOWED_SECONDS * 1e6:.0f} µs of it. The median is {statistics.median(speedups):.2f}x, "
        f"and the worst {min(speedups):.2f}x."
    )
