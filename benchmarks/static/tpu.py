"""Compiles for TPUs with libtpu, which needs no chip, and reads its figures."""

import functools
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from .copies import find_copies
from .figures import CompileError, Job

_TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "7x": "tpu7x:2x2x1",
}
CHIPS = tuple(_TOPOLOGIES)
IMPLEMENTATION = "mosaic_tpu"

# Unless it is told all this, libtpu asks a cloud metadata server as it loads.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "JAX_PLATFORMS": "cpu",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}

_GRID_STEPS = re.compile(r'.*kernel_metadata={\s*"grid_steps": ?"(\d+)"')


def environment(dumps: Path) -> dict[str, str]:
    flags = f"--xla_jf_dump_to={dumps.name} --xla_jf_dump_llo_text=true"  # Beside the worker.
    flags += " --xla_jf_dump_llo_pass_label_regex=final_hlo-static"
    return OFFLINE | {"LIBTPU_INIT_ARGS": f"{os.environ.get('LIBTPU_INIT_ARGS', '')} {flags}"}


@functools.cache
def device(chip: str) -> jax.Device:
    os.environ.update(OFFLINE)
    if importlib.util.find_spec("libtpu") is None:
        raise CompileError("libtpu is missing: install jax[tpu] in an environment of its own")
    return topologies.get_topology_desc(_TOPOLOGIES[chip], "tpu").devices[0]


def read(compiled: jax.stages.Compiled, dumps: Path, job: Job) -> dict[str, Any]:
    text = compiled.as_text() or ""
    kernels = text.split('custom_call_target="tpu_custom_call"')[1:]
    copies = find_copies(text, job.workload)
    vmem = re.findall(r'"used_scoped_memory_configs":\[[^\]]*?"size":"(\d+)"', text)
    steps = [int(found[1]) for kernel in kernels if (found := _GRID_STEPS.match(kernel))]
    bundles, spills = _code(dumps)
    return {
        "kernels": len(kernels),
        "copied_bytes": sum(copies.values()),
        "on_chip_bytes": max(map(int, vmem), default=0),
        "spills": spills,
        "bundles": bundles,
        "grid_steps": sum(steps) if len(steps) == len(kernels) else None,
        "details": {"copies": copies, "text": text},
    }


def _code(dumps: Path) -> tuple[int, int]:
    """Bundles and spills of the whole program, from tables with one line for each bundle."""
    bundles = spills = 0
    tables = list(dumps.glob("*-final_hlo-static-per-bundle-utilization.txt"))
    if not tables:
        raise CompileError("libtpu wrote no table of bundles: its dumps have changed")
    # The top-level program repeats the code of its parts, and the rest is start-up.
    for table in (table for table in tables if not re.search(r"-(TLP|<.*>)-", table.name)):
        _, units, _, _, *rows = table.read_text().splitlines()
        column = units.split(", ").index("VSTORE:SPILL")
        bundles += len(rows)
        spills += sum(int(row.split()[column]) for row in rows)
    return bundles, spills
