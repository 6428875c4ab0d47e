"""Compiles jobs in a child process, which gets the compiler's settings and may abort."""

import contextlib
import importlib
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import jax
import numpy as np

from kbench.harness import Skip
from kbench.harness.library import skipping_unsupported
from kbench.measure.children import Server
from kbench.model.endings import Ending

from .figures import Compiler, Figures, Job, Outcome

PLATFORMS = ("tpu", "gpu")
SECONDS_FOR_A_JOB = 600
SUITE = Path(__file__).parents[1]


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
        "TPU_SKIP_MDS_QUERY": "1",  # For a GPU job too, since libtpu may be installed.
        **compiler(platform).environment(dumps),
    }


def _until_a_crash(platform: str, jobs: Sequence[Job]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(prefix="kernellib-static-") as folder:
        dumps = Path(folder, "dumps")
        server = Server(sys.executable, worker_environment(platform, dumps), SUITE)
        with contextlib.closing(server):
            for job in jobs:
                outcome = server.call(SECONDS_FOR_A_JOB, _try, platform, job, dumps)
                if isinstance(outcome, Ending):
                    return [*outcomes, Outcome(failed=outcome.cause)]
                outcomes.append(outcome)
    return outcomes


def _try(platform: str, job: Job, dumps: Path) -> Outcome:
    os.chdir(dumps.parent)  # libtpu is given the folder by its name alone.
    try:
        with skipping_unsupported():
            return Outcome(_compile(compiler(platform), job, dumps))
    except Skip as skip:
        return Outcome(declined=str(skip))
    except Exception as error:
        return Outcome(failed="".join(traceback.format_exception_only(error))[:4000])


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
