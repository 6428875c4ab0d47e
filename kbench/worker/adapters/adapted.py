"""The worker for the adapters' cases, one in each process."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import os
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...model.adapters import GOOGLE, PYTEST
from ...model.cases import OF_THE_COMMIT, Benchmark, CaseKey
from ..protocol import AdaptedRequests, Birth, Opened, Sampled, SuiteSetup, Turn
from ..suite import Loaded, SuiteWorker

MODULES = {GOOGLE: "for_google", PYTEST: "for_pytest"}
AXES = {GOOGLE: "arguments", PYTEST: "id"}


def _adapter(name: str) -> Any:
    """Returns its module, which needs packages that most environments lack."""
    return importlib.import_module(f"{__package__}.{MODULES[name]}")


class AdaptedWorker(SuiteWorker, AdaptedRequests):
    def __init__(self, setup: SuiteSetup, birth: Birth) -> None:
        super().__init__(setup, birth)
        self._adapted = setup.adapted
        self._guest: Any = None

    def _enter_the_project(self) -> None:
        os.chdir(self._adapted.home)
        self._steer_imports()

    def discover_adapted(self, adapter: str, files: Sequence[Path]) -> list[Benchmark]:
        self._enter_the_project()
        cases: dict[tuple[str, str], list[Any]] = {}
        for case in _adapter(adapter).listed(self._adapted, files):
            cases.setdefault((case.file, case.function), []).append(case)
        return [self._about(adapter, of_a_function) for of_a_function in cases.values()]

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

    def _new_guest(self, case: CaseKey) -> Any:
        from .guest import Guest  # It needs greenlet.

        self._enter_the_project()
        benchmark = self._setup.benchmarks[case.benchmark]
        adapter, file, function, arguments = benchmark["adapter"]
        path = Path(os.path.abspath(self._adapted.home / file))
        which = function, arguments[case.index], benchmark["values"][case.index]
        return Guest(functools.partial(_adapter(adapter).run, self._adapted, path, *which))

    @contextlib.contextmanager
    def _loaded(self, case: CaseKey) -> Iterator[Loaded]:
        with self._without_the_build(case.benchmark):
            self._guest = self._guest or self._new_guest(case)
            yield Loaded(types.SimpleNamespace(type="time"), None, ())

    def open(self, case: CaseKey) -> Opened:
        with self._loaded(case):
            seconds = self._guest.set_up(self._quick)
        self._samplers[case] = self._guest
        rules = self._guest.rules
        repeat = self._attributes.get("repeat") or rules.repeat
        return Opened(seconds, repeat, counts_its_samples=bool(rules.exactly))

    def take_sample(self, case: CaseKey, turn: Turn) -> Sampled:
        guest = self._guest
        exact_samples = guest.rules.exactly[0] if guest.rules.exactly else None
        sampled = Sampled(0.0, calls=0)
        if guest.samples != exact_samples:
            with self._without_the_build(case.benchmark):
                sampled = super().take_sample(case, turn)
        if exact_samples is None:
            return sampled
        is_done = guest.samples == exact_samples
        return dataclasses.replace(
            sampled, calls_of_a_sample=guest.calls, owes_samples=not is_done, is_done=is_done
        )

    def profile(self, case: CaseKey) -> bytes:
        return self._profile_of_samples(case)

    def _end_cases(self) -> None:
        if self._guest:
            self._guest.close()
