"""Compiles jobs in a child process, which gets the compiler's settings and may abort."""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import IO, Any

import jax
import numpy as np

from ..harness import Skip
from ..harness.library import skipping_unsupported
from .figures import Compiler, Figures, Job, Outcome

PLATFORMS = ("tpu", "gpu")
SECONDS_FOR_A_JOB = 600

# The suite is loaded by its path, as asv loads it: putting the checkout on sys.path would also
# bring in the checkout's kernellib, in place of the commit's.
_START = """
import importlib, importlib.util, sys
suite, path, worker, *arguments = sys.argv[1:]
spec = importlib.util.spec_from_file_location(suite, path)
sys.modules[suite] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[suite])
importlib.import_module(worker).serve(*arguments)
"""


def compiler(platform: str) -> Compiler:
    if platform not in PLATFORMS:
        raise ValueError(f"there is no compiler for {platform!r}, only for {PLATFORMS}")
    module: Any = importlib.import_module(f"{__package__}.{platform}")
    return module


def compile_all(platform: str, jobs: Sequence[Job]) -> list[Outcome]:
    """An outcome for each job. A crash fails the job that caused it, and the rest go on."""
    outcomes: list[Outcome] = []
    while len(outcomes) < len(jobs):
        outcomes += _until_a_crash(platform, jobs[len(outcomes) :])
    return outcomes


def worker_environment(platform: str, dumps: Path) -> dict[str, str]:
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TPU_SKIP_MDS_QUERY": "1",  # Whichever compiler is meant: libtpu may be installed too.
        **compiler(platform).environment(dumps),
    }


def _until_a_crash(platform: str, jobs: Sequence[Job]) -> list[Outcome]:
    suite = sys.modules[__name__.rsplit(".", 2)[0]]
    with tempfile.TemporaryDirectory(prefix="kernellib-static-") as name:
        folder = Path(name)
        (folder / "jobs").write_bytes(pickle.dumps(list(jobs)))
        (folder / "outcomes").touch()
        command = [sys.executable, "-c", _START, suite.__name__, str(suite.__file__), __name__]
        try:
            child = subprocess.run(
                [*command, platform, name],
                env=worker_environment(platform, folder / "dumps"),
                cwd=folder,
                capture_output=True,
                timeout=SECONDS_FOR_A_JOB * len(jobs),
            )
            last_words = child.stderr.decode(errors="replace")[-2000:]
            cause = f"the compiler's process ended with status {child.returncode}:\n{last_words}"
        except subprocess.TimeoutExpired as error:
            cause = f"the compiler's process was stopped after {error.timeout} s"
        with (folder / "outcomes").open("rb") as file:
            outcomes = list(_records(file))
    return outcomes if len(outcomes) == len(jobs) else [*outcomes, Outcome(failed=cause)]


def _records(file: IO[bytes]) -> Iterator[Outcome]:
    while True:
        try:
            yield pickle.load(file)
        except (EOFError, pickle.UnpicklingError):
            return


def serve(platform: str, name: str) -> None:
    """The child's side. Each outcome is on disk before the next job starts."""
    folder = Path(name)
    with (folder / "outcomes").open("wb", buffering=0) as file:
        for job in pickle.loads((folder / "jobs").read_bytes()):
            try:
                with skipping_unsupported():
                    outcome = Outcome(_compile(compiler(platform), job, folder / "dumps"))
            except Skip as skip:
                outcome = Outcome(declined=str(skip))
            except Exception as error:
                outcome = Outcome(failed="".join(traceback.format_exception_only(error))[:4000])
            file.write(pickle.dumps(outcome))


def _compile(target: Compiler, job: Job, dumps: Path) -> Figures:
    if job.chip not in target.CHIPS:
        raise ValueError(f"the chip is {job.chip!r}; it must be one of {target.CHIPS}")
    shutil.rmtree(dumps, ignore_errors=True)
    dumps.mkdir()
    mesh = jax.sharding.Mesh(np.array([target.device(job.chip)]), ("device",))
    on_chip = jax.NamedSharding(mesh, jax.P())
    arguments = [spec.update(sharding=on_chip) for spec in job.workload.arguments()]
    options = {"tiles": job.tiles} if job.tiles else {}
    function = job.workload.jitted(job.implementation or target.IMPLEMENTATION, **options)
    # Kernels learn which chip they are for from the abstract mesh.
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = function.lower(*arguments)
        start = perf_counter()
        compiled = lowered.compile()
        seconds = perf_counter() - start
    memory: Any = compiled.memory_analysis()
    return Figures(
        compile_seconds=seconds,
        temporary_bytes=memory.temp_size_in_bytes,
        output_bytes=memory.output_size_in_bytes,
        aliased_bytes=memory.alias_size_in_bytes,
        **target.read(compiled, dumps, job),
    )
