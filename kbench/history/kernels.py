"""Each kernel's latest result, beside its baseline's and beside the machine's limits."""

import dataclasses
import functools

from ..model.roofline import LIMITS, Roofs
from .series import BASELINE, DEFAULT, ON_DEVICE, TO_COMPLETION, Environment, Point, Series


def roofs(environment: Environment, run: int | None = None) -> Roofs | None:
    """As that run measured them, or else the best at any commit."""
    found = {name: x.points for name in LIMITS if (x := environment.series.get((name, ())))}
    raws = {name: [x.raw for x in points if run in (None, x.run)] for name, points in found.items()}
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

    @functools.cached_property
    def readings(self) -> dict[str, Latest]:
        found = {}
        for name, series in self.times.items():
            point, rival = series.points[-1], None if name == BASELINE else self.times.get(BASELINE)
            others = [x for x in (rival.points if rival else ()) if x.raw]
            baseline = max(others, key=lambda x: (x.run == point.run, x.commit), default=None)
            found[name] = Latest(name, point, baseline, roofs(self.environment, point.run))
        return found

    @property
    def reading(self) -> Latest:
        return self.readings[self.implementation]


def kernels(environment: Environment) -> list[Kernel]:
    """In the order of their ops' names, and then of the manifest."""
    found: dict[tuple[str, str, int], dict[str, dict[str, Series]]] = {}
    for series in environment.series.values():
        if series.is_of_a_kernel and series.method in (TO_COMPLETION, ON_DEVICE):
            key = series.topic, series.owner, series.benchmark["params"][0].index(series.params[0])
            found.setdefault(key, {}).setdefault(series.method, {})[series.implementation] = series
    return [
        Kernel(environment, x.get(ON_DEVICE) or x[TO_COMPLETION]) for _, x in sorted(found.items())
    ]
