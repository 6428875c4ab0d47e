"""Pickles a task for a worker, and its items for the client.

An arm travels under a number, so that it comes back as the same object. On the way out, every
absolute path moves under the worker's folder.
"""

import dataclasses
import io
import os
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..model.arms import Arm
from ..system import hardware, locks, privacy, settings, sweeper
from ..system.processes import prepend
from .parcels import mirrored

DATA_CACHE = "KBENCH_DATA_CACHE"
OF_THIS_MACHINE = (
    *("PATH", "TMPDIR", sweeper.MARK, locks.LOCK, DATA_CACHE),
    *(settings.SCHEDULER, settings.WORKERS),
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


def travelling_variables(arm: Arm) -> dict[str, str | Path]:
    """What defines the measurement. The rest of the client's shell, secrets and all, stays."""
    given = arm.variables
    named = {*arm.declared, *settings.recorded(given), *hardware.CHOOSING, "PYTHONHASHSEED"}
    found: dict[str, str | Path] = {
        name: value
        for name, value in given.items()
        if name in named or name.startswith(("ASV", "KBENCH_")) or os.environ.get(name) != value
        if name not in OF_THIS_MACHINE and not privacy.says_secret(name)
    }
    places = "ASV_ENV_DIR", "ASV_CONF_DIR", settings.CACHE_FOLDER
    found |= {name: Path(given[name]).absolute() for name in places if given.get(name)}
    if project := given.get(settings.PROJECT):
        tables = settings.tuning_folder(project, given)
        found[settings.tuning_variable(project)] = tables or settings.NO_TUNING
    return found


class AtTheClient:
    def __init__(self) -> None:
        self._numbers: dict[Arm, int] = {}

    def dumps(self, value: Any) -> tuple[bytes, list[Arm]]:
        """With the arms that it mentions."""
        mentioned: dict[Arm, Any] = {}

        def identify(part: Any) -> Any:
            if not isinstance(part, Arm):
                return str(part) if isinstance(part, Path) and part.is_absolute() else None
            if part not in mentioned:
                fields = {x.name: getattr(part, x.name) for x in dataclasses.fields(part)} | {
                    "python": Path(part.python),
                    "variables": travelling_variables(part),
                    "build_variables": {k: Path(x) for k, x in part.build_variables.items()},
                }
                mentioned[part] = self._numbers.setdefault(part, len(self._numbers)), fields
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
        own, of_the_build = (
            {name: str(value) for name, value in fields[key].items()}
            for key in ("variables", "build_variables")
        )
        path = {"PATH": prepend(fields["python"].parent, self._inherited.get("PATH"))}
        moved: dict[str, Any] = {
            "python": str(fields["python"]),
            "variables": {**self._inherited, **own, **self._seat, **path},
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
