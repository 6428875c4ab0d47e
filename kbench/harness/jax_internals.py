"""Every private or moved JAX name that the suite uses. A test resolves each one."""

import importlib
from typing import Any

# name -> the places where JAX releases keep it, newest first, as "module:attribute".
PLACES: dict[str, tuple[str, ...]] = {
    "BACKEND_COMPILE_EVENT": ("jax._src.dispatch:BACKEND_COMPILE_EVENT",),
    "backends_are_initialized": ("jax._src.xla_bridge:backends_are_initialized",),
    "are_hlo_shardings_equal": (
        "jax._src.op_shardings:are_hlo_shardings_equal",
        "jax._src.op_shardings:are_op_shardings_equal",
    ),
    "HloSharding": ("jaxlib.xla_client:HloSharding",),
    "OpSharding": ("jaxlib.xla_client:OpSharding",),
    "pjit_check_aval_sharding": ("jax._src.pjit:pjit_check_aval_sharding",),
    "shaped_abstractify": (
        "jax.api_util:shaped_abstractify",
        "jax._src.core:shaped_abstractify",
    ),
}


def __getattr__(name: str) -> Any:
    """Looks a name up on use, so that losing one fails only the benchmarks that need it."""
    if name not in PLACES:
        raise AttributeError(name)
    for place in PLACES[name]:
        module, attribute = place.split(":")
        try:
            return getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError):
            continue
    raise ImportError(f"this JAX has none of {', '.join(PLACES[name])}")
