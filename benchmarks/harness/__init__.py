"""kbench.harness as kernellib's suite uses it, and under the names that released suites import."""

import importlib
import pkgutil
import sys

import kbench.harness
from kbench.harness import *  # noqa: F403

_OWN = {module.name for module in pkgutil.iter_modules(sys.modules[__name__].__path__)}
for _name in {module.name for module in pkgutil.iter_modules(kbench.harness.__path__)} - _OWN:
    _moved = importlib.import_module(f"kbench.harness.{_name}")
    sys.modules[f"{__name__}.{_name}"] = globals()[_name] = _moved

from .library import kl  # noqa: E402
from .workload import Workload  # type: ignore[assignment]  # noqa: E402, F401

__all__ = [*kbench.harness.__all__, "kl"]
