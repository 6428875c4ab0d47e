"""Each kernel's latest result, beside its baseline's and beside the machine's limits."""

import dataclasses
import functools

from ..model.roofline import LIMITS, Roofs
from .series import BASELINE, DEFAULT, ON_DEVICE, TO_COMPLETION, Environment, Point, Series


def roofs(environment: Environment, run: int | None = None) -> Roofs | None:
    """Returns the machine's limits as that run measured them, or else the best at any commit."""
    raws = {}
    for name in LIMITS:
        if series := environment.series.get((name, ())):
            raws[name] = [point.raw for point in series.points if run in (None, point.run)]
    return Roofs.best_of(raws) or (roofs(environment) if run else None)


@dataclasses.dataclass(frozen=True)
class Latest:
    """One implementation's last point, with the baseline's of the same run if there is one."""

    implementation: str
    point: Point
    baseline: Point | None
    roofs: Roofs | None

    @property
    def speed_up(self) -> float | None:
        ours, theirs = self.point.raw, self.baseline and self.baseline.raw
        return theirs / ours if ours and theirs else None

    @property
    def share_of_roof(self) -> tuple[float, str] | None:
        """The least time that the limits allow over the time taken, and which limit that is."""
        if not (self.roofs and (count := self.point.count) and self.point.raw):
            return None
        seconds, bound = self.roofs.least_seconds(count.flops, count.bytes_moved, count.dtype)
        return seconds / self.point.raw, bound


@dataclasses.dataclass
class Kernel:
    """One workload in one environment. Its times are the accelerator's own, where it has any."""

    environment: Environment
    times: dict[str, Series]  # By implementation.

    @functools.cached_property
    def implementation(self) -> str:
        """The one that is tuned for this device, even if it fails or is no longer measured."""
        platforms = next(iter(self.times.values())).benchmark.get("implementation_platforms", {})
        order = [*filter(platforms.get, platforms), DEFAULT, *platforms, *self.times]
        return next(name for name in order if name in self.times)

    @property
    def series(self) -> Series:
        return self.times[self.implementation]

    def _baseline_for(self, point: Point) -> Point | None:
        """Returns the baseline's point from the same run, or else its newest."""
        if BASELINE not in self.times:
            return None
        measured = [baseline for baseline in self.times[BASELINE].points if baseline.raw]
        return max(measured, key=lambda other: (other.run == point.run, other.commit), default=None)

    @functools.cached_property
    def readings(self) -> dict[str, Latest]:
        latest = {}
        for name, series in self.times.items():
            point = series.points[-1]
            baseline = None if name == BASELINE else self._baseline_for(point)
            latest[name] = Latest(name, point, baseline, roofs(self.environment, point.run))
        return latest

    @property
    def reading(self) -> Latest:
        return self.readings[self.implementation]


def kernels(environment: Environment) -> list[Kernel]:
    """Returns an environment's kernels, in the order of their ops' names and of the manifest."""
    # By workload, then by method, then by implementation.
    times: dict[tuple[str, str, int], dict[str, dict[str, Series]]] = {}
    for series in environment.series.values():
        if series.is_of_a_kernel and series.method in (TO_COMPLETION, ON_DEVICE):
            place_in_manifest = series.benchmark["params"][0].index(series.params[0])
            by_method = times.setdefault((series.topic, series.owner, place_in_manifest), {})
            by_method.setdefault(series.method, {})[series.implementation] = series
    return [
        Kernel(environment, by_method.get(ON_DEVICE) or by_method[TO_COMPLETION])
        for _, by_method in sorted(times.items())
    ]
