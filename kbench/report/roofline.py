"""Each kernel's latest result, beside its baseline's and beside the machine's limits."""

import dataclasses

from ..measure.roofs import LIMITS, Roofs
from .series import Environment, Point, Series, readable

TO_COMPLETION, ON_DEVICE, RATIO = "time_to_completion", "time_on_device", "track_ratio_to_baseline"
XLA, DEFAULT, BASELINE = "xla", "default", "baseline"
TUNED = ("native", "mosaic_tpu", "mosaic_gpu")


def roofs(environment: Environment, run: int | None = None) -> Roofs | None:
    """As that run measured them, or else the best at any commit."""
    found = {name: x.points for name in LIMITS if (x := environment.series.get((name, ())))}
    raws = {name: [x.raw for x in points if run in (None, x.run)] for name, points in found.items()}
    return Roofs.best_of(raws) or (roofs(environment) if run else None)


def roofs_for(kernel: "Kernel", environment: Environment) -> Roofs | None:
    point = kernel.rated_point(kernel.implementation)
    return roofs(environment, point.run if point else None)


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
        """The tuned one where the last commit has it, else the default, XLA or any other."""
        order = [*TUNED, DEFAULT, XLA, *self.times]
        return next(name for name in order if self.latest(self.times.get(name)))

    def seconds(self, implementation: str) -> float | None:
        point = self.latest(self.times.get(implementation))
        return point.raw if point else None

    def speed_up(self, implementation: str) -> float | None:
        """Over the baseline: from the alternating samples' ratio, or else from the two times."""
        ours, theirs = self.seconds(implementation), self.seconds(BASELINE)
        if not ours or implementation == BASELINE:
            return None
        if (paired := self.latest(self.ratios.get(implementation))) and paired.raw:
            return 1 / paired.raw
        return theirs / ours if theirs else None

    def rated_point(self, implementation: str) -> Point | None:
        point = self.latest(self.rated.get(implementation))
        return point if point and point.gbps else None

    def share_of_roof(self, roofs: Roofs | None) -> tuple[float, str] | None:
        """The least time that the limits allow over the time taken, and which limit that is."""
        point = self.rated_point(self.implementation)
        if not (roofs and point and (count := point.count) and point.raw):
            return None
        seconds, bound = roofs.least_seconds(count.flops, count.bytes_moved, count.dtype)
        return seconds / point.raw, bound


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
