"""Lets a gradient lie where its operand lies, on a mesh with automatic axes."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from kernellib.backends import compat, sharding

# Its first operand, sharded like the second.
_placed_p = Primitive("kernellib_placed_like")
compat.require_devices_when_lowering(_placed_p)


def placed_like(x: jax.Array, model: jax.Array) -> jax.Array:
    mesh = jax.typeof(model).sharding.mesh
    if x.shape != model.shape or all(mesh.shape[axis] == 1 for axis in mesh.auto_axes):
        return x
    return _placed_p.bind(x, model)


def _vmap(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[Any, int | None]:
    return placed_like(*operands) if axes[0] == axes[1] else operands[0], axes[0]


def _lower(ctx: mlir.LoweringRuleContext, *values: Any) -> Any:
    context = ctx.module_context
    # libtpu has no custom partitioning.
    if "tpu" in context.platforms or not sharding.is_partitioned_later(context.axis_context):
        return values[:1]

    def tie(*operands: jax.Array) -> sharding.Arrays:
        labels = tuple(f"x{axis}" for axis in range(operands[0].ndim))
        dims = sharding.Dims((labels, labels), (labels,), stays=1)
        return sharding.partition_auto(lambda _, shards: shards[:1], dims, operands)

    return mlir.lower_fun(tie)(ctx, *values)


_placed_p.def_abstract_eval(lambda x, model: x)
_placed_p.def_impl(lambda x, model: jax.device_put(x, model.sharding))
mlir.register_lowering(_placed_p, _lower)
ad.defjvp(_placed_p, lambda tangent, x, model: placed_like(tangent, model), None)
ad.primitive_transposes[_placed_p] = lambda cotangent, x, model: [
    placed_like(ad.instantiate_zeros(cotangent), model),
    None,
]
batching.primitive_batchers[_placed_p] = _vmap
