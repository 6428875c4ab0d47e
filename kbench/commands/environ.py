"""The one place in the command that touches `os.environ`.

Everything else is given the `Settings` that are read here. What is written here is only for the
programs that asv starts, which inherit this process's variables.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping

from ..project.settings import SCHEDULER, Settings
from ..system import cores, locks, sweeper

# What `git rev-parse --local-env-vars` lists, less those that only carry configuration.
OF_A_GIT_HOOK = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_IMPLICIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_QUARANTINE_PATH"),
    *("GIT_GRAFT_FILE", "GIT_SHALLOW_FILE", "GIT_REPLACE_REF_BASE", "GIT_PREFIX", "GIT_CONFIG"),
)


def read() -> Settings:
    # With these set, asv's checkouts would be made in the user's own index and tree.
    for name in OF_A_GIT_HOOK:
        os.environ.pop(name, None)
    return Settings(dict(os.environ))


@contextlib.contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextlib.contextmanager
def machine_to_ourselves(settings: Settings, notify: locks.Notify) -> Iterator[Settings]:
    """Waits for other runs, and yields settings under which nothing outlives this one."""
    is_shared, usual = bool(settings.get(SCHEDULER)), tempfile.tempdir
    with locks.machine_to_ourselves(settings.lock, notify, is_shared) as folder:
        swept = {"TMPDIR": folder, sweeper.MARK: folder}
        tempfile.tempdir = folder
        try:
            with _exported(swept), cores.within_the_quota():
                yield settings.with_variables(swept)
        finally:
            tempfile.tempdir = usual
