"""The worker for a suite's workloads. It checks and times contenders, and needs no asv."""

import functools
import importlib
import json
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from ...harness import Sampler, Skip, Workload, devices, limits, suite
from ...harness.library import skipping_unsupported
from ...model.cases import CaseKey
from ...model.endings import Refusal
from ...model.roofline import Roofs
from ...system.labels import LabelRules
from ...worker.base import Worker
from ...worker.protocol import Birth, Opened
from ...worker.serving import packages_for_forks
from ..protocol import (
    KernelOptions,
    Samples,
    Wanted,
    WorkloadBlock,
    WorkloadFacts,
    WorkloadRequests,
)
from . import growth, interleaving, machine, selection, setting, sweep, yardsticks
from .contenders import Contenders, timed

ROUNDS_OF_A_BLOCK = 2  # At least.


class WorkloadWorker(Worker, WorkloadRequests):
    """`folder` is where the command was given."""

    def __init__(self, wanted: Wanted, folder: Path, birth: Birth) -> None:
        super().__init__(birth)
        os.chdir(folder)  # The user's variables may hold relative paths.
        self._admitted: dict[str, Sampler] = {}
        devices.start()  # Choosing the workloads would start JAX without its settings.
        self._package = suite.bind(wanted.suite)
        self._every = selection.every_workload(self._package, wanted.with_odd_shapes)
        chosen = selection.workloads(self._package, self._every, wanted.patterns)
        self._workloads = {workload.name: workload for workload in chosen}

    def setting(self) -> dict[str, Any]:
        project = next(iter(self._workloads.values())).project
        return setting.describe(LabelRules(project), dict(os.environ))

    def facts(self) -> dict[str, WorkloadFacts]:
        platform = devices.platform()
        served = {needed for each in self._every for needed in each.implementations.values()}
        return {
            name: WorkloadFacts(
                op=workload.op,
                flops=workload.flops(),
                bytes_moved=workload.bytes_moved(),
                arithmetic=workload.arithmetic,
                project=workload.project,
                platform=platform,
                implementations=workload.runnable(platform),
                device_kernels=[x for x, on in workload.implementations.items() if on == platform],
                wants_a_device_kernel=platform != "cpu" and bool(served - {None, "cpu"}),
                is_odd=workload.use == "odd",
                is_headline=workload.label == workload.headline,
            )
            for name, workload in self._workloads.items()
        }

    def suite_size(self) -> int:
        return len(self._every)

    def load(self, name: str) -> None:
        self._admitted.clear()
        vars(self).pop("_contenders", None)  # Frees the device for the next.
        self._contenders = Contenders(self._workloads[name])

    def admit(self, name: str, options: KernelOptions) -> None:
        workload = self._contenders.workload
        try:
            with skipping_unsupported():
                program = workload.jitted(**options)
                sampler = self._contenders.jax_program(program, options["implementation"])
        except Skip as skip:
            raise Refusal("skipped", str(skip)) from None
        self._admitted[name] = sampler

    def admit_peers(self) -> list[str]:
        self._admitted |= (peers := dict(self._contenders.of_other_libraries()))
        return list(peers)

    def try_profiler(self) -> None:
        timed(jax.jit(jnp.negative), jnp.ones(1024)).sample()

    def times(self, seconds: float) -> dict[str, float]:
        samples = interleaving.sample(self._admitted, seconds)
        return {name: statistics.median(times) for name, times in samples.items()}

    def tunings(self, name: str) -> Sequence[KernelOptions]:
        workload = self._workloads[name]
        return workload.tunings(workload.runnable(devices.platform()))

    def store_tuning(self, name: str, options: KernelOptions | None, folder: Path) -> None:
        self._workloads[name].store_tuning(options, folder)

    def open(self, case: CaseKey) -> Opened:
        """In a comparison of two choices, an arm's title is its options, as JSON."""
        self.load(case.benchmark)
        self.admit(case.benchmark, json.loads(self._arm.title))
        return self._keep_open(case, self._admitted[case.benchmark], None)

    def roofs(self) -> tuple[Roofs, int]:
        return machine.measure(), limits.buffer_bytes()

    def block(self, name: str, seconds: float, with_targets: bool) -> WorkloadBlock:
        workload = self._workloads[name]
        contenders = Contenders(workload)
        # A target may be set against a large baseline.
        samplers = dict(contenders.all(large=with_targets or devices.large_enabled()))
        others = dict(yardsticks.samplers(contenders)) if with_targets else {}
        chosen = {implementation for implementation, _ in workload.choices(None).values()}
        return WorkloadBlock(
            samples=interleaving.sample(samplers | others, seconds, ROUNDS_OF_A_BLOCK),
            contenders=list(samplers),
            implementation="+".join(sorted(chosen)),
            targets=workload.targets.get(workload.label, ()),
        )

    def growth(self, name: str, seconds: float) -> dict[str, float] | None:
        return growth.measure(self._workloads[name], seconds)

    @functools.cached_property
    def _swept(self) -> list[Workload]:
        ops = {workload.op for workload in self._workloads.values()}
        types = suite.workload_types(self._package).values()
        return [workload for workload in sweep.entries(list(types)) if workload.op in ops]

    def swept(self) -> list[dict[str, Any]]:
        return list(map(sweep.describe, self._swept))

    def sample_swept(self, index: int) -> Samples:
        return sweep.sample(self._swept[index])


def preload(withheld: Sequence[str]) -> set[str] | None:
    """Runs in a fork server, which to unpickle this has imported JAX and the worker."""
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch")
    return packages_for_forks()
