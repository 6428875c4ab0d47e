"""The FLOP and byte counts of today's workloads, with the version that each one holds for.

A process of its own reads them, as the suite imports JAX and may belong to another checkout.
"""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import KbenchError

TIMEOUT_SECONDS = 300


@dataclasses.dataclass(frozen=True)
class Count:
    benchmark: str
    version: str
    workload: str  # The repr of its parameter, which changes with any of its values.
    flops: int
    bytes_moved: int
    dtype: str
    shapes: str


Counts = dict[tuple[str, str, str], Count]


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _of_suite(folder: Path) -> Iterator[Count]:
    sys.path.insert(0, str(folder.parent))
    importlib.import_module(f"{folder.name}.workloads")
    for cls in _subclasses(importlib.import_module(f"{folder.name}.harness").KernelBenchmark):
        prefix = f"{cls.__module__.partition('.')[2]}.{cls.__name__}"
        for parameter, workload in cls.workloads.items():
            arguments = workload.arguments()
            shapes = ", ".join(f"{spec.dtype}{list(spec.shape)}" for spec in arguments)
            facts = int(workload.flops()), int(workload.bytes_moved()), str(arguments[0].dtype)
            for series in ("time_to_completion", "time_on_device"):
                version = getattr(cls, series).version
                yield Count(f"{prefix}.{series}", version, repr(parameter), *facts, shapes)


def read(benchmark_dir: Path) -> Counts:
    """By benchmark, version and workload: a result of any other cannot find a count."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
    try:
        done = subprocess.run(
            [sys.executable, "-m", __name__, str(benchmark_dir.resolve())],
            cwd=Path(__file__).parents[2],
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise KbenchError(f"importing the suite took over {TIMEOUT_SECONDS} s") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise KbenchError(f"the suite does not import: {lines[-1]}")
    counts = (Count(*fields) for fields in json.loads(done.stdout.splitlines()[-1]))
    return {(count.benchmark, count.version, count.workload): count for count in counts}


if __name__ == "__main__":
    print(json.dumps(list(map(dataclasses.astuple, _of_suite(Path(sys.argv[1]))))))
