"""Reads asv's result files. One that cannot be trusted is named and left as it is."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.config import Config
from asv.results import Results

from ...errors import KbenchError
from ...model.results import NO_BUILD, Cause, Record
from ...system import privacy
from ...system.settings import DIGEST, is_jax
from . import withholding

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
LATEST_DATE = 253_402_214_400_000  # The last day that Python's datetime can hold, in milliseconds.
# What a file of the wrong form makes asv's reader, or the checks here, raise.
MALFORMED = (
    util.UserError,
    OSError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
)

Benchmark = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class StoredCase:
    """What a result file has for one case."""

    benchmark: str
    params: tuple[str, ...]  # As asv stores them: each is a repr.
    value: float | None
    stats: dict[str, Any]
    status: str = ""  # Of one with no value: failed, lost or unbuilt.
    varies: bool = False  # Its samples are not all equal.

    @property
    def cause(self) -> str:
        return self.stats.get("cause", "")

    @property
    def step_causes(self) -> list[Cause] | None:
        stored = self.stats.get("step_causes")
        return None if stored is None else [Cause(**each) for each in stored]

    @functools.cached_property
    def record(self) -> Record | None:
        return Record.of(self.stats)

    def bridges(self) -> Iterator[tuple[str, "StoredCase"]]:
        """Yields each commit across a break that this result's run measured, and what it read."""
        if not self.record:
            return
        for bridge in self.record.bridges:
            stats = {"record": self.record.across(bridge).stored()}
            yield bridge.commit, StoredCase(self.benchmark, self.params, bridge.value, stats)


@dataclasses.dataclass
class Stored:
    """The sound result files, and a line on each of the others."""

    benchmarks: dict[str, Benchmark]
    results: list[Results] = dataclasses.field(default_factory=list)
    machine_files: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    # By a glob for each damaged result file, the start of its commit's hash.
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)
    # By a glob for each file, the variables whose values it holds and should not.
    withheld: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def measured(self) -> list[tuple[Results, list[StoredCase]]]:
        """Each file with what was measured, failed or is lost, of the cases that the suite has."""
        return [(each, list(self._cases(each))) for each in self.results]

    def _cases(self, results: Results) -> Iterator[StoredCase]:
        for name in sorted(results.get_result_keys(self.benchmarks)):
            stored, current = results.get_result_params(name), self.benchmarks[name]["params"]
            known = set(itertools.product(*current))
            for params, value, stats, samples in zip(
                itertools.product(*stored),
                results.get_result_value(name, stored),
                results.get_result_stats(name, stored),
                results.get_result_samples(name, stored),
                strict=True,
            ):
                if params not in known:
                    continue
                cause = (stats or {}).get("cause", "")
                if value is None:
                    # Before causes were stored, only a duration told that a benchmark had run.
                    unbuilt = cause.startswith(NO_BUILD) or results.duration.get(name) is None
                    yield StoredCase(
                        name, params, None, stats or {}, "unbuilt" if unbuilt else "failed"
                    )
                elif not math.isnan(value):
                    varies = len(set(samples or ())) > 1
                    yield StoredCase(name, params, value, stats or {}, varies=varies)
                elif cause:
                    yield StoredCase(name, params, None, stats, "lost")


def values(results: Results, name: str, params: list[list[str]]) -> list[Any]:
    """For these parameters. asv would take one that is newer than the file for a failure."""
    stored = set(itertools.product(*results.get_result_params(name)))
    pairs = zip(itertools.product(*params), results.get_result_value(name, params), strict=True)
    return [value if case in stored else math.nan for case, value in pairs]


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_axes(params: Any) -> bool:
    return isinstance(params, list) and all(
        isinstance(axis, list) and all(isinstance(value, str) for value in axis) for axis in params
    )


def _check_benchmark(results: Results, name: str) -> None:
    params, row = results.get_result_params(name), results._results[name]
    _require(_is_axes(params), f"the parameters of {name} are not lists of text")
    count = math.prod(map(len, params))
    if row is not None:
        _require(isinstance(row, list) and len(row) == count, f"{name} needs {count} results")
        for value in row:
            finite = value is None or (_is_number(value) and not math.isinf(value))
            _require(finite, f"a result of {name} is not a finite number")
    samples = results._samples[name]
    _require(samples is None or len(samples) == count, f"{name} needs {count} lists of samples")
    for own in filter(None, samples or ()):
        _require(all(map(_is_number, own)), f"a sample of {name} is not a number")
    stats = results._stats[name]
    _require(stats is None or len(stats) == count, f"{name} needs {count} statistics")
    for key, value in (item for each in stats or () for item in each.items()):
        if key == "cause":
            _require(isinstance(value, str), f"a cause of {name} is not text")
        elif key == "step_causes":
            texts = (text for each in value for text in vars(Cause(**each)).values())
            _require(all(isinstance(x, str) for x in texts), f"a cause of {name} is not text")
        elif key != "record":
            _require(_is_number(value), f"a statistic of {name} is not a number")
    for record in filter(None, map(Record.of, stats or ())):
        _require(record.is_sound, f"a record of {name} is malformed")
    version = results.benchmark_version[name]
    _require(version is None or isinstance(version, str), f"the version of {name} is not text")
    started = results.started_at[name]
    _require(started is None or 0 <= started <= LATEST_DATE, f"{name} has no valid start time")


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


def checked(path: Path) -> Results:
    """Returns a file's results. It raises one of MALFORMED if they cannot be trusted."""
    results = Results.load(str(path))
    _require(re.fullmatch(r"[0-9a-f]{40,64}", results.commit_hash), "it names no commit")
    _require(_is_number(results.date) and 0 <= results.date <= LATEST_DATE, "it has no valid date")
    for name in results.get_all_result_keys():
        _check_benchmark(results, name)
    return results


def problem(path: Path, error: Exception) -> str:
    return f"Left out {withholding.file_pattern(path)}: {_cause(error)}"


def finished_commits(folder: str) -> set[str]:
    """Returns the commits that have results, and no run that was cut short."""
    measured, unfinished = set(), set()
    for path in Path(folder).glob("*/*-*.json"):
        with contextlib.suppress(*MALFORMED):
            results = Results.load(str(path))
            measured.add(results.commit_hash)
            if UNFINISHED in results.duration:
                unfinished.add(results.commit_hash)
    return measured - unfinished


def _read_benchmarks(conf: Config) -> dict[str, Benchmark]:
    path = Path(Benchmarks.get_benchmark_file_path(conf.results_dir))
    if not path.exists():
        raise KbenchError(f"there are no results in {conf.results_dir}; run `kbench run` first")
    try:
        benchmarks = util.load_json(str(path), Benchmarks.api_version)
        for name, benchmark in benchmarks.items():
            axes = benchmark["params"]
            sound = _is_axes(axes) and len(axes) == len(benchmark["param_names"])
            _require(sound and benchmark["name"] == name, f"{name} is malformed")
    except MALFORMED as error:
        raise KbenchError(
            f"{path} is corrupt ({_cause(error)}); delete it, and `asv run --bench just-discover` "
            "writes it again"
        ) from None
    return benchmarks


def _cause(error: Exception) -> str:
    text = re.sub(r"^Error (parsing JSON in|loading results) file '.*?': ", "", str(error))
    if isinstance(error, OSError):  # Its text has the file's name.
        text = error.strerror or text
    return f"it lacks {text}" if isinstance(error, KeyError) else privacy.publishable(text)


def load(conf: Config, commits: Collection[str] | None = None) -> Stored:
    """The sound results, of `commits` or of all."""
    stored = Stored(_read_benchmarks(conf))
    root = Path(conf.results_dir)
    for path in sorted(root.rglob("*.json")):
        try:
            if path.name == "machine.json":
                _require(isinstance(util.load_json(str(path))["machine"], str), "it has no name")
                stored.machine_files.append(str(path))
            elif path.name != "benchmarks.json":
                results = checked(path)
                _name_filters(results)
                if commits is None or results.commit_hash in commits:
                    stored.results.append(results)
                if withheld := getattr(results, "withheld", None):
                    stored.withheld[withholding.file_pattern(path, withheld)] = list(withheld)
        except MALFORMED as error:
            stored.problems.append(problem(path, error))
            if path.name != "machine.json":
                stored.damaged[withholding.file_pattern(path)] = path.name.partition("-")[0]
    return stored


def are_unlabelled(conf: Config) -> bool:
    """Whether the history is plain asv's, whose results name no device."""
    paths = sorted(Path(conf.results_dir).glob("*/*-*.json"))
    if any("KBENCH_DEVICEcpu" in path.name for path in paths):
        return False
    for path in paths:  # asv shortens a long name to a hash.
        with contextlib.suppress(*MALFORMED):
            is_labelled = "KBENCH_DEVICE" in path.name
            if not (is_labelled or "KBENCH_DEVICE" in Results.load(str(path)).env_vars):
                return True
    return False
