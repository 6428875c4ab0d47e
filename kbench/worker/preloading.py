"""What a fork server imports once, so that its forks need not."""

import contextlib
import importlib
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from asv_runner._aux import update_sys_path

from ..system.processes import Refusal, packages_for_forks
from .base import NEEDS_THE_BUILD


class Withhold:
    """An import hook that refuses these modules, and remembers that it was asked."""

    def __init__(self, modules: Collection[str]) -> None:
        self._modules, self.asked = modules, False

    def find_spec(self, name: str, *_: Any) -> None:
        if name in self._modules:
            self.asked = True
            raise Refusal(NEEDS_THE_BUILD, name)


def import_suite(
    root: str, left_to_forks: Collection[str], withheld: Collection[str]
) -> set[str] | None:
    """The pool's `Preload`. A module that needs a withheld package is left to the forks too."""
    update_sys_path(root)
    suite = Path(root)
    for path in sorted(suite.rglob("*.py"), key=lambda path: path.with_suffix("").parts):
        if not (path.parent / "__init__.py").exists():
            continue
        name = ".".join(path.relative_to(suite.parent).with_suffix("").parts)
        before, hook = set(sys.modules), Withhold([*withheld, *left_to_forks])
        sys.meta_path.insert(0, hook)  # type: ignore[arg-type]
        with contextlib.suppress(Refusal, Exception):  # Its own cases will report the error.
            importlib.import_module(name.removesuffix(".__init__"))
        sys.meta_path.remove(hook)  # type: ignore[arg-type]
        if hook.asked:
            for module in sorted(sys.modules.keys() - before, reverse=True):
                if module.partition(".")[0] == suite.name:
                    parent, _, child = module.rpartition(".")
                    vars(sys.modules.get(parent, hook)).pop(child, None)
                    del sys.modules[module]
    return packages_for_forks()
