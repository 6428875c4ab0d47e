"""The private JAX names that the ops need, so that a JAX upgrade has one place to mend."""

import contextlib
from typing import Any

from jax._src import config, dispatch
from jax.extend.core import Primitive


def require_devices_when_lowering(primitive: Primitive) -> None:
    """JAX tells a lowering rule its devices only on request, and custom partitioning needs them."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def ignore_varying_axes() -> contextlib.AbstractContextManager[Any]:
    """Turns off `shard_map`'s type checks, which a kernel on one shard has no use for."""
    return config._check_vma(False)
