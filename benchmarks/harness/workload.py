"""What all of kernellib's workloads have in common."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import jax

from kbench.harness import Sampler, workload
from kbench.harness.peers import Yardsticks

from .library import kl

OURS = "kernellib"
PREPARED = f"{OURS}, prepared"
# The implementations of an op that has no Mosaic kernel.
CPU_ONLY: Mapping[str, str | None] = {"xla": None, "native": "cpu"}


class Workload(workload.Workload):
    project = OURS
    implementations: ClassVar[Mapping[str, str | None]] = {
        "xla": None,
        "native": "cpu",
        "mosaic_tpu": "tpu",
        "mosaic_gpu": "gpu",
    }
    with_scratch = ("native",)

    def scratch_bytes(self) -> int:
        return kl.scratch_bytes()

    def choices(self, implementation: str | None) -> dict[str, tuple[str, str]]:
        found: Any = kl.explain(self.function(implementation), *self.arguments())
        return {choice.op: (choice.implementation, choice.reason) for choice in found}

    def swept_rivals(self, contenders: Any) -> Yardsticks:
        """The default instruction set should never be slower than another."""
        if jax.default_backend() != "cpu":
            return {}
        if any(taken != "native" for taken, _ in self.choices(None).values()):
            return {}
        ffi = importlib.import_module("kernellib.backends.native.ffi")

        def on(name: str) -> Sampler:
            with ffi.instruction_set(name):  # Making a sampler checks the result.
                sampler = contenders.jitted(None)
            return SimpleNamespace(sample=ffi.instruction_set(name)(sampler.sample))

        others = [x for x in ffi.instruction_sets() if x != ffi.current_instruction_set()]
        return {f"{OURS}, {name}": functools.partial(on, name) for name in others}

    def tunings(self, implementations: Sequence[str]) -> list[dict[str, Any]]:
        """Tunes only workloads that call one op, since a total time cannot rank each of several."""
        ops = kl.explain(self.function("xla"), *self.arguments())
        return super().tunings(implementations) if len(ops) == 1 else []

    def store_tuning(self, options: Mapping[str, Any] | None, folder: Path) -> None:
        choice = options or {"implementation": None}
        kl.store_tuning(self.function(None), *self.arguments(), **choice, folder=folder)
