"""Which of the files that a case reads are the suite's data."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ..system.digests import digest, file_digest
from ..system.ownership import Ownership

DIGITS = 10
# Code has a finer fingerprint of its own. The others are read by pytest, and hold the version.
NOT_DATA = "*.py", "*.pyc", "*.so", "pyproject.toml", "setup.cfg", "tox.ini", "*.*-info/*"


def may_be_data(path: Path, repository: Path) -> bool:
    """Hidden files are caches and local settings, and may hold a secret."""
    if not path.is_relative_to(repository) or any(map(path.match, NOT_DATA)):
        return False
    return not any(part.startswith(".") for part in path.relative_to(repository).parts)


@dataclasses.dataclass(frozen=True)
class SuiteData:
    repository: Path
    ownership: Ownership

    def digest(self, paths: Sequence[Path]) -> str:
        """Returns a digest of those that are the suite's data, or "" if none is."""
        files = {path for path in paths if may_be_data(path, self.repository) and path.is_file()}
        data = sorted(filter(self.ownership.is_the_suites, files))
        return digest(map(file_digest, data))[:DIGITS] if data else ""
