"""What asv runs in an environment to list or check the suite, in the place of its own script.

The suite imports kbench, which has to be this one and not the measured commit's.
"""

import os
import sys
from pathlib import Path

from asv_runner._aux import update_sys_path
from asv_runner.check import _check
from asv_runner.discovery import _discover

if __name__ == "__main__":
    here = Path(__file__).parent
    others = [path for path in sys.path if Path(path) != here.resolve()]
    sys.path[:] = [*filter(None, os.environ.get("ASV_PYTHONPATH", "").split(os.pathsep)), *others]
    update_sys_path(str(here.parent))
    {"discover": _discover, "check": _check}[sys.argv[1]](sys.argv[2:])
