"""What a fork server imports once, so that its forks need not."""

import contextlib
import importlib
import mmap
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from asv_runner._aux import update_sys_path

from ..model.endings import NEEDS_THE_BUILD, Refusal


class Withhold:
    """An import hook that refuses these modules, and remembers that it was asked."""

    def __init__(self, modules: Collection[str]) -> None:
        self._modules = modules
        self._asked = mmap.mmap(-1, 1)  # Shared with this process's forks.

    @property
    def asked(self) -> bool:
        return bool(self._asked[0])

    @asked.setter
    def asked(self, value: bool) -> None:
        self._asked[0] = value

    def find_spec(self, name: str, *_: Any) -> None:
        if name in self._modules:
            self.asked = True
            raise Refusal(NEEDS_THE_BUILD, name)


def _forget(modules: Collection[str]) -> None:
    for module in sorted(modules, reverse=True):
        parent, _, child = module.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
        del sys.modules[module]


def import_suite(suite: Path, withheld: Collection[str]) -> None:
    """Imports the suite's modules, but for those that need one of the withheld ones."""
    update_sys_path(str(suite))
    for path in sorted(suite.rglob("*.py"), key=lambda path: path.with_suffix("").parts):
        if not (path.parent / "__init__.py").exists():
            continue
        name = ".".join(path.relative_to(suite.parent).with_suffix("").parts)
        loaded_before, hook = set(sys.modules), Withhold(withheld)
        sys.meta_path.insert(0, hook)
        with contextlib.suppress(Refusal, Exception):  # Its own cases will report the error.
            importlib.import_module(name.removesuffix(".__init__"))
        sys.meta_path.remove(hook)
        if hook.asked:
            loaded = sys.modules.keys() - loaded_before
            _forget([module for module in loaded if module.partition(".")[0] == suite.name])
