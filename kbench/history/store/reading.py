"""Reads asv's result files. One that cannot be trusted is named and left as it is."""

import contextlib
import dataclasses
import datetime
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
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


@dataclasses.dataclass(frozen=True)
class StoredFile:
    """One commit's results on one machine in one environment."""

    asvs: Results  # asv's object for the file, which has its commit and its labels.
    results: Mapping[str, Mapping[Params, Result]]  # By benchmark.
    withheld: Mapping[str, str]  # The variables whose values it holds and should not.

    @classmethod
    def of(cls, asvs: Results, project: Project) -> "StoredFile":
        """It raises one of MALFORMED for a file that cannot be trusted."""
        withheld = withholding.withhold(asvs, project)
        msgspec.convert({"commit_hash": asvs.commit_hash, "date": asvs.date}, Header)
        results = {name: columns.read(asvs, name) for name in asvs.get_all_result_keys()}
        return cls(asvs, results, withheld)

    @classmethod
    def at(cls, path: Path, project: Project) -> "StoredFile":
        return cls.of(Results.load(str(path)), project)

    @property
    def commit(self) -> str:
        return str(self.asvs.commit_hash)

    @property
    def date(self) -> datetime.datetime:
        """Of its commit."""
        return datetime.datetime.fromtimestamp(self.asvs.date / 1000, datetime.UTC)

    @property
    def is_unfinished(self) -> bool:
        return UNFINISHED in self.asvs.duration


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

    def cases(self, file: StoredFile) -> Iterator[tuple[str, Params, Result]]:
        """Yields what a file has measured, failed or lost, of the cases that the suite has."""
        for name in sorted(file.asvs.get_result_keys(self.benchmarks)):
            known = set(itertools.product(*self.benchmarks[name]["params"]))
            for params, result in file.results[name].items():
                if params in known and (result.status or result.number is not None):
                    yield name, params, result


def _require_numbers(file: StoredFile, benchmarks: Mapping[str, Benchmark]) -> None:
    """Only a `track_` benchmark can have given anything else."""
    for name in file.results.keys() & benchmarks.keys():
        for result in file.results[name].values():
            is_sound = result.number is not None or result.value is None or result.is_skipped
            if not (is_sound or benchmarks[name].get("type") == "track"):
                raise ValueError(f"a result of {name} is not a finite number")


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _name_filters(results: Results) -> None:
    labels = {}
    for key, value in results.env_vars.items():
        digested = f"digest of {key.removeprefix(DIGEST)}" if key.startswith(DIGEST) else ""
        labels[FILTER_NAMES.get(key) or digested or f"env-{key}"] = value
    labels |= {"jax" if is_jax(key) else key: value for key, value in results.params.items()}
    results.env_vars.clear()
    results.params.clear()
    for key, value in labels.items():
        text = "" if value is None else str(value)
        too_long = len(f"{key}-{text}".encode()) > LONGEST_FOLDER_NAME
        _require(not too_long, f"its label {key} is too long for the name of a folder")
        # The site puts a filter's name, unlike its values, into the page as HTML.
        results.params[re.sub(r"[<>&]", "_", key)] = text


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
    for path in sorted(project.results_dir.rglob("*.json")):
        try:
            if path.name == "machine.json":
                _require(isinstance(util.load_json(str(path))["machine"], str), "it has no name")
                stored.machine_files.append(str(path))
            elif path.name != "benchmarks.json":
                file = StoredFile.at(path, project)
                _require_numbers(file, stored.benchmarks)
                _name_filters(file.asvs)
                if commits is None or file.commit in commits:
                    stored.files.append(file)
                if file.withheld:
                    stored.withheld[withholding.file_pattern(path, file.withheld)] = [
                        *file.withheld
                    ]
        except MALFORMED as error:
            stored.problems.append(problem(path, error, project.settings))
            if path.name != "machine.json":
                stored.damaged[withholding.file_pattern(path)] = path.name.partition("-")[0]
    return stored
