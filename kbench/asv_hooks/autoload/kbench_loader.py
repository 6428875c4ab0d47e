"""Installed as `asv.plugins.kbench_loader`, where asv loads it by itself.

asv looks for a plugin's name only among its own modules, unless it starts with a dot, and passes
over one that it does not find. This lets it find "kbench.plugin", which checks asv's version. It
imports nothing of kbench for any other name, and touches only asv's public methods.
"""

import importlib
from typing import Any

from asv.plugin_manager import PluginManager


def setup() -> None:
    among_its_own = PluginManager.import_plugin

    def import_plugin(manager: Any, name: str) -> None:
        if name.startswith("kbench."):
            manager.init_plugin(importlib.import_module(name))
        else:
            among_its_own(manager, name)  # type: ignore[no-untyped-call]

    PluginManager.import_plugin = import_plugin  # type: ignore[method-assign]
