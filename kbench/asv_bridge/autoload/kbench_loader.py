"""Installed as `asv.plugins.kbench_loader`, where asv loads it by itself.

asv 0.6.6 looks for a plugin's name only among its own modules, unless it starts with a dot, and
passes over one that it does not find. This lets it find "kbench.plugin".
"""

import importlib
from typing import Any

from asv.plugin_manager import PluginManager


def setup() -> None:
    among_its_own = PluginManager._load_plugin_by_name

    def load(manager: Any, name: str) -> Any:
        is_ours = name.startswith("kbench.")
        return importlib.import_module(name) if is_ours else among_its_own(manager, name)

    PluginManager._load_plugin_by_name = load
