"""Compares a suite's code with its versions.toml, and writes the file anew."""

import dataclasses
import json
from collections.abc import Collection, Mapping

from . import suite, versioning
from .benchmark import SERIES, Benchmark, benchmark_name, series_version
from .errors import ManifestError
from .manifest import unknown
from .workload import UNMEASURED, workload_name, workload_version

HEADER = """\
# The version of each benchmark, and of each op's workloads. Results are compared only within a
# version. `code` is a fingerprint of the class when its version was last confirmed.
# `kbench versions` checks this file, and rewrites it when given --keep or --raise.
"""


@dataclasses.dataclass(frozen=True)
class Versioned:
    version: str | Mapping[str, str]  # By series, where a class's series differ in it.
    code: str


def _one_if_equal(versions: dict[str, str]) -> str | dict[str, str]:
    return next(iter(versions.values())) if len(set(versions.values())) == 1 else versions


def _current(package: str) -> dict[str, Versioned]:
    """Returns for each class the version under which it would store results, and its code."""
    current = {}
    for cls in suite.classes(package, Benchmark):
        versions = {name: series_version(cls, name) for name in filter(SERIES.match, dir(cls))}
        if versions and not cls.__name__.startswith("_"):  # asv skips the others.
            code = versioning.fingerprint(cls, cls.unversioned.__contains__)
            current[benchmark_name(cls)] = Versioned(_one_if_equal(versions), code)
    for cls in suite.workload_types(package).values():
        code = versioning.fingerprint(cls, UNMEASURED.__contains__)
        current[workload_name(cls)] = Versioned(workload_version(cls), code)
    return dict(sorted(current.items()))


def _recorded(package: str) -> dict[str, Versioned]:
    tables = {
        name: entry
        for name, entry in versioning.entries(package).items()
        if isinstance(entry, dict)
    }
    return {
        name: Versioned(entry["version"], entry.get("code", "")) for name, entry in tables.items()
    }


def complaint(package: str) -> str:
    """What in versions.toml is out of date, and the commands that update it. Empty if nothing."""
    current, recorded = _current(package), _recorded(package)
    changed = [name for name in current if recorded.get(name, current[name]) != current[name]]
    unlisted = [name for name in current if name not in recorded]
    lines = [f"{name}: its code has changed, and its version has not" for name in changed]
    lines += [f"{name}: it has no version in {versioning.FILE}" for name in unlisted]
    if lines:
        lines += [
            "For those that are new or now measure something else, start a new version:",
            f"  kbench versions --raise {' '.join([*changed, *unlisted])}",
            "For those that measure the same as before, keep their history:",
            "  kbench versions --keep",
        ]
    return "\n".join(lines)


def _next_version(entry: Versioned | None) -> str:
    if entry is None:
        return "1"
    versions = [entry.version] if isinstance(entry.version, str) else entry.version.values()
    # A version that began as a fingerprint counts as 1, even if it has only digits.
    short = (version for version in versions if len(version) < versioning.FINGERPRINT_LENGTH)
    numbers = [int(version) for version in short if version.isdecimal()]
    return str(max(numbers, default=1) + 1)


def _as_toml(entries: Mapping[str, Versioned]) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    lines = []
    for name, entry in entries.items():
        lines += ["", f"[{quoted(name)}]"]
        if isinstance(entry.version, str):
            lines.append(f"version = {quoted(entry.version)}")
        else:
            for series, version in entry.version.items():
                key = series if series.isascii() else quoted(series)
                lines.append(f"version.{key} = {quoted(version)}")
        lines.append(f"code = {quoted(entry.code)}")
    return HEADER + "".join(f"{line}\n" for line in lines)


def kept(package: str) -> str:
    """The text of a versions.toml that records all of today's code, and changes no version."""
    return _as_toml(_current(package))


def raised(package: str, names: Collection[str]) -> str:
    """The text of a versions.toml with new versions for `names`. Others keep their entries."""
    current, recorded = _current(package), _recorded(package)
    entries = {name: recorded.get(name, entry) for name, entry in current.items()}
    for name in names:
        if name not in current:
            raise ManifestError(unknown("benchmark", name, current))
        entries[name] = Versioned(_next_version(recorded.get(name)), current[name].code)
    return _as_toml(entries)
