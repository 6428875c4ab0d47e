"""A result as the columns of asv's files hold it. msgspec checks them as it reads them.

Beside asv's own statistics there are three more, which asv keeps as they are: `stats_record`,
`stats_cause`, which says why a case failed or, beside a NaN, why it is lost, and
`stats_step_causes`, which says what differs across the step to a result.
"""

import dataclasses
import itertools
import math
from typing import Annotated, Any, TypeVar

import msgspec
from asv import util
from asv.results import Results
from asv_runner.statistics import compute_stats

from ...errors import abridged, cause_in
from ...model.causes import Cause, as_json
from ...model.results import NO_BUILD, Record, Result, Spread
from ...model.worded_causes import Worded
from ...project.settings import Settings
from ...stats.design import t_quantile

LATEST_DATE = 253_402_214_400_000  # The last day that Python's datetime can hold, in milliseconds.
LONGEST_CAUSE = 400
# Most records need no room for these.
OMITTED_IF_EMPTY = ("quick", "suite", "edition", "bridges", "shared_for")

Date = Annotated[float, msgspec.Meta(ge=0, le=LATEST_DATE)]
Axes = list[list[str]]  # For each parameter, the repr of each of its values.
Params = tuple[str, ...]
Form = TypeVar("Form")


class StoredCause(msgspec.Struct):
    kind: str
    text: str
    facts: dict[str, Any] | None = None  # Formats 2 and 3 have only the text.

    def as_cause(self) -> Cause:
        forms = {form.__name__: form for form in Cause.__subclasses__()}
        if self.facts and self.facts.get("form") in forms:
            return msgspec.convert(self.facts, forms[self.facts["form"]])
        return Worded(self.kind, self.text)


class Statistics(msgspec.Struct):
    ci_99_a: int | float | None = None
    ci_99_b: int | float | None = None
    q_25: int | float | None = None
    q_75: int | float | None = None
    number: int | None = None
    repeat: int | None = None
    record: Record | None = None
    cause: str = ""
    step_causes: list[StoredCause] | None = None


class Times(msgspec.Struct):
    started_at: Date | None
    duration: float | None


class Row(msgspec.Struct):
    """One benchmark in one file. Each list has an entry for each combination of the parameters."""

    params: Axes
    result: list[Any] | None
    samples: list[list[bool | int | float] | None] | None
    stats: list[Statistics | None] | None
    version: str | None
    has_run: bool

    def __post_init__(self) -> None:
        count = math.prod(map(len, self.params))
        for name in ("result", "samples", "stats"):
            column = getattr(self, name)
            if column is not None and len(column) != count:
                raise ValueError(f"`{name}` needs {count} entries")

    def _result(self, value: Any, samples: list[Any] | None, stats: Statistics | None) -> Result:
        stats = stats or Statistics()
        spread = Spread(stats.q_25, stats.q_75, stats.ci_99_a, stats.ci_99_b, stats.repeat)
        causes = stats.step_causes
        # Before causes were stored, only a duration told that a benchmark had run.
        never_ran = stats.cause.startswith(NO_BUILD) or not self.has_run
        return Result(
            value,
            samples,
            calls=stats.number or 1,
            record=stats.record,
            cause=stats.cause,
            is_lost=bool(stats.cause) and isinstance(value, float) and math.isnan(value),
            causes=None if causes is None else [cause.as_cause() for cause in causes],
            spread=None if spread == NO_SPREAD else spread,
            version=self.version,
            is_unbuilt=value is None and never_ran,
        )

    def results(self) -> dict[Params, Result]:
        cases = list(itertools.product(*self.params))
        columns = (
            column or [None] * len(cases) for column in (self.result, self.samples, self.stats)
        )
        return dict(zip(cases, map(self._result, *columns), strict=True))


NO_SPREAD = Spread()


def as_stored(results: Results, name: str) -> dict[str, Any]:
    """Returns one benchmark's row, unchecked. Commits that share its results have equal ones."""
    return {
        "params": results._benchmark_params[name],
        "result": results._results[name],
        "samples": results._samples[name],
        "stats": results._stats[name],
        "version": results.benchmark_version[name],
        "has_run": results.duration.get(name) is not None,
    }


def _checked(name: str, values: dict[str, Any], form: type[Form]) -> Form:
    try:
        return msgspec.convert(values, form)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} is malformed: {error}") from None


def check_times(results: Results, name: str) -> None:
    times = {"started_at": results.started_at[name], "duration": results.duration.get(name)}
    _checked(name, times, Times)


def read(results: Results, name: str) -> dict[Params, Result]:
    """Returns one benchmark's results. It raises ValueError if they have the wrong form."""
    check_times(results, name)
    return _checked(name, as_stored(results, name), Row).results()


def stored_record(record: Record) -> dict[str, Any]:
    stored = {}
    for name, value in dataclasses.asdict(record).items():
        if value or name not in OMITTED_IF_EMPTY:
            stored[name] = float(f"{value:.5g}") if isinstance(value, float) else value
    return stored


def statistics_of(result: Result, settings: Settings) -> dict[str, Any] | None:
    """Returns what is stored of a result beside its value and its samples."""
    if result.value is None or result.is_lost:
        cause = abridged(settings.publishable(cause_in(result.cause)), LONGEST_CAUSE)
        return {"cause": cause or "unknown"}
    if not (result.samples and result.record):
        return None
    record = result.record
    _, stats = compute_stats(result.samples, result.calls)
    if record.is_paired and record.freedom:
        reach = math.exp(min(t_quantile(record.freedom, 0.005) * record.error, 5))
        stats |= {"ci_99_a": result.value / reach, "ci_99_b": result.value * reach}
    if math.isinf(stats["ci_99_a"]):  # One sample.
        stats |= {"ci_99_a": result.value, "ci_99_b": result.value}
    stored = {key: util.truncate_float_list(value) for key, value in stats.items()}
    if result.causes is not None:
        stored["step_causes"] = [
            as_json(cause) | {"facts": msgspec.to_builtins(cause)} for cause in result.causes
        ]
    return stored | {"record": stored_record(record)}
