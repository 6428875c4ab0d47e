"""The roofline: the least time that a machine's measured limits allow for some work."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple


def _of_xla(*names: str) -> tuple[str, ...]:
    clocks = "to_completion", "on_device"
    return tuple(f"limits.Xla.time_{name}_{clock}" for name in names for clock in clocks)


# A suite's subclasses of kbench.harness.limits: seconds for a gigabyte, and for a teraflop.
READ = _of_xla("read")
BANDWIDTH = READ + _of_xla("update")
FLOAT32 = (*_of_xla("float32"), "limits.Blas.time_float32_to_completion")
BFLOAT16 = _of_xla("bfloat16")
LIMITS = BANDWIDTH + FLOAT32 + BFLOAT16
GBPS, TFLOPS = "GB/s", "TFLOP/s"


def rate_unit(benchmark: str) -> str | None:
    """For a limit, the unit of the inverse of its seconds, which is what people are shown."""
    if benchmark not in LIMITS:
        return None
    return GBPS if benchmark in BANDWIDTH else TFLOPS


@dataclasses.dataclass(frozen=True)
class Roofs:
    gbps: float
    float32_tflops: float
    narrow_tflops: float  # Never below float32's, since a kernel can widen its operands.

    @classmethod
    def best_of(cls, readings: Mapping[str, Iterable[float | None]]) -> "Roofs | None":
        """Returns the limits from their times. The best count, as noise only slows a machine."""

        def best(names: tuple[str, ...]) -> float:
            seconds = (
                time for name in names for time in readings.get(name, ()) if time and time > 0
            )
            return 1 / min(seconds, default=math.inf)

        roofs = cls(best(BANDWIDTH), best(FLOAT32), best(FLOAT32 + BFLOAT16))
        return roofs if roofs.gbps and roofs.float32_tflops else None

    def tflops(self, dtype: str) -> float:
        return self.float32_tflops if dtype == "float32" else self.narrow_tflops

    def least_seconds(self, flops: int, bytes_moved: int, dtype: str) -> tuple[float, str]:
        """With the limit that binds."""
        memory, arithmetic = bytes_moved / 1e9 / self.gbps, flops / 1e12 / self.tflops(dtype)
        return max((memory, "memory"), (arithmetic, "arithmetic"))


@dataclasses.dataclass(frozen=True)
class Count:
    benchmark: str
    version: str
    workload: str  # The repr of its parameter, which changes with any of its values.
    flops: int
    bytes_moved: int
    dtype: str


# By benchmark, version and workload: a result of any other cannot find a count.
Counts = dict[tuple[str, str, str], Count]


# By class and workload.
Shapes = dict[tuple[str, str], str]


class Facts(NamedTuple):
    counts: Counts
    shapes: Shapes
