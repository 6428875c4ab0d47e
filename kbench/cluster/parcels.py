"""The files that travel to a worker. There, each has the client's path under the worker's folder.

JAX and what it depends on do not travel: they are large, and a plugin has to suit the host. The
worker lends its own, which must have the versions of the client's environment.
"""

import contextlib
import dataclasses
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from ..system import prefixes
from ..system.digests import digest
from ..system.prefixes import Prefix

OF_JAX = re.compile(
    r"jax|jaxlib|(jax-cuda|jax-rocm|nvidia-|libtpu).*|numpy|scipy|ml-dtypes|opt-einsum"
)


def mirrored(path: Path, folder: Path) -> Path:
    return folder / path.relative_to(path.anchor)


def _name(distribution: metadata.Distribution) -> str:
    return prefixes.normalized(distribution.name or "")


def _of_jax(places: Sequence[str]) -> dict[str, metadata.Distribution]:
    """Returns JAX and its dependencies. Of two with one name, it has the one that is imported."""
    by_name: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions(path=list(places)):
        if OF_JAX.fullmatch(_name(distribution)):
            by_name.setdefault(_name(distribution), distribution)
    return by_name


def jax_versions(places: Sequence[str] = ()) -> dict[str, str]:
    return {name: package.version for name, package in _of_jax(places or sys.path).items()}


def _packed(
    paths: Iterable[Path], follow_links: bool = False, left_out: Collection[Path] = ()
) -> bytes:
    def unless_left_out(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        path = Path(os.sep, member.name)
        return None if path.name == ".git" or path in left_out else member

    options: dict[str, Any] = {"compresslevel": 1, "dereference": follow_links}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", **options) as archive:
        for path in filter(os.path.exists if follow_links else os.path.lexists, paths):
            archive.add(path, filter=unless_left_out)
    return packed.getvalue()


def _unpack(packed: bytes, folder: Path, environment: Path | None) -> None:
    """Unpacks into the folder, and points scripts and links at the environment's new place."""
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extraction_filter = lambda member, _: member  # The client runs code here anyway.
        for member in archive:
            if environment and member.issym() and member.linkname.startswith(str(environment)):
                member.linkname = str(mirrored(Path(member.linkname), folder))
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            if not member.isdir():
                path.unlink(missing_ok=True)
            archive.extract(member, folder)
            is_script = member.isfile() and path.parent.name == "bin" and prefixes.is_a_script(path)
            if environment and is_script:
                old, new = map(os.fsencode, (environment, mirrored(environment, folder)))
                path.write_bytes(path.read_bytes().replace(old, new))


@dataclasses.dataclass(frozen=True)
class Files:
    """Files and whole folders that do not change during a run."""

    paths: tuple[Path, ...]
    environment: Path | None = None  # That they were installed into. None: they are the suite's.
    left_out: frozenset[Path] = frozenset()

    def pack(self) -> bytes:
        return _packed(self.paths, follow_links=not self.environment, left_out=self.left_out)

    def unpack(self, packed: bytes, folder: Path) -> None:
        _unpack(packed, folder, self.environment)


@dataclasses.dataclass(frozen=True)
class Environment:
    """What the builds of one environment share. Building another commit may change it."""

    prefix: Prefix
    python: str  # Such as 3.11.
    state: str
    lent: tuple[tuple[str, str], ...]  # Names and versions.
    is_at_hand: bool  # The worker can read the client's environment, and borrows from that.

    @classmethod
    def of(cls, prefix: Prefix, is_at_hand: bool) -> "Environment":
        packages = prefix.shared / prefix.packages
        project = prefixes.normalized(prefix.project)
        installed = metadata.distributions(path=[str(packages)])
        versions = sorted((_name(package), package.version) for package in installed)
        state = digest([(name, version) for name, version in versions if name != project])
        of_jax = jax_versions([str(packages)])
        lent = sorted((name, version) for name, version in of_jax.items() if name != project)
        python = prefix.packages.parent.name.removeprefix("python")
        return cls(prefix.bare(), python, state, tuple(lent), is_at_hand)

    def pack(self) -> bytes:
        prefix, lent = self.prefix, [name for name, _ in self.lent]
        names = prefixes.dependency_files(prefix.shared, prefix.packages, [prefix.project, *lent])
        inside = (name for name in sorted(names) if not name.startswith(os.pardir))
        return _packed(prefix.shared / name for name in inside)

    def unpack(self, packed: bytes, folder: Path) -> None:
        """Makes an environment like the client's, with no commit in it."""
        source, target = self.prefix.shared, mirrored(self.prefix.shared, folder)
        python = source / "bin/python" if self.is_at_hand else sys.executable
        shutil.rmtree(target / self.prefix.packages, ignore_errors=True)
        subprocess.run([python, "-I", "-m", "venv", "--without-pip", target], check=True)
        _unpack(packed, folder, source)
        for entry in self._entries([str(source / self.prefix.packages)]):
            with contextlib.suppress(FileExistsError):  # NVIDIA's packages share one folder.
                (target / self.prefix.packages / entry.name).symlink_to(entry)

    def _entries(self, of_the_client: Sequence[str]) -> Iterator[Path]:
        """Yields the top files and folders of each package that the worker lends."""
        installed = _of_jax(of_the_client if self.is_at_hand else sys.path)
        for name, _ in self.lent:
            packages = Path(str(installed[name].locate_file("")))
            files = prefixes.recorded_files(packages, installed[name])
            tops = {file.partition(os.sep)[0] for file in files}
            yield from (packages / top for top in tops - {os.pardir, "__pycache__"})


Parcel = Files | Environment
