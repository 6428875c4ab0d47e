"""Writes results into asv's files."""

import base64
import itertools
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asv import util
from asv.environment import Environment as AsvEnvironment
from asv.results import Results
from asv.runner import _combine_profile_data

from ...model.cases import Case
from ...model.results import Result, Strength, strength
from ...project.config_file import MALFORMED
from ...project.project import Project
from ...system import safeguards
from ...system.labels import without_secret_values
from . import columns, reading
from .columns import Axes, Params
from .reading import UNFINISHED, every_result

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


def _row(results: Results, name: str) -> list[Any]:
    """Returns a benchmark's entry in the file."""
    stats = results._stats[name] or ()
    columns = (
        [of_a_case.get(key) if of_a_case else None for of_a_case in stats] for key in STATISTICS
    )
    return [
        *(results._results[name], results._benchmark_params[name]),
        *(results.benchmark_version.get(name), results.started_at.get(name)),
        *(results.duration.get(name), results._samples[name], results._profiles.get(name)),
        *(column if any(cell is not None for cell in column) else None for column in columns),
    ]


def _write(results: Results, folder: Path, rows: Mapping[str, list[Any]]) -> None:
    document = {
        **{key: getattr(results, f"_{key}") for key in ("commit_hash", "env_name", "date")},
        **{key: getattr(results, f"_{key}") for key in ("params", "python", "requirements")},
        "env_vars": results.env_vars,
        "result_columns": [*COLUMNS, *(f"stats_{key}" for key in STATISTICS)],
        "results": rows,
        "durations": {
            key: seconds for key, seconds in results.duration.items() if key.startswith("<")
        },
        "version": Results.api_version,
    }
    path = Path(folder, results._filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    safeguards.write_text(path, json.dumps(document))


def save(results: Results, folder: Path) -> None:
    """asv's own `Results.save` would drop the columns that it does not know."""
    _write(results, folder, {name: _row(results, name) for name in results._results})


class ResultFile:
    """One commit's results on one machine in one environment."""

    def __init__(
        self, project: Project, machine: Mapping[str, Any], env: AsvEnvironment, commit: str
    ) -> None:
        self._project = project
        params = {**machine, "python": env.python, **env.requirements}
        labels = without_secret_values(env.env_vars)
        self.results = Results(params, env.requirements, commit, None, env.python, env.name, labels)
        self.exists, self.problem = False, ""
        self._damaged: Path | None = None
        self._misnamed: Path | None = None
        # Every family saves the file of every commit, so only what it changed is laid out anew.
        self._rows: dict[str, list[Any]] = {}
        self._read: dict[str, dict[Params, Result]] = {}
        if commit:
            self._open(project.results_dir / self.results._filename)

    def _open(self, path: Path) -> None:
        """An earlier release may have put into the file's name a value that is now withheld."""
        others = path.parent.glob(f"{self.results.commit_hash[:8]}-*.json")
        for candidate in [path] if path.exists() else sorted(others):
            try:
                every_result(stored := Results.load(str(candidate)), self._project)
            except MALFORMED as error:
                if candidate == path:
                    self._damaged, self.problem = (
                        path,
                        reading.problem(path, error, self._project.settings),
                    )
                continue
            if candidate == path or stored.env_name == self.results.env_name:
                vars(self.results).update({name: getattr(stored, name) for name in CONTENTS})
                self.exists, self._misnamed = True, None if candidate == path else candidate
                return

    def _has_version_of(self, case: Case) -> bool:
        version = self.results.benchmark_version.get(case.benchmark)
        return case.benchmark in self.results._results and version in (None, case.about["version"])

    def _columns(self, name: str, axes: Axes) -> list[list[Any]]:
        """Returns a stored benchmark's values, samples and statistics, for those parameters."""
        stored = self._stored(name)  # asv would take a case that the file lacks for a failure.
        values = [
            stored[case].value if case in stored else math.nan for case in itertools.product(*axes)
        ]
        samples = self.results.get_result_samples(name, axes)
        return [values, samples, self.results.get_result_stats(name, axes)]

    def _stored(self, name: str) -> dict[Params, Result]:
        if name not in self._read:
            self._read[name] = columns.read(self.results, name)
        return self._read[name]

    def get(self, case: Case) -> Result | None:
        """Returns the case's result, or None if it was skipped or never run."""
        if not self._has_version_of(case):
            return None
        result = self._stored(case.benchmark).get(tuple(case.params.values()))
        return None if result is None or result.is_skipped else result

    def of_another_version(self, case: Case) -> Result | None:
        """Returns the strongest result that today's version of the benchmark would replace."""
        name = case.benchmark
        if name not in self.results._results or self._has_version_of(case):
            return None
        best = max(self._stored(name).values(), key=strength)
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
            return list(today)
        return [list(dict.fromkeys([*new, *old])) for new, old in zip(today, stored, strict=True)]

    def put(self, case: Case, result: Result, started_at: int, seconds: float) -> None:
        self._put_columns(case, result)
        name, results = case.benchmark, self.results
        if results.started_at.get(name) != started_at:  # It is this run's first case of it.
            results.started_at[name], results.duration[name] = started_at, 0.0
            results._profiles.pop(name, None)
        results.duration[name] = round(results.duration[name] + seconds, 4)
        if result.profile:
            earlier = results.get_profile(name) if results.has_profile(name) else None
            combined = _combine_profile_data([earlier, result.profile])
            results._profiles[name] = base64.b64encode(zlib.compress(combined)).decode("ascii")
        self._rows.pop(name, None)
        self._read.pop(name, None)

    def _put_columns(self, case: Case, result: Result) -> None:
        name, axes = case.benchmark, self._axes(case)
        cases = list(itertools.product(*axes))
        empty_columns: list[list[Any]] = [[empty] * len(cases) for empty in (math.nan, None, None)]
        values, samples, stats = empty_columns
        if self._has_version_of(case):
            values, samples, stats = self._columns(name, axes)
        index = cases.index(tuple(case.params.values()))
        values[index] = result.value
        samples[index] = (
            util.truncate_float_list(result.samples, 7) if case.is_noisy else result.samples
        )
        stats[index] = columns.statistics_of(result, self._project.settings)

        self.results._results[name] = values
        self.results._samples[name] = samples if any(samples) else None
        self.results._stats[name] = stats if any(stats) else None
        self.results._benchmark_params[name] = axes
        self.results.benchmark_version[name] = case.about["version"]

    @property
    def is_unfinished(self) -> bool:
        return UNFINISHED in self.results.duration

    @property
    def is_all_quick(self) -> bool:
        every = (result for name in self.results._results for result in self._stored(name).values())
        return all(strength(result) <= Strength.QUICK for result in every)

    def save(self, date: int, finished: bool) -> None:
        self.results._date = date
        self.results.duration[UNFINISHED] = 0
        if finished:
            del self.results.duration[UNFINISHED]
        names = self.results._results.keys()
        self._rows |= {name: _row(self.results, name) for name in names - self._rows.keys()}
        if self._damaged:  # Some of it may yet be read by hand.
            self._damaged.replace(self._damaged.with_suffix(".damaged"))
        _write(self.results, self._project.results_dir, {name: self._rows[name] for name in names})
        if self._misnamed:
            self._misnamed.unlink()
        self._damaged = self._misnamed = None
