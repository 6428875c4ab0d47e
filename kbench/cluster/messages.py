"""Pickles a task for a worker, and its items for the client.

An arm travels under a number, so that it comes back as the same object. On the way out, every
absolute path moves under the worker's folder.
"""

import dataclasses
import io
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..model.arms import Arm
from ..project.settings import DATA_CACHE, SCHEDULER, WORKERS, Settings
from ..system import hardware, locks, privacy, sweeper
from ..system.labels import CACHE_FOLDER, NO_TUNING, LabelRules, tuning_folder, tuning_variable
from ..system.processes import prepend
from .parcels import mirrored

OF_THIS_MACHINE = (
    *("PATH", "TMPDIR", sweeper.MARK, locks.LOCK, DATA_CACHE),
    *(SCHEDULER, WORKERS),
)


def _dumps(value: Any, identify: Callable[[Any], Any]) -> bytes:
    class Pickler(pickle.Pickler):
        persistent_id = staticmethod(identify)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _loads(message: bytes, find: Callable[[Any], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(find)

    return Unpickler(io.BytesIO(message)).load()


def travelling_variables(arm: Arm, shell: Settings, rules: LabelRules) -> dict[str, str | Path]:
    """Returns those that define the measurement. The client's others, secrets and all, stay."""
    given = arm.variables
    named = {*arm.declared, *rules.recorded(given), *hardware.CHOOSING, "PYTHONHASHSEED"}
    travelling: dict[str, str | Path] = {}
    for name, value in given.items():
        is_ours = name.startswith(("ASV", "KBENCH_")) or shell.variables.get(name) != value
        may_leave = name not in OF_THIS_MACHINE and not privacy.says_secret(name)
        if (is_ours or name in named) and may_leave:
            travelling[name] = value
    places = "ASV_ENV_DIR", "ASV_CONF_DIR", CACHE_FOLDER
    travelling |= {name: Path(given[name]).absolute() for name in places if given.get(name)}
    travelling[tuning_variable(rules.project)] = tuning_folder(rules.project, given) or NO_TUNING
    return travelling


class AtTheClient:
    def __init__(self, shell: Settings, rules: LabelRules) -> None:
        self._shell, self._rules = shell, rules
        self._numbers: dict[Arm, int] = {}

    def _fields(self, arm: Arm) -> dict[str, Any]:
        """Returns an arm's fields, with its paths as `Path`s so that the worker moves them."""
        return {field.name: getattr(arm, field.name) for field in dataclasses.fields(arm)} | {
            "python": Path(arm.python),
            "variables": travelling_variables(arm, self._shell, self._rules),
            "build_variables": {name: Path(path) for name, path in arm.build_variables.items()},
        }

    def dumps(self, value: Any) -> tuple[bytes, list[Arm]]:
        """Returns the message, and the arms that it mentions."""
        mentioned: dict[Arm, Any] = {}

        def identify(part: Any) -> Any:
            if not isinstance(part, Arm):
                return str(part) if isinstance(part, Path) and part.is_absolute() else None
            if part not in mentioned:
                number = self._numbers.setdefault(part, len(self._numbers))
                mentioned[part] = number, self._fields(part)
            return mentioned[part]

        return _dumps(value, identify), list(mentioned)

    def loads(self, message: bytes) -> Any:
        return _loads(message, list(self._numbers).__getitem__)


class AtTheWorker:
    """An arm gets the worker's `inherited` variables, under its own and those of its `seat`."""

    def __init__(self, folder: Path, inherited: Mapping[str, str], seat: Mapping[str, str]) -> None:
        self._folder, self._inherited, self._seat = folder, inherited, seat
        self._arms: dict[int, Arm] = {}

    def _arm(self, fields: dict[str, Any]) -> Arm:
        sent, of_the_build = (
            {name: str(value) for name, value in fields[key].items()}
            for key in ("variables", "build_variables")
        )
        path = {"PATH": prepend(fields["python"].parent, self._inherited.get("PATH"))}
        moved: dict[str, Any] = {
            "python": str(fields["python"]),
            "variables": {**self._inherited, **sent, **self._seat, **path},
            "build_variables": of_the_build,
        }
        return Arm(**fields | moved)

    def loads(self, message: bytes) -> Any:
        def find(identity: Any) -> Any:
            if isinstance(identity, str):
                return mirrored(Path(identity), self._folder)
            number, fields = identity
            if number not in self._arms:
                self._arms[number] = self._arm(fields)
            return self._arms[number]

        return _loads(message, find)

    def dumps(self, value: Any) -> bytes:
        numbers = {arm: number for number, arm in self._arms.items()}
        return _dumps(value, lambda part: numbers[part] if isinstance(part, Arm) else None)
