"""Reads asv's result files. One that cannot be trusted is named and left as it is."""

import contextlib
import dataclasses
import datetime
import hashlib
import itertools
import marshal
import pickle
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from asv import util
from asv.benchmarks import Benchmarks
from asv.results import Results

from ...errors import KbenchError
from ...model.cases import Benchmark
from ...model.results import Result
from ...project.config_file import MALFORMED
from ...project.project import Project
from ...project.settings import Settings
from ...system.labels import DIGEST, is_jax
from . import columns, withholding
from .columns import Axes, Date, Params

# The site's filters take these names, in place of `env-KBENCH_DEVICE` and the like.
FILTER_NAMES = {
    "KBENCH_COMPILATION_CACHE": "compilation cache",
    "KBENCH_DEVICE": "device",
    "KBENCH_DEVICE_MODEL": "device model",
    "KBENCH_JAX_EXTRA": "jax extra",
    "KBENCH_SETTINGS": "settings",
    "KBENCH_SHARE": "share of host",
    "KBENCH_TUNING": "tuning",
}
# Among a file's durations while a run has yet to finish its commit.
UNFINISHED = "<unfinished>"
LONGEST_FOLDER_NAME = 255


class Header(msgspec.Struct):
    commit_hash: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{40,64}$")]
    date: Date


class ListedBenchmark(msgspec.Struct):
    """What has to be sound of an entry of benchmarks.json."""

    name: str
    params: Axes
    param_names: list[Any]


def _cleaned(asvs: Results, project: Project) -> dict[str, str]:
    """Returns the variables whose values the file holds and should not, and takes them out."""
    withheld = withholding.withhold(asvs, project)
    msgspec.convert({"commit_hash": asvs.commit_hash, "date": asvs.date}, Header)
    return withheld


def every_result(asvs: Results, project: Project) -> dict[str, dict[Params, Result]]:
    """Returns a file's, by benchmark. It raises one of MALFORMED if it cannot be trusted."""
    _cleaned(asvs, project)
    return {name: columns.read(asvs, name) for name in asvs.get_all_result_keys()}


# What one benchmark has measured, failed or lost in one file, of the cases that the suite has.
Outcomes = Sequence[tuple[Params, Result]]


@dataclasses.dataclass(frozen=True)
class StoredFile:
    """One commit's results on one machine in one environment."""

    commit: str
    milliseconds: float  # The commit's date.
    labels: Mapping[str, str]
    is_unfinished: bool
    outcomes: Mapping[str, Outcomes]  # By benchmark.

    @property
    def date(self) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(self.milliseconds / 1000, datetime.UTC)


@dataclasses.dataclass
class Stored:
    """The sound result files, and a line on each of the others."""

    benchmarks: dict[str, Benchmark]
    files: list[StoredFile] = dataclasses.field(default_factory=list)
    machine_files: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    # By a glob for each damaged result file, the start of its commit's hash.
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)
    # By a glob for each file, the variables whose values it holds and should not.
    withheld: dict[str, list[str]] = dataclasses.field(default_factory=dict)


class _Reader:
    """Reads one file at a time. A long history carries most results over, and each is kept once."""

    def __init__(self, benchmarks: Mapping[str, Benchmark]) -> None:
        self._benchmarks = benchmarks
        self._rows: dict[tuple[str, bytes], Outcomes] = {}
        self._results: dict[bytes, Result] = {}

    def _once(self, result: Result) -> Result:
        return self._results.setdefault(_digest(pickle.dumps(result)), result)

    def _outcomes_of(self, name: str, results: Mapping[Params, Result]) -> Outcomes:
        benchmark = self._benchmarks.get(name)
        if benchmark is None:
            return ()
        known, outcomes = set(itertools.product(*benchmark["params"])), []
        for params, result in results.items():
            if result.number is None and not result.status:
                # Only a `track_` benchmark can have given anything else.
                is_sound = result.is_skipped or benchmark.get("type") == "track"
                _require(is_sound, f"a result of {name} is not a finite number")
            elif params in known:
                outcomes.append((params, self._once(result)))
        return outcomes

    def _row(self, asvs: Results, name: str) -> Outcomes:
        columns.check_times(asvs, name)
        key = name, _digest(marshal.dumps(columns.as_stored(asvs, name), 2))
        if key not in self._rows:
            self._rows[key] = self._outcomes_of(name, columns.read(asvs, name))
        return self._rows[key]

    def file(self, asvs: Results) -> StoredFile:
        rows = {name: self._row(asvs, name) for name in asvs.get_all_result_keys()}
        current = {name: rows[name] for name in sorted(asvs.get_result_keys(self._benchmarks))}
        is_unfinished = UNFINISHED in asvs.duration
        return StoredFile(asvs.commit_hash, asvs.date, _filters(asvs), is_unfinished, current)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _filters(results: Results) -> dict[str, str]:
    labels, filters = {}, {}
    for key, value in results.env_vars.items():
        digested = f"digest of {key.removeprefix(DIGEST)}" if key.startswith(DIGEST) else ""
        labels[FILTER_NAMES.get(key) or digested or f"env-{key}"] = value
    labels |= {"jax" if is_jax(key) else key: value for key, value in results.params.items()}
    for key, value in labels.items():
        text = "" if value is None else str(value)
        too_long = len(f"{key}-{text}".encode()) > LONGEST_FOLDER_NAME
        _require(not too_long, f"its label {key} is too long for the name of a folder")
        # The site puts a filter's name, unlike its values, into the page as HTML.
        filters[re.sub(r"[<>&]", "_", key)] = text
    return filters


def problem(path: Path, error: Exception, settings: Settings) -> str:
    return f"Left out {withholding.file_pattern(path)}: {_cause(error, settings)}"


def finished_commits(folder: Path) -> set[str]:
    """Returns the commits that have results, and no run that was cut short."""
    measured, unfinished = set(), set()
    for path in folder.glob("*/*-*.json"):
        with contextlib.suppress(*MALFORMED):
            results = Results.load(str(path))
            measured.add(results.commit_hash)
            if UNFINISHED in results.duration:
                unfinished.add(results.commit_hash)
    return measured - unfinished


def _read_benchmarks(project: Project) -> dict[str, Benchmark]:
    path = Path(Benchmarks.get_benchmark_file_path(project.asv.results_dir))
    if not path.exists():
        raise KbenchError(f"there are no results in {project.results_dir}; run `kbench run` first")
    try:
        benchmarks = util.load_json(str(path), Benchmarks.api_version)
        for name, listed in msgspec.convert(benchmarks, dict[str, ListedBenchmark]).items():
            is_sound = listed.name == name and len(listed.params) == len(listed.param_names)
            _require(is_sound, f"{name} is malformed")
    except MALFORMED as error:
        raise KbenchError(
            f"{path} is corrupt ({_cause(error, project.settings)}); delete it, and "
            "`asv run --bench just-discover` writes it again"
        ) from None
    return dict(benchmarks)


def _cause(error: Exception, settings: Settings) -> str:
    text = re.sub(r"^Error (parsing JSON in|loading results) file '.*?': ", "", str(error))
    if isinstance(error, OSError):  # Its text has the file's name.
        text = error.strerror or text
    return f"it lacks {text}" if isinstance(error, KeyError) else settings.publishable(text)


def load(project: Project, commits: Collection[str] | None = None) -> Stored:
    """Returns the sound results, of `commits` or of all."""
    stored = Stored(_read_benchmarks(project))
    reader = _Reader(stored.benchmarks)
    for path in sorted(project.results_dir.rglob("*.json")):
        try:
            if path.name == "machine.json":
                _require(isinstance(util.load_json(str(path))["machine"], str), "it has no name")
                stored.machine_files.append(str(path))
            elif path.name != "benchmarks.json":
                withheld = _cleaned(asvs := Results.load(str(path)), project)
                file = reader.file(asvs)
                if commits is None or file.commit in commits:
                    stored.files.append(file)
                if withheld:
                    stored.withheld[withholding.file_pattern(path, withheld)] = [*withheld]
        except MALFORMED as error:
            stored.problems.append(problem(path, error, project.settings))
            if path.name != "machine.json":
                stored.damaged[withholding.file_pattern(path)] = path.name.partition("-")[0]
    return stored
