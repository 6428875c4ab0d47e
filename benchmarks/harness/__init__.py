"""kbench.harness and its modules, under the names that released suites import."""

import importlib
import pkgutil
import sys

import kbench.harness
from kbench.harness import *  # noqa: F403
from kbench.harness import __all__  # noqa: F401

for _module in pkgutil.iter_modules(kbench.harness.__path__):
    _moved = importlib.import_module(f"kbench.harness.{_module.name}")
    sys.modules[f"{__name__}.{_module.name}"] = globals()[_module.name] = _moved
