"""The workloads that a command without asv is asked for."""

import re
from collections.abc import Sequence

from ...errors import KbenchError
from ...harness import Workload, devices, library, manifest, suite


def every_workload(package: str, with_odd_shapes: bool) -> list[Workload]:
    types, path = suite.workload_types(package), manifest.path_in(package)
    uses = ("kernel", "odd") if with_odd_shapes else ("kernel",)
    return [workload for workload in suite.workloads(types, path, None) if workload.use in uses]


def workloads(
    package: str, every: Sequence[Workload], patterns: Sequence[str] | None
) -> list[Workload]:
    """Returns those that match by their own name, or by that of a case in `kbench list`."""
    classes = suite.kernel_benchmarks(package)
    try:
        wanted = [re.compile(pattern) for pattern in patterns or [""]]
    except re.error as error:
        raise KbenchError(f"-b {error.pattern!r} is not a regular expression: {error}") from None

    def names(regex: re.Pattern[str], workload: Workload) -> bool:
        owners = (cls for cls in classes if workload in cls.workloads.values())
        is_listed = any(f".{owner.__name__}." in regex.pattern for owner in owners)
        return bool(regex.search(workload.name)) or (
            is_listed and workload.parameter in regex.pattern
        )

    library.import_libraries()  # Later, one that adds to jit's cache key would void every program.
    if not (
        matching := [
            workload for workload in every if any(names(regex, workload) for regex in wanted)
        ]
    ):
        like = f"; they are named like {every[0].name}" if every else ""
        raise KbenchError(f"no workload matches {patterns}{like}")
    if chosen := [
        workload for workload in matching if devices.large_enabled() or not workload.large
    ]:
        return chosen
    raise KbenchError(f"only large workloads match {patterns}; KBENCH_LARGE=1 runs them")
