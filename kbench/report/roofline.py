"""Each kernel's latest result, beside its baseline's and beside the machine's limits."""

import dataclasses
import math

from .counts import Count
from .series import Environment, Point, Series, readable

# The benchmarks in benchmarks/limits.py: seconds for a gigabyte, and seconds for a teraflop.
BANDWIDTH = ("limits.Xla.time_read_to_completion", "limits.Xla.time_update_to_completion")
FLOAT32 = ("limits.Xla.time_float32_to_completion", "limits.Blas.time_float32_to_completion")
BFLOAT16 = ("limits.Xla.time_bfloat16_to_completion",)

TO_COMPLETION, ON_DEVICE, RATIO = "time_to_completion", "time_on_device", "track_ratio_to_baseline"
XLA, BASELINE = "xla", "baseline"
TUNED = ("native", "mosaic_tpu", "mosaic_gpu")


@dataclasses.dataclass(frozen=True)
class Roofs:
    gbps: float
    float32_tflops: float
    narrow_tflops: float  # Never below float32's, since a kernel can widen its operands.

    def tflops(self, dtype: str) -> float:
        return self.float32_tflops if dtype == "float32" else self.narrow_tflops

    def memory_seconds(self, count: Count) -> float:
        return count.bytes_moved / 1e9 / self.gbps

    def arithmetic_seconds(self, count: Count) -> float:
        return count.flops / 1e12 / self.tflops(count.dtype)


def roofs(environment: Environment) -> Roofs | None:
    """The best that was seen at any commit, as noise only ever slows a machine down."""

    def best(names: tuple[str, ...]) -> float:
        found = (environment.series.get((name, ())) for name in names)
        seconds = (point.case.value for series in found if series for point in series.points)
        return 1 / min((value for value in seconds if value and value > 0), default=math.inf)

    found = Roofs(best(BANDWIDTH), best(FLOAT32), best(FLOAT32 + BFLOAT16))
    return found if found.gbps and found.float32_tflops else None


@dataclasses.dataclass
class Kernel:
    """One workload in one environment. Each mapping is by implementation."""

    op: str
    label: str
    times: dict[str, Series] = dataclasses.field(default_factory=dict)
    device_times: dict[str, Series] = dataclasses.field(default_factory=dict)
    ratios: dict[str, Series] = dataclasses.field(default_factory=dict)

    @property
    def rated(self) -> dict[str, Series]:
        """The times that rates come from: the accelerator's own, where there are any."""
        return self.device_times or self.times

    def latest(self, series: Series | None) -> Point | None:
        """Its point at the workload's last commit. An older one would not be comparable."""
        last = max(each.points[-1].commit for each in self.times.values())
        return (
            next((p for p in reversed(series.points) if p.commit == last), None) if series else None
        )

    @property
    def implementation(self) -> str:
        """The tuned one where the last commit has it, else XLA, else what was measured."""
        order = [*TUNED, XLA, *self.times]
        return next(name for name in order if self.latest(self.times.get(name)))

    def seconds(self, implementation: str) -> float | None:
        point = self.latest(self.times.get(implementation))
        return point.case.value if point else None

    def speed_up(self, implementation: str) -> float | None:
        """Over the baseline: from the alternating samples' ratio, or else from the two times."""
        ours, theirs = self.seconds(implementation), self.seconds(BASELINE)
        if not ours or implementation == BASELINE:
            return None
        if (paired := self.latest(self.ratios.get(implementation))) and paired.case.value:
            return 1 / paired.case.value
        return theirs / ours if theirs else None

    def rated_point(self, implementation: str) -> Point | None:
        point = self.latest(self.rated.get(implementation))
        return point if point and point.gbps else None

    def share_of_roof(self, roofs: Roofs | None) -> tuple[float, str] | None:
        """The least time that the limits allow over the time taken, and which limit that is."""
        point = self.rated_point(self.implementation)
        if not (roofs and point and point.count and point.case.value):
            return None
        seconds, bound = max(
            (roofs.memory_seconds(point.count), "memory"),
            (roofs.arithmetic_seconds(point.count), "arithmetic"),
        )
        return seconds / point.case.value, bound


def kernels(environment: Environment) -> list[Kernel]:
    """In the order of their ops' names, and then of the manifest."""
    found: dict[tuple[str, int], Kernel] = {}
    for series in environment.series.values():
        benchmark = series.benchmark
        if benchmark["param_names"] != ["workload", "implementation"]:
            continue
        owner, _, method = series.name.rpartition(".")
        workload, implementation = series.params
        op = series.title.rpartition(": ")[0] or owner
        key = owner, benchmark["params"][0].index(workload)
        kernel = found.setdefault(key, Kernel(op, readable(workload)))
        places = {TO_COMPLETION: kernel.times, ON_DEVICE: kernel.device_times, RATIO: kernel.ratios}
        places.get(method, {})[readable(implementation)] = series
    timed = [found[key] for key in sorted(found) if found[key].times]
    return sorted(timed, key=lambda kernel: kernel.op)
