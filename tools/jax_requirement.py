"""Prints `jax`, with the extra for this machine's accelerator. The Makefile installs that."""

import os
import sys

from kbench.errors import KbenchError
from kbench.system import hardware

if __name__ == "__main__":
    try:
        extra = hardware.detect(os.environ).jax_extra
    except KbenchError as error:
        sys.exit(f"kbench: {error}")
    print(f"jax[{extra}]" if extra else "jax")
