"""What is measured: a case is one benchmark with one choice of parameters."""

import ast
import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, cast

# Whatever their type, series in these units do not repeat exactly.
NOISY_UNITS = ("seconds", "ratio")
DEFAULT_TIMEOUT_SECONDS = 300
# What a series measures, in the order in which changes are reported.
KINDS = RUN_TIME, COMPILE_TIME, MEMORY, COUNT = "run time", "compile time", "memory", "count"


# In a benchmark's text: the ways to the commit's checkout, and to its hash.
OF_THE_COMMIT = re.compile(r"ASV_(ENV_DIR|COMMIT|BUILD_)|sys\.(exec_)?prefix")

# A benchmark's attributes, as asv lists them.
Benchmark = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class CaseKey:
    """Names a case to a worker, which has the suite and so needs no more."""

    benchmark: str
    index: int

    @property
    def method(self) -> str:
        return self.benchmark.rpartition(".")[2]


def case_name(benchmark: str, params: Iterable[str]) -> str:
    """As asv names a case, and matches -b against it."""
    return f"{benchmark}({joined})" if (joined := ", ".join(params)) else benchmark


def is_noisy(benchmark: Mapping[str, Any]) -> bool:
    return benchmark["type"] in ("time", "peakmemory") or benchmark["unit"] in NOISY_UNITS


def is_quotient(benchmark: Mapping[str, Any]) -> bool:
    """A released list of benchmarks may lack the attribute, and then the name says so."""
    is_a_kernels = "implementation_platforms" in benchmark
    is_so_named = is_a_kernels and benchmark["name"].endswith(".track_ratio_to_baseline")
    return "quotient" in benchmark or is_so_named


def is_baseline(benchmark: Mapping[str, Any], implementation: str | None) -> bool:
    ours = benchmark.get("implementation_platforms")
    return ours is not None and implementation not in (*ours, None)


@dataclasses.dataclass(frozen=True)
class Case:
    benchmark: str
    index: int = 0  # Among the combinations of the parameters.
    # asv's text for each parameter's value, by the parameter's name.
    params: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    # The benchmark's attributes, as asv lists them.
    about: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    is_named: bool = dataclasses.field(
        default=False, compare=False
    )  # In full, so it runs if large.

    @classmethod
    def all_of(cls, benchmark: Mapping[str, Any]) -> list["Case"]:
        """Returns a case for each combination of a benchmark's parameters, in asv's order."""
        name, param_names = benchmark["name"], benchmark["param_names"]
        return [
            cls(name, index, dict(zip(param_names, values, strict=True)), benchmark)
            for index, values in enumerate(itertools.product(*benchmark["params"]))
        ]

    @property
    def key(self) -> CaseKey:
        return CaseKey(self.benchmark, self.index)

    @property
    def is_adapted(self) -> bool:
        """Whether it was written for google_benchmark or for pytest-benchmark."""
        return "adapter" in self.about

    @property
    def name(self) -> str:
        return case_name(self.benchmark, self.params.values())

    @property
    def unit(self) -> str:
        return str(self.about["unit"])

    @property
    def is_timed(self) -> bool:
        return bool(self.about["type"] == "time")

    @property
    def kind(self) -> str:
        if self.unit != "seconds":
            return MEMORY if self.unit == "bytes" else COUNT
        is_setup = re.search("compile|lower|import", self.benchmark.rpartition(".")[2])
        return COMPILE_TIME if is_setup else RUN_TIME

    @property
    def is_noisy(self) -> bool:
        return is_noisy(self.about)

    @property
    def timeout(self) -> float:
        return self.about.get("timeout") or DEFAULT_TIMEOUT_SECONDS

    @property
    def reads_its_commit(self) -> bool:
        """It may look at the checkout, so commits with one build can still differ in it."""
        return bool(self.about.get("reads_its_commit"))

    @property
    def harness(self) -> Mapping[str, Any]:
        """What kbench.harness tells the engine of a series. Empty for an ordinary asv class."""
        return cast(Mapping[str, Any], self.about.get("harness", {}))

    @property
    def owner(self) -> str:
        """The class, or for a function the module, that its benchmark belongs to."""
        return self.benchmark.rpartition(".")[0]

    @property
    def family(self) -> tuple[str, ...]:
        """The cases of a family are measured together, and may share a process."""
        if not self.harness:
            return (self.name,)
        apart = (
            value for name, value in self.params.items() if name not in self.harness["shared_axes"]
        )
        return self.owner, *apart

    @property
    def is_a_peak(self) -> bool:
        """A peak cannot be reset, so it needs a process of its own."""
        return self.about["type"] == "peakmemory" or bool(self.about.get("is_a_peak"))

    @property
    def can_join_a_batch(self) -> bool:
        return bool(self.harness) and not (self.is_a_peak or self.harness.get("own_process"))

    @property
    def is_baseline(self) -> bool:
        return is_baseline(self.about, self.plain_params().get("implementation"))

    @property
    def is_compiled(self) -> bool:
        """Whether it is a call of the project's whose lowered program the harness can give."""
        return bool(self.harness.get("compiled")) and not self.is_baseline

    def missing_hardware(self, platform: str) -> str | None:
        if self.about.get("accelerator_only") and platform == "cpu":
            return "needs a GPU or a TPU"
        implementation = self.plain_params().get("implementation")
        needed = self.about.get("implementation_platforms", {}).get(implementation)
        if needed not in (None, platform):
            return f"{implementation} runs on a {needed}, and this is a {platform}"
        return None

    def operands(self, benchmarks: Mapping[str, Any], platform: str) -> tuple["Case", ...]:
        """For a series that is a quotient, the two cases that it divides."""
        if not (quotient := self.about.get("quotient")):
            return ()
        series = quotient["of" if platform == "cpu" else "on_device"]
        times = Case.all_of(benchmarks[f"{self.family[0]}.{series}"])
        wanted = self.params, {**self.params, **quotient["over"]}
        both = (next(case for case in times if case.params == params) for params in wanted)
        return tuple(dataclasses.replace(case, is_named=self.is_named) for case in both)

    def plain_params(self) -> dict[str, Any]:
        return {name: plain(text) for name, text in self.params.items()}


def families(cases: Iterable[Case]) -> list[list[Case]]:
    by_family: dict[tuple[str, ...], list[Case]] = {}
    for case in cases:
        by_family.setdefault(case.family, []).append(case)
    return list(by_family.values())


def plain(text: str) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
    exact = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if exact else text
