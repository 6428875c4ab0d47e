"""The words in which a workload tells `kbench peers` of its rivals and its speed targets."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from .timing import Sampler

Peers: TypeAlias = Iterator[tuple[str, Callable[[], Any]]]
"""Names and calls. "PyTorch, widened" is another form of "PyTorch", and the fastest form counts."""
Yardsticks: TypeAlias = dict[str, Callable[[], Sampler]]

JAX = "JAX"
# Yardsticks that every workload has: its bytes or its arithmetic, at the machine's best rate.
READ, DENSE = "a read of as many bytes", "a dense product"


@dataclasses.dataclass(frozen=True)
class Target:
    """`ours` is to be `least` times as fast as `rival`, in the fastest of the rival's forms."""

    rival: str
    least: float
    ours: str = ""  # By default, the project's default implementation.
