"""An arm of an experiment: one of the things that are compared."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

from ..system.digests import digest
from ..system.ownership import packages_in
from ..system.prefixes import Prefix
from .cases import Case


@dataclasses.dataclass(frozen=True, eq=False)
class Arm:
    """One commit in one environment. Commits whose installed files are equal have one `build`."""

    title: str
    python: str
    variables: Mapping[str, str]
    commit: str = ""
    # The files that the commit installs, laid out as in an environment. None: nothing is built.
    build: Path | None = None
    withheld: tuple[str, ...] = ()  # Packages that may not be imported.
    prefix: Prefix | None = None  # None: it runs in the environment of `python`, as that is.
    # asv's variables that name the commit's source and wheel.
    build_variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    declared: tuple[str, ...] = ()  # The variables that asv's matrix and the labels set.
    # For `--cases`: what this arm runs when it is asked for a case.
    substitutes: Mapping[Case, Case] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def runtime(self) -> str:
        """Arms that differ in this share no interpreter and no result."""
        return digest([self.python, *sorted(self.variables.items())])

    @property
    def packages(self) -> Path | None:
        """The folder from which a process imports the build."""
        return self.prefix.site_packages if self.build and self.prefix else self.build

    @property
    def built_packages(self) -> Path | None:
        """The folder that has the build's packages, and no dependency that it shares."""
        return self.build / self.prefix.packages if self.build and self.prefix else self.build

    @property
    def environments(self) -> list[Path]:
        """The folders that hold what is installed for it."""
        if not self.prefix:
            return [Path(self.python).absolute().parent.parent / "lib"]
        return [self.prefix.shared, self.prefix.shared.resolve(), self.prefix.path]

    @property
    def own_python(self) -> str:
        return self.prefix.moved(self.python) if self.prefix else self.python

    @property
    def own_variables(self) -> dict[str, str]:
        moved = self.prefix.moved if self.prefix else str
        commit = {"ASV_COMMIT": self.commit} if self.commit else {}
        return (
            {name: moved(value) for name, value in self.variables.items()}
            | commit
            | {**self.build_variables}
        )

    def without_project(self) -> "Arm":
        if not self.built_packages:
            return self
        withheld = tuple(sorted(packages_in(self.built_packages)))
        prefix = self.prefix and self.prefix.bare()
        return Arm(self.title, self.python, self.variables, withheld=withheld, prefix=prefix)
