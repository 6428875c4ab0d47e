"""The stored results as series over the commits of a branch, for each environment."""

import dataclasses
import datetime
import functools
import re
import urllib.parse

from ..model.cases import Benchmark, Case, case_name, is_baseline, is_quotient
from ..model.results import Result, origin
from ..model.roofline import GBPS, LIMITS, TFLOPS, Count
from ..stats import levels
from ..stats.change_points import Level
from ..stats.levels import Reading

KERNEL_AXES = ["workload", "implementation"]
BASELINE, DEFAULT = "baseline", "default"
TO_COMPLETION, ON_DEVICE = "time_to_completion", "time_on_device"


@dataclasses.dataclass(frozen=True, order=True)
class Commit:
    position: int
    hash: str = dataclasses.field(compare=False)
    date: datetime.datetime = dataclasses.field(compare=False)
    subject: str = dataclasses.field(compare=False)

    def __hash__(self) -> int:
        return self.position

    @property
    def short(self) -> str:
        return self.hash[:8]


@dataclasses.dataclass(slots=True)
class Point:
    commit: Commit
    result: Result
    count: Count | None = None
    rate_unit: str | None = None  # Of a machine limit.

    @property
    def tflops(self) -> float | None:
        return self._per_second(self.count.flops / 1e12) if self.count else self._limit(TFLOPS)

    @property
    def gbps(self) -> float | None:
        return self._per_second(self.count.bytes_moved / 1e9) if self.count else self._limit(GBPS)

    @property
    def raw(self) -> float | None:
        """The value before a control scaled it. Scaling would falsify a rate."""
        record = self.result.record
        return record.raw if record and record.raw else self.result.number

    @property
    def run(self) -> int | None:
        return self.result.record.run if self.result.record else None

    def _limit(self, unit: str) -> float | None:
        return self._per_second(1) if self.rate_unit == unit else None

    def _per_second(self, work: float) -> float | None:
        seconds = self.raw
        return work / seconds if work and seconds and seconds > 0 else None


def _as_readings(points: list[Point]) -> list[Reading]:
    return [(point.result.number or 0, point.result.record) for point in points]


@dataclasses.dataclass(eq=False)
class Series:
    benchmark: Benchmark
    params: tuple[str, ...]
    environment: "Environment" = dataclasses.field(repr=False)
    threshold: float
    points: list[Point] = dataclasses.field(default_factory=list)
    # At commits that do not build, which say nothing of this series.
    gaps: list[Point] = dataclasses.field(default_factory=list)
    # By commit and scale, what runs across a break have read again of their neighbours.
    bridges: dict[tuple[Commit, str], Point] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.benchmark["name"])

    @property
    def title(self) -> str:
        return self.benchmark.get("pretty_name") or self.name

    @functools.cached_property
    def case(self) -> Case:
        params = dict(zip(self.benchmark["param_names"], self.params, strict=True))
        return Case(self.name, params=params, about=self.benchmark)

    @property
    def owner(self) -> str:
        return self.case.owner

    @property
    def method(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def topic(self) -> str:
        """What its class is about, such as an op."""
        return self.title.rpartition(": ")[0] or self.owner

    @property
    def label(self) -> str:
        """What it measures of its topic, such as "compile time"."""
        return self.title.rpartition(": ")[2].removeprefix(f"{self.owner}.")

    @functools.cached_property
    def params_in_a_line(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.readable_params.items())

    @property
    def readable_params(self) -> dict[str, str]:
        return dict(zip(self.benchmark["param_names"], map(readable, self.params), strict=True))

    @property
    def implementation(self) -> str:
        return self.readable_params.get("implementation", "")

    @property
    def subject_params(self) -> str:
        """Its parameters in words, without the implementation."""
        return ", ".join(
            value if name == "workload" else f"{name}={value}"
            for name, value in self.readable_params.items()
            if name != "implementation"
        )

    @property
    def subject(self) -> str:
        """The name that all the series and implementations of one workload share."""
        return case_name(self.owner, filter(None, [self.subject_params]))

    @property
    def address(self) -> str:
        """The address of its graph on asv's site.

        It pins no label but the machine, since another could hide a second machine's line.
        """
        query = {"machine": self.environment.labels.get("machine")}
        params = zip(self.benchmark["param_names"], self.params, strict=True)
        query |= {f"p-{name}": value for name, value in params if name != "implementation"}
        return f"index.html#{urllib.parse.quote(self.name)}?{urllib.parse.urlencode(query)}"

    @property
    def is_timed(self) -> bool:
        return bool(self.benchmark["type"] == "time")

    @property
    def is_of_a_kernel(self) -> bool:
        return bool(self.benchmark["param_names"] == KERNEL_AXES)

    @property
    def is_limit(self) -> bool:
        return is_limit(self.case)

    @property
    def is_quotient(self) -> bool:
        return is_quotient(self.benchmark)

    @functools.cached_property
    def is_the_projects(self) -> bool:
        """False for plain JAX and the limits, which no commit changes, and for a quotient."""
        plain_jax = is_baseline(self.benchmark, self.implementation or None)
        return not (self.is_limit or self.is_quotient or plain_jax)

    @functools.cached_property
    def measured(self) -> list[Point]:
        """The points that have a value."""
        return [point for point in self.points if point.result.number is not None]

    @functools.cached_property
    def is_exact(self) -> bool:
        """Whether it is a count that gave one value each time that a commit was read again."""
        if self.case.is_noisy:
            return False
        read = [point.result for point in self.measured if point.result.record]
        return not self.threshold or (bool(read) and not any(result.varies for result in read))

    def is_seen_more_closely(self, before: Commit, after: Commit) -> bool:
        """Whether some scale has both commits, and one between them too."""
        scales: dict[str, set[Commit]] = {}
        for point in self.readings if self.bridges else ():
            if before <= point.commit <= after:
                scales.setdefault(origin(point.result.record), set()).add(point.commit)
        return any({before, after} < commits for commits in scales.values())

    @property
    def bridged(self) -> set[Commit]:
        return {commit for commit, _ in self.bridges}

    @functools.cached_property
    def readings(self) -> list[Point]:
        """The measured points and the bridges, in order. A level's places index these."""
        if not self.bridges:
            return self.measured
        stored = {(point.commit, origin(point.result.record)) for point in self.measured}
        bridges = [point for key, point in self.bridges.items() if key not in stored]
        return sorted([*bridges, *self.measured], key=lambda point: point.commit)

    @functools.cached_property
    def stretches(self) -> list[list[Level]]:
        readings = _as_readings(self.readings)
        stretches = levels.stretches(readings, self.threshold, self.is_exact)
        positions = [point.commit.position for point in self.readings]
        return levels.undone_across_breaks(stretches, readings, positions, self.threshold)

    @functools.cached_property
    def level_numbers(self) -> dict[str, tuple[int, int]]:
        """By commit, the numbers of its level and of its stretch."""
        numbers = {
            place: (number, scale)
            for scale, stretch in enumerate(self.stretches)
            for number, level in enumerate(stretch)
            for place in level.places
        }
        # A commit's stored result comes after any bridge to it, and so takes its place here.
        return {point.commit.hash: numbers[place] for place, point in enumerate(self.readings)}

    def breaks(self) -> list[Commit]:
        """Returns each commit whose result is on another scale than the one before it."""
        return [self.measured[place].commit for place in levels.breaks(_as_readings(self.measured))]

    @functools.cached_property
    def _values(self) -> dict[Commit, float | None]:
        return {point.commit: point.result.number for point in self.measured}

    def sibling(self, implementation: str, method: str | None = None) -> "Series | None":
        """Returns the same workload's series for another implementation, or another method."""
        params = {**self.case.params, "implementation": repr(implementation)}
        name = f"{self.owner}.{method}" if method else self.name
        return self.environment.series.get((name, tuple(params.values())))

    def taken_at(self, commit: Commit) -> str | None:
        """Returns the implementation that `default` took, which shows in their equal times."""
        if self.implementation != DEFAULT:
            return None
        default = self.sibling(DEFAULT, TO_COMPLETION) or self
        seconds = default._values.get(commit)
        if seconds is None:
            return None
        for implementation in self.benchmark.get("implementation_platforms", ()):
            other = default.sibling(implementation)
            if implementation != DEFAULT and other and other._values.get(commit) == seconds:
                return str(implementation)
        return None


@dataclasses.dataclass(eq=False)
class Environment:
    """A machine with one device, one JAX and one set of settings."""

    labels: dict[str, str | None]
    name: str = ""
    commits: list[Commit] = dataclasses.field(default_factory=list)  # Oldest first.
    unbuilt: dict[Commit, str] = dataclasses.field(default_factory=dict)  # With any known cause.
    unfinished: set[Commit] = dataclasses.field(default_factory=set)  # Their runs were cut short.
    series: dict[tuple[str, tuple[str, ...]], Series] = dataclasses.field(default_factory=dict)

    def in_order(self) -> list[Series]:
        """Returns its series, sorted by benchmark and then by parameters."""
        return [self.series[key] for key in sorted(self.series)]


def is_limit(case: Case) -> bool:
    """Returns whether a case measures the machine, and not the project.

    The benchmarks that formats 1 to 3 stored have no `is_limit`, and are known by their names.
    """
    return bool(case.harness.get("is_limit", case.benchmark in LIMITS))


def description(benchmark: Benchmark, of_its_class: bool = False) -> str:
    """Returns the class's docstring and the method's, which the harness keeps in the source."""
    docstrings = re.findall(r'"""(.*?)"""', benchmark.get("pretty_source", ""), re.DOTALL)
    return " ".join(" ".join(docstrings[:1] if of_its_class else docstrings).split())


def readable(param: str) -> str:
    """Returns a parameter without its quotes, and a workload without the digest of its values."""
    text = param[1:-1] if param[:1] == param[-1:] == "'" else param
    return text.rpartition("@")[0] or text
