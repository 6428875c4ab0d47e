"""The JAX primitive behind every op.

An op stays one equation through `grad` and `vmap`. Its implementation is chosen when the program
is lowered, since only then is the platform known, and so only that one is ever traced.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from kernellib.backends import compat, modes, sharding
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.op import Apply, Op, Request
from kernellib.backends.options import KernelOptions
from kernellib.backends.selection import TUNED, Choice, select
from kernellib.backends.sharding import Arrays, Dims, Split

kernel_p = Primitive("kernellib")
kernel_p.multiple_results = True
compat.require_devices_when_lowering(kernel_p)


@dataclasses.dataclass(frozen=True)
class Call:
    """An op with its request. Operands and results have `batch_rank` more axes than the op's."""

    op: Op
    request: Request
    interpret: bool
    batch_rank: int = 0

    def element(self, operand: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(operand.shape[self.batch_rank :], operand.dtype)

    def dims(self, operands: Sequence[Any]) -> Dims:
        leading = tuple(f"mapped{axis}" for axis in range(self.batch_rank))
        return self.op.dims(*map(self.element, operands)).behind(leading)

    def mapped(self, function: Any) -> Any:
        for _ in range(self.batch_rank):
            function = jax.vmap(function)
        return function

    def apply(self, op: Op, *operands: jax.Array) -> Arrays:
        # Tiles are named for one kernel, and a gradient may use another.
        request = (
            self.request if type(op) is type(self.op) else Request(self.request.implementation)
        )
        return _bind(Call(op, request, self.interpret), operands)

    def on_shard(self, split: Split, operands: Arrays) -> Arrays:
        apply: Apply = self.apply
        return self.mapped(lambda *xs: self.op.on_shard(apply, split, xs))(*operands)

    def run(self, platform: str, operands: Arrays, spread: bool = False) -> tuple[Arrays, Choice]:
        """Traces the implementation. `spread`: the compiler is yet to partition the operands."""

        def attempt(implementation: str, module: ModuleType) -> Arrays:
            if spread and platform == "tpu" and implementation != "xla":
                raise UnsupportedError(
                    "libtpu cannot partition a kernel; use shard_map or a mesh with explicit axes"
                )
            run = functools.partial(self.op.run, module)
            if implementation.startswith("mosaic"):
                options = KernelOptions(self.interpret, self.request.tiles)
                run = functools.partial(run, options=options)
            if not self.batch_rank:
                return run(operands)
            batch = operands[0].shape[: self.batch_rank]
            flat = [x.reshape(math.prod(batch), *self.element(x).shape) for x in operands]
            return [x.reshape(*batch, *x.shape[1:]) for x in lax.map(run, flat)]

        op, requested = self.op, self.request.implementation
        return select(op.name, op.package, requested, platform, self.interpret, attempt)


def apply(op: Op, request: Request, *operands: jax.Array) -> Arrays:
    is_mosaic = request.implementation in ("mosaic_tpu", "mosaic_gpu")
    return _bind(Call(op, request, is_mosaic and modes.is_interpreting()), operands)


def _bind(call: Call, operands: Arrays) -> Arrays:
    types = [jax.typeof(operand) for operand in operands]
    for mesh in (jax.sharding.get_abstract_mesh(), *(type_.sharding.mesh for type_ in types)):
        if compat.needs_shard_map(mesh, types):
            return sharding.partition_explicit(call.on_shard, call.dims(operands), mesh, operands)
        if not mesh.empty:
            break
    # Under shard_map, the transpose of this cast is the sum that a replicated operand needs.
    varying = frozenset().union(*(type_.mat.varying for type_ in types))
    lacking = (tuple(varying - type_.mat.varying) for type_ in types)
    operands = [
        lax.pcast(operand, axes, to="varying") if axes else operand
        for operand, axes in zip(operands, lacking, strict=True)
    ]
    return kernel_p.bind(*operands, call=call)


@functools.cache
def _interpreter_effects() -> Any:
    return jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))().effects


@kernel_p.def_effectful_abstract_eval
def _abstract_eval(*operands: Any, call: Call) -> tuple[list[Any], Any]:
    first = operands[0]
    replicated = first.sharding.update(spec=jax.P())
    results = [
        jax.core.ShapedArray(
            first.shape[: call.batch_rank] + result.shape,
            result.dtype,
            sharding=replicated,
            manual_axis_type=first.mat,
        )
        for result in call.op.results(*map(call.element, operands))
    ]
    return results, _interpreter_effects() if call.interpret else frozenset()


@functools.partial(jax.jit, static_argnums=0)
def _compiled(call: Call, *operands: jax.Array) -> Arrays:
    return kernel_p.bind(*operands, call=call)


@kernel_p.def_impl
def _eager(*operands: jax.Array, call: Call) -> Arrays:
    with jax.disable_jit(False):
        return _compiled(call, *operands)


def _is_partitioned_later(context: Any) -> bool:
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) != set(context.mesh.axis_names)
    return isinstance(context, mlir.ShardingContext) and context.num_devices > 1


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
    def traced(*operands: jax.Array) -> Arrays:
        spread = _is_partitioned_later(ctx.module_context.axis_context)
        if not spread or platform == "tpu":  # libtpu has no custom partitioning.
            return call.run(platform, operands, spread)[0]
        # A refusal raised from inside the compiler would lose its type.
        jax.eval_shape(lambda *arrays: call.run(platform, arrays)[0], *operands)
        return sharding.partition_auto(call.on_shard, call.dims(operands), operands)

    plain = [x.update(manual_axis_type=jax.sharding.ManualAxisType()) for x in ctx.avals_in]
    inner = ctx.replace(avals_in=plain)
    with compat.ignore_varying_axes():
        results = mlir.lower_fun(traced)(inner, *values)
    ctx.set_tokens_out(inner.tokens_out)
    return results


def _or_none(tangent: Any) -> jax.Array | None:
    return None if isinstance(tangent, ad.Zero) else tangent


def _jvp(primals: Arrays, tangents: Sequence[Any], *, call: Call) -> tuple[Arrays, Sequence[Any]]:
    results = _bind(call, primals)
    terms = []
    for group in call.op.linear_in:
        if not all(isinstance(tangents[i], ad.Zero) for i in group):
            varied = {i: ad.instantiate_zeros(tangents[i]) for i in group}
            terms.append(_bind(call, [varied.get(i, x) for i, x in enumerate(primals)]))
    if not terms:
        given = call.mapped(call.op.selected_tangents)(results, [*map(_or_none, tangents)])
        zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        return results, [*given, *zeros[len(given) :]]
    return results, [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> Sequence[Any]:
    wanted = {i: call.element(x.aval) for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def transpose(cotangents: Arrays, known: Sequence[Any]) -> list[Any]:
        merged = [wanted.get(i, operand) for i, operand in enumerate(known)]
        pulled_back = call.op.transpose(call.apply, cotangents, merged)
        return [x if i in wanted else None for i, x in enumerate(pulled_back)]

    known = [None if i in wanted else operand for i, operand in enumerate(operands)]
    return call.mapped(transpose)([ad.instantiate_zeros(x) for x in cotangents], known)


def _vmap(operands: Arrays, axes: Sequence[int | None], *, call: Call) -> tuple[Arrays, Any]:
    if not call.batch_rank and (folded := call.op.vmap(call.apply, operands, axes)):
        return folded
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    stacked = [batching.bdim_at_front(operand, axis, size) for operand, axis in pairs]
    results = _bind(dataclasses.replace(call, batch_rank=call.batch_rank + 1), stacked)
    return results, [0] * len(results)


for _platform in TUNED:
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
mlir.register_lowering(kernel_p, functools.partial(_lower, "this platform"))
ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
batching.primitive_batchers[kernel_p] = _vmap
