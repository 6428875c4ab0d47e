"""The folders that the core can do without: cluster, github and peers.

The core imports none of them. It asks here for the few modules that plug into it.
"""

import importlib
from pathlib import Path
from typing import Any

from .errors import KbenchError


def is_present(module: str) -> bool:
    """Returns whether the folder of a module, such as "cluster.joining", is installed."""
    folder = module.partition(".")[0]
    return Path(__file__).with_name(folder).joinpath("__init__.py").exists()


def load(module: str) -> Any:
    if not is_present(module):
        raise KbenchError(f"this kbench has no folder {module.partition('.')[0]}")
    return importlib.import_module(f"{__package__}.{module}")
