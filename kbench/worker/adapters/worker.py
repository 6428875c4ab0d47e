"""The worker for the adapters' cases, one in each process."""

import contextlib
import functools
import hashlib
import importlib
import os
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...model.arms import Arm
from ...project.adapted import GOOGLE, PYTEST, Adapted
from ...project.suite_sources import OF_THE_COMMIT
from ..suite import AsvWorker

MODULES = {GOOGLE: "for_google", PYTEST: "for_pytest"}
AXES = {GOOGLE: "arguments", PYTEST: "id"}


def _adapter(name: str) -> Any:
    """Imported only now, since it needs packages that most environments lack."""
    return importlib.import_module(f"{__package__}.{MODULES[name]}")


class AdaptedWorker(AsvWorker):
    """`abouts` has the benchmark that it is to run, as `discover_adapted` listed it."""

    def __init__(
        self, arm: Arm, *args: Any, adapted: Adapted, abouts: Mapping[str, Any], **options: Any
    ) -> None:
        super().__init__(arm, *args, **options)
        self._adapted, self._abouts = adapted, abouts
        self._guest: Any = None

    def _enter_the_project(self) -> None:
        os.chdir(self._adapted.home)
        self._steer_imports()

    def discover_adapted(self, adapter: str, files: Sequence[Path]) -> list[dict[str, Any]]:
        """Their benchmarks, in the form in which asv lists its own."""
        self._enter_the_project()
        cases: dict[tuple[str, str], list[Any]] = {}
        for case in _adapter(adapter).listed(self._adapted, files):
            cases.setdefault((case.file, case.function), []).append(case)
        return [self._about(adapter, own) for own in cases.values()]

    def _about(self, adapter: str, cases: Sequence[Any]) -> dict[str, Any]:
        first = cases[0]
        values = {case.argument: case.values for case in cases}
        arguments = list(values)
        file = Path(os.path.relpath(first.file, self._adapted.home))
        module = [part for part in file.with_suffix("").parts if part != os.pardir]
        has_axis = arguments != [""]
        text = Path(first.file).read_text("utf-8", errors="replace")
        return {
            "name": ".".join([*module, first.function]),
            "type": "time",
            "unit": "seconds",
            "code": first.code,
            "version": hashlib.sha256(f"{first.code}{first.options}".encode()).hexdigest(),
            "param_names": [AXES[adapter]] * has_axis,
            "params": [list(map(repr, arguments))] * has_axis,
            "values": list(values.values()),
            "rounds": first.rounds,
            "reads_its_commit": bool(OF_THE_COMMIT.search(text)),
            "adapter": [adapter, str(file), first.function, arguments],
        }

    @property
    def _own_folders(self) -> list[Path]:
        return [*super()._own_folders, self._adapted.home]

    @contextlib.contextmanager
    def _case(self, name: str, index: int) -> Iterator[Any]:
        from .guest import Guest

        with self._without_the_build(name):
            if not self._guest:
                self._enter_the_project()
                adapter, file, function, arguments = self._abouts[name]["adapter"]
                path = Path(os.path.abspath(self._adapted.home / file))
                values = self._abouts[name]["values"]
                where = self._adapted, path, function, arguments[index], values[index]
                self._guest = Guest(functools.partial(_adapter(adapter).run, *where))
            yield types.SimpleNamespace(type="time"), None, ()

    def open(self, name: str, index: int) -> dict[str, Any]:
        with self._case(name, index):
            seconds, rules = self._guest.set_up(), self._guest.rules
        self._samplers[name, index] = self._guest
        repeat = self._attributes.get("repeat") or rules.repeat
        return {"seconds": seconds, "repeat": repeat, "counts_its_samples": bool(rules.exactly)}

    def take_sample(self, name: str, index: int, *sizes: int) -> dict[str, Any]:  # type: ignore[override]
        """One that has set its number of samples takes no more."""
        guest, sample = self._guest, {"seconds": 0.0, "calls": 0}
        most = guest.rules.exactly[0] if guest.rules.exactly else None
        if guest.samples != most:
            with self._without_the_build(name):
                sample = super().take_sample(name, index, *sizes)
        owed = {"owes_samples": guest.samples != most, "is_done": guest.samples == most}
        return sample | ({"number": guest.calls, "sampled": 0.0, **owed} if most else {})

    def profile(self, name: str, index: int) -> bytes:
        return self._profile_of_samples(name, index)

    def _end_cases(self) -> None:
        if self._guest:
            self._guest.close()
