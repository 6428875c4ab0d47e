"""Writes the engine's results into asv's files.

Each result's record is one more column of statistics, `stats_record`, which asv reads as it is.
So is `stats_cause`, which says why a case failed or, beside a NaN, why it is lost, and
`stats_step_causes`, which says what differs across the step up to a result.
"""

import base64
import itertools
import json
import math
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asv import util
from asv.results import Results
from asv.runner import _combine_profile_data
from asv_runner.statistics import compute_stats

from ...model.cases import Case, cause_in
from ...model.results import Record, Result, Strength, strength
from ...stats.design import t_quantile
from ...system import privacy, safeguards, settings
from . import reading
from .reading import UNFINISHED

STATISTICS = (
    *("ci_99_a", "ci_99_b", "q_25", "q_75", "number", "repeat"),
    *("record", "cause", "step_causes"),
)
COLUMNS = ("result", "params", "version", "started_at", "duration", "samples", "profile")
# The attributes of asv's `Results` that hold what was measured.
CONTENTS = (
    *("_results", "_samples", "_stats", "_benchmark_params", "_benchmark_version"),
    *("_profiles", "_started_at", "_duration"),
)
LONGEST_CAUSE = 200


def _row(results: Results, name: str) -> list[Any]:
    """A benchmark's entry in the file."""
    stats = results._stats[name] or ()
    columns = ([each.get(key) if each else None for each in stats] for key in STATISTICS)
    return [
        *(results._results[name], results._benchmark_params[name]),
        *(results.benchmark_version.get(name), results.started_at.get(name)),
        *(results.duration.get(name), results._samples[name], results._profiles.get(name)),
        *(column if any(x is not None for x in column) else None for column in columns),
    ]


def _write(results: Results, folder: str, rows: Mapping[str, list[Any]]) -> None:
    document = {
        **{key: getattr(results, f"_{key}") for key in ("commit_hash", "env_name", "date")},
        **{key: getattr(results, f"_{key}") for key in ("params", "python", "requirements")},
        "env_vars": results.env_vars,
        "result_columns": [*COLUMNS, *(f"stats_{key}" for key in STATISTICS)],
        "results": rows,
        "durations": {key: x for key, x in results.duration.items() if key.startswith("<")},
        "version": Results.api_version,
    }
    path = Path(folder, results._filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    safeguards.write_text(path, json.dumps(document))


def save(results: Results, folder: str) -> None:
    """asv's own `Results.save` would drop the columns that it does not know."""
    _write(results, folder, {name: _row(results, name) for name in results._results})


def _statistics(result: Result) -> dict[str, Any] | None:
    if result.value is None or result.is_lost:
        return {"cause": privacy.publishable(cause_in(result.cause))[:LONGEST_CAUSE] or "unknown"}
    if not (result.samples and result.record):
        return None
    samples, record = result.samples, result.record
    stats = compute_stats(samples, result.calls)[1]
    if record.is_paired and record.freedom:
        reach = math.exp(min(t_quantile(record.freedom, 0.005) * record.error, 5))
        stats |= {"ci_99_a": result.value / reach, "ci_99_b": result.value * reach}
    if math.isinf(stats["ci_99_a"]):  # One sample.
        stats |= {"ci_99_a": result.value, "ci_99_b": result.value}
    stats = {key: util.truncate_float_list(x) for key, x in stats.items()}
    if result.causes is not None:
        stats["step_causes"] = list(map(vars, result.causes))
    return stats | {"record": record.stored()}


class ResultFile:
    """One commit's results on one machine in one environment."""

    def __init__(self, folder: str, machine: Mapping[str, Any], env: Any, commit: str) -> None:
        self._folder = folder
        params = {**machine, "python": env.python, **env.requirements}
        labels = settings.without_secret_values(env.env_vars)
        self.results = Results(params, env.requirements, commit, None, env.python, env.name, labels)
        self.exists, self.problem = False, ""
        self._damaged: Path | None = None
        self._misnamed: Path | None = None
        # Every family saves the file of every commit, so only what it changed is laid out anew.
        self._rows: dict[str, list[Any]] = {}
        if commit:
            self._open(Path(folder, self.results._filename))

    def _open(self, path: Path) -> None:
        """An earlier release may have put into the file's name a value that is now withheld."""
        others = path.parent.glob(f"{self.results.commit_hash[:8]}-*.json")
        for candidate in [path] if path.exists() else sorted(others):
            try:
                stored = reading.checked(candidate)
            except reading.MALFORMED as error:
                if candidate == path:
                    self._damaged, self.problem = path, reading.problem(path, error)
                continue
            if candidate == path or stored.env_name == self.results.env_name:
                vars(self.results).update({name: getattr(stored, name) for name in CONTENTS})
                self.exists, self._misnamed = True, None if candidate == path else candidate
                return

    def _has_version_of(self, case: Case) -> bool:
        version = self.results.benchmark_version.get(case.benchmark)
        return case.benchmark in self.results._results and version in (None, case.about["version"])

    def _columns(self, name: str, params: list[list[str]]) -> list[list[Any]]:
        """Returns a stored benchmark's values, samples and statistics, for those parameters."""
        getters = self.results.get_result_samples, self.results.get_result_stats
        return [reading.values(self.results, name, params), *(get(name, params) for get in getters)]

    def _stored(self, name: str, params: list[list[str]]) -> list[Result]:
        return [
            Result(value, samples, (stats or {}).get("number", 1), Record.of(stats))
            for value, samples, stats in zip(*self._columns(name, params), strict=True)
        ]

    def get(self, case: Case) -> Result | None:
        """None if it was skipped, or never run."""
        if not self._has_version_of(case):
            return None
        (result,) = self._stored(case.benchmark, [[value] for value in case.params.values()])
        return None if result.is_skipped else result

    def of_another_version(self, case: Case) -> Result | None:
        """Returns the strongest result that today's version of the benchmark would replace."""
        name = case.benchmark
        if name not in self.results._results or self._has_version_of(case):
            return None
        best = max(self._stored(name, self.results.get_result_params(name)), key=strength)
        return best if strength(best) else None

    def has_better_than(self, case: Case, result: Result) -> bool:
        stored = self.get(case) or self.of_another_version(case)
        return stored is not None and strength(stored) > strength(result)

    def _axes(self, case: Case) -> list[list[str]]:
        """Returns today's parameters, and then any others that the file has results for."""
        today = case.about["params"]
        stored = (
            self.results.get_result_params(case.benchmark) if self._has_version_of(case) else []
        )
        if len(stored) != len(today):
            return today
        return [list(dict.fromkeys([*new, *old])) for new, old in zip(today, stored, strict=True)]

    def put(self, case: Case, result: Result, started_at: int, seconds: float) -> None:
        name, results, axes = case.benchmark, self.results, self._axes(case)
        cases = list(itertools.product(*axes))
        if self._has_version_of(case):
            columns = self._columns(name, axes)
        else:
            columns = [[empty] * len(cases) for empty in (math.nan, None, None)]
        self._rows.pop(name, None)
        samples = util.truncate_float_list(result.samples, 7) if case.is_noisy else result.samples
        index = cases.index(tuple(case.params.values()))
        for column, new in zip(columns, (result.value, samples, _statistics(result)), strict=True):
            column[index] = new
        results._results[name] = columns[0]
        results._samples[name], results._stats[name] = (x if any(x) else None for x in columns[1:])
        results._benchmark_params[name] = axes
        results.benchmark_version[name] = case.about["version"]
        if results.started_at.get(name) != started_at:
            results.started_at[name], results.duration[name] = started_at, 0.0
            results._profiles.pop(name, None)
            results.errcode[name], results.stderr[name] = 0, ""
        results.duration[name] = round(results.duration[name] + seconds, 4)
        if result.value is None:
            timed_out = re.search(r"the process timed out$", result.cause)
            results.errcode[name] = util.TIMEOUT_RETCODE if timed_out else 1
        if result.profile:
            earlier = results.get_profile(name) if results.has_profile(name) else None
            combined = _combine_profile_data([earlier, result.profile])
            results._profiles[name] = base64.b64encode(zlib.compress(combined)).decode("ascii")

    @property
    def is_unfinished(self) -> bool:
        return UNFINISHED in self.results.duration

    @property
    def is_all_quick(self) -> bool:
        names = self.results._results
        every = (self._stored(name, self.results.get_result_params(name)) for name in names)
        return all(strength(x) <= Strength.QUICK for x in itertools.chain.from_iterable(every))

    def save(self, date: int, finished: bool) -> None:
        self.results._date = date
        self.results.duration[UNFINISHED] = 0
        if finished:
            del self.results.duration[UNFINISHED]
        names = self.results._results.keys()
        self._rows |= {name: _row(self.results, name) for name in names - self._rows.keys()}
        if self._damaged:  # Some of it may yet be read by hand.
            self._damaged.replace(self._damaged.with_suffix(".damaged"))
        _write(self.results, self._folder, {name: self._rows[name] for name in names})
        if self._misnamed:
            self._misnamed.unlink()
        self._damaged = self._misnamed = None
