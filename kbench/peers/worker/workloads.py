"""The worker for a suite's workloads. It checks and times contenders, and needs no asv."""

import argparse
import functools
import json
import os
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...harness import Sampler, Skip, Workload, devices, limits, suite
from ...harness.library import skipping_unsupported
from ...model.arms import Arm
from ...model.roofline import Roofs
from ...system.processes import Refusal
from ...worker.base import Worker
from .. import targets
from . import growth, interleaving, machine, selection, setting, sweep, yardsticks
from .contenders import Contenders

ROUNDS_OF_A_BLOCK = 2  # At least.
KernelOptions = Mapping[str, Any]  # `implementation`, and whatever else `Workload.kernel` takes.


class WorkloadWorker(Worker):
    """`args` has the user's -b and --suite, and `folder` is where the command was given."""

    def __init__(
        self, arm: Arm, scratch: Path, lap: int | None, *, args: argparse.Namespace, folder: Path
    ) -> None:
        super().__init__(arm, scratch, lap)
        os.chdir(folder)  # The user's variables may hold relative paths.
        self._args, self._admitted = args, dict[str, Sampler]()
        devices.start()  # Choosing the workloads would start JAX without its settings.
        self._workloads = {each.name: each for each in selection.workloads(args)}

    def setting(self) -> dict[str, Any]:
        return setting.describe()

    def facts(self) -> dict[str, dict[str, Any]]:
        """Of each workload that was asked for."""
        return {
            each.name: {
                "op": each.op,
                "flops": each.flops(),
                "bytes": each.bytes_moved(),
                "arithmetic": each.arithmetic,
                "project": each.project,
                "platform": devices.platform(),
                "implementations": each.runnable(devices.platform()),
            }
            for each in self._workloads.values()
        }

    def suite_size(self) -> int:
        """Returns how many workloads the suite has, whichever were asked for."""
        return len(suite.kernel_workloads(selection.package(self._args)))

    def load(self, name: str) -> None:
        self._admitted.clear()
        vars(self).pop("_contenders", None)  # Frees the device for the next.
        self._contenders = Contenders(self._workloads[name])

    def admit(self, name: str, options: KernelOptions) -> None:
        """Lets a kernel be timed. It raises unless that compiles and gives the right result."""
        workload = self._contenders.workload
        try:
            with skipping_unsupported():
                program = workload.jitted(**options)
                sampler = self._contenders.jax_program(program, options["implementation"])
        except Skip as skip:
            raise Refusal("skipped", str(skip)) from None
        self._admitted[name] = sampler

    def admit_peers(self) -> None:
        self._admitted |= dict(self._contenders.of_other_libraries())

    def times(self, seconds: float) -> dict[str, float]:
        samples = interleaving.sample(self._admitted, seconds)
        return {name: statistics.median(own) for name, own in samples.items()}

    def of_workload(self, name: str, method: str, *args: Any) -> Any:
        return getattr(self._workloads[name], method)(*args)

    def open(self, name: str, index: int) -> dict[str, Any]:
        """For a comparison of two choices. An arm's title is its options, as JSON."""
        self.load(name)
        self.admit(name, json.loads(self._arm.title))
        return self.opened(name, index, self._admitted[name], None)

    def roofs(self) -> tuple[Roofs, int]:
        """With the size of the buffer that gave the bandwidth."""
        return machine.measure(), limits.buffer_bytes()

    def block(self, name: str, seconds: float, with_targets: bool) -> dict[str, Any]:
        """Samples all the contenders of a workload, and the yardsticks of its targets."""
        workload = self._workloads[name]
        contenders = Contenders(workload)
        # A target may be set against a large baseline.
        samplers = dict(contenders.all(large=with_targets or devices.large_enabled()))
        others = dict(yardsticks.samplers(contenders)) if with_targets else {}
        return {
            "samples": interleaving.sample(samplers | others, seconds, ROUNDS_OF_A_BLOCK),
            "contenders": list(samplers),
            "implementation": "+".join(sorted({x for x, _ in workload.choices(None).values()})),
            "targets": workload.targets.get(workload.label, ()),
        }

    def growth(self, name: str, seconds: float) -> dict[str, float] | None:
        return growth.measure(self._workloads[name], seconds)

    @functools.cached_property
    def _swept(self) -> list[Workload]:
        ops = {workload.op for workload in self._workloads.values()}
        types = suite.workload_types(selection.package(self._args)).values()
        return [workload for workload in sweep.entries(list(types)) if workload.op in ops]

    def swept(self) -> list[dict[str, Any]]:
        return list(map(sweep.describe, self._swept))

    def sample_swept(self, index: int) -> targets.Samples:
        return sweep.sample(self._swept[index])
