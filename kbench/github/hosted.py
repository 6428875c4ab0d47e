"""A runner that is new for every job, as one of asv's machines."""

import os
import re
from pathlib import Path

from asv import util
from asv.machine import Machine, MachineCollection


def name() -> str:
    """GitHub hands out several models of CPU under one label, and each is a machine."""
    hardware = f"ci {os.cpu_count()}x {util.get_cpu_info()}"
    return "-".join(re.findall(r"[a-z0-9]+", hardware.lower()))


def describe_as_before(results: Path) -> None:
    """Otherwise each new kernel, and the memory that it leaves, would start a new series."""
    if (stored := results / name() / "machine.json").exists():
        MachineCollection.save(name(), util.load_json(str(stored), Machine.api_version))
