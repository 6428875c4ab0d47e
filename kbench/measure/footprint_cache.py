"""Keeps footprints from run to run. One that is stale or damaged is passed over."""

import contextlib
import os
import platform
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import msgspec

from ..model.arms import Arm
from ..model.cases import Case
from ..system import safeguards, sweeper
from ..system.digests import digest, kbench_digest, path_digest
from ..system.prefixes import normalized
from .footprints import Footprint, FootprintStore

KEPT_FOOTPRINTS, KEPT_FOLDERS = 32, 16
# They differ from one command to the next, and choose no code.
FLEETING = ("_", "OLDPWD", "SHLVL", "TMPDIR", sweeper.MARK)


def surroundings(arm: Arm, of_the_suite: Sequence[Path]) -> str:
    """Returns a digest of all that watching a case depends on, other than the build."""
    assert arm.prefix
    prefix = arm.prefix
    installed = metadata.distributions(path=[str(prefix.shared / prefix.packages)])
    dependencies = [
        package.read_text("RECORD") or ""
        for package in installed
        if normalized(package.name or "") != normalized(prefix.project)
    ]
    variables = {name: value for name, value in arm.variables.items() if name not in FLEETING}
    files = [*of_the_suite, Path(arm.python)]
    contents = [(str(path), path_digest(path)) for path in files]
    machine = platform.node(), sys.version
    return digest(
        [sorted(dependencies), sorted(variables.items()), contents, kbench_digest(), machine]
    )


class FootprintCache(FootprintStore):
    """The folder is named by their `surroundings`."""

    def __init__(self, folder: Path, cases: Sequence[Case]) -> None:
        self._path = folder / digest(case.name for case in cases)

    def _checksum(self, text: str) -> str:
        return digest([self._path.parent.name, self._path.name, text])

    def read(self) -> list[Footprint]:
        try:
            checksum, _, text = self._path.read_text("utf-8").partition("\n")
        except (OSError, ValueError):
            return []
        if checksum != self._checksum(text):
            return []
        os.utime(self._path.parent)
        return [
            footprint
            for footprint in msgspec.json.decode(text, type=list[Footprint])
            if all(path_digest(Path(path)) == then for path, then in footprint.outside.items())
        ]

    def write(self, footprints: Sequence[Footprint]) -> None:
        text = msgspec.json.encode(footprints[:KEPT_FOOTPRINTS]).decode()
        with contextlib.suppress(OSError):  # Then the next run is only slower.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            safeguards.write_text(self._path, f"{self._checksum(text)}\n{text}")
            safeguards.keep_latest([*self._path.parents[1].iterdir()], KEPT_FOLDERS)
