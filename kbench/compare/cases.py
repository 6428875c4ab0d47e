"""A case is one benchmark with one choice of parameters, and what is known of it so far."""

import ast
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from asv.benchmarks import Benchmarks

from .. import plugin
from . import verdicts

DEFAULT_TIMEOUT_SECONDS = 300
# A process's peak moves by some pages from run to run.
PEAK_MEMORY_RESOLUTION = 0.01


@dataclasses.dataclass(frozen=True)
class Pair:
    """One replicate: what A and B read, and the logarithm of B over A."""

    a: float
    b: float
    log: float

    @classmethod
    def middle_of(cls, pairs: Sequence["Pair"]) -> "Pair":
        return cls(*map(statistics.median, zip(*map(dataclasses.astuple, pairs), strict=True)))


@dataclasses.dataclass(frozen=True)
class Ending:
    """Why a case has no ratio."""

    verdict: str  # skipped or failed
    at: str  # A, B or both
    cause: str


@dataclasses.dataclass(eq=False)
class Case:
    benchmark: str
    index: int | None = None
    # asv's text for each parameter's value, by the parameter's name.
    params: dict[str, str] = dataclasses.field(default_factory=dict)
    type: str = "time"
    unit: str = "seconds"
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    is_baseline: bool = False

    pairs: list[Pair] = dataclasses.field(default_factory=list)
    estimate: verdicts.Estimate | None = None
    ending: Ending | None = None

    @property
    def name(self) -> str:
        """What -b is matched against, as in asv."""
        return self.benchmark + (f"({', '.join(self.params.values())})" if self.params else "")

    @property
    def verdict(self) -> str:
        outcome = self.ending or self.estimate
        return outcome.verdict if outcome else "unsure"

    @property
    def is_regression(self) -> bool:
        return (
            self.ending.at == "B"
            if self.verdict == "failed" and self.ending
            else self.verdict == "slower"
        )

    @property
    def is_timed(self) -> bool:
        return self.type == "time"

    @property
    def may_repeat(self) -> bool:
        return self.unit != "seconds"

    @property
    def process(self) -> tuple[Any, ...]:
        """Cases with the same key share a process, as a workload's implementations do in asv."""
        if not self.is_timed:
            return (self.name,)
        others = [value for name, value in self.params.items() if name != "implementation"]
        return self.benchmark.rpartition(".")[0], *others

    def plain_params(self) -> dict[str, Any]:
        return {name: _plain(text) for name, text in self.params.items()}

    def judge(self, threshold: float, cases: int, last: bool = False) -> None:
        if not self.pairs or self.ending:
            return
        self.estimate = self._directly(threshold)
        if self.estimate is None or self.estimate.verdict == "unsure":
            logs = [pair.log for pair in self.pairs]
            self.estimate = verdicts.from_pairs(logs, threshold, cases, last)

    def _directly(self, threshold: float) -> verdicts.Estimate | None:
        """One pair shows that the sides agree. A difference has to show again in a second."""
        resolution = PEAK_MEMORY_RESOLUTION if self.type == "peakmemory" else 0.0

        def agree(*values: float) -> bool:
            return math.isclose(min(values), max(values), rel_tol=resolution)

        a, b = [pair.a for pair in self.pairs], [pair.b for pair in self.pairs]
        repeats = agree(*a) and agree(*b) if len(a) > 1 else agree(*a, *b)
        if not (self.may_repeat and repeats):
            return None
        return verdicts.direct(statistics.median(a), statistics.median(b), threshold, resolution)


def _plain(text: str) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
    exact = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if exact else text


def skip_baselines(cases: Sequence[Case], patterns: Sequence[str]) -> None:
    """Two commits run the same plain JAX, so its cases get time only if a pattern names them."""
    for case in cases:
        name = case.plain_params().get("implementation", "")
        if case.is_baseline and not case.ending and not any(name in text for text in patterns):
            reason = f"plain JAX, the same in both commits; a -b that names {name} compares it"
            case.ending = Ending("skipped", "both", reason)


def select(benchmarks: Benchmarks) -> Iterator[Case]:
    for name, benchmark in sorted(benchmarks.items()):
        choices = list(itertools.product(*benchmark["params"]))
        for index in benchmarks.benchmark_selection[name] or [None]:
            case = Case(
                name,
                index,
                dict(zip(benchmark["param_names"], choices[index or 0], strict=True)),
                benchmark["type"],
                benchmark["unit"],
                benchmark.get("timeout") or DEFAULT_TIMEOUT_SECONDS,
            )
            if ours := benchmark.get("implementation_platforms"):
                case.is_baseline = case.plain_params().get("implementation") not in (*ours, None)
            if reason := plugin.missing_hardware(benchmark, index or 0):
                case.ending = Ending("skipped", "both", reason)
            elif case.unit == "ratio":
                reason = "a quotient of two times, each of which is compared on its own"
                case.ending = Ending("skipped", "both", reason)
            yield case
