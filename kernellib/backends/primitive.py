"""The JAX primitive behind every op.

An op stays one equation through `grad` and `vmap`. Its implementation is chosen when the program
is lowered, since only then is the platform known, and so only that one is ever traced.

The equation's one parameter is a `Call`. A `vmap` that the op does not absorb adds a *level* to
it: a leading axis on the operands that are mapped, and on no others. An *element* is the call at
one index of every level, which is what the op's own rules are written for. The rules here extend
them to the levels.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from kernellib.backends import compat, modes, sharding, tuning
from kernellib.backends.checks import Tiles
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.levels import Level
from kernellib.backends.op import Apply, Op, Request
from kernellib.backends.options import KernelOptions
from kernellib.backends.placement import placed_like
from kernellib.backends.selection import KERNELS, Choice, select
from kernellib.backends.sharding import Arrays, Dims, Split

kernel_p = Primitive("kernellib")
kernel_p.multiple_results = True
compat.require_devices_when_lowering(kernel_p)


def _label_of_level(depth: int) -> str:
    """Returns the label that a level's axis has in `Dims` and in a `Split`."""
    return f"mapped{depth}"


@dataclasses.dataclass(frozen=True)
class Call:
    """An op with its request, and with the axes that `vmap` has added, outermost first."""

    op: Op
    request: Request
    interpret: bool
    levels: tuple[Level, ...] = ()
    # For each enclosing `vmap`, innermost first: whether its level is to be summed.
    # `_transpose` sets this, and `_vmap` takes one entry each time it adds a level.
    to_sum: tuple[bool, ...] = ()

    def element_types(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        """Returns the operands' types without the axes of the levels."""
        types = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
        for level in self.levels:
            types = level.without(types)
        return types

    def results(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        """Returns the results' types, which have a leading axis for each level not summed."""
        element_results = self.op.results(*self.element_types(operands))
        batch_shape = []
        for level in self.levels:
            if not level.summed:
                batch_shape.append(level.size(operands))
            operands = level.without(operands)
        return [
            jax.ShapeDtypeStruct((*batch_shape, *result.shape), result.dtype)
            for result in element_results
        ]

    def dims(self, operands: Sequence[Any]) -> Dims:
        """Returns the op's labels for its dimensions, with those of the levels in front."""
        dims = self.op.dims(*self.element_types(operands))
        for depth in reversed(range(len(self.levels))):
            level = self.levels[depth]
            dims = dims.behind(_label_of_level(depth), level.operands, results=not level.summed)
        return dims

    def apply(self, op: Op, *operands: jax.Array) -> Arrays:
        """Returns the results of `op` on one element, by the implementation asked of this call."""
        request = self.request
        if type(op) is not type(self.op):
            # Tiles are named for one kernel, and a gradient may use another.
            request = Request(request.implementation)
        return _bind(Call(op, request, self.interpret, to_sum=self.to_sum), operands)

    def on_shard(self, split: Split, operands: Arrays) -> Arrays:
        """Returns one device's part of the results, given its part of the operands.

        Where a summed level is cut, each device sums the elements that it holds. The sum over
        the whole level is then the `psum` of these over the mesh axes that cut it.
        """
        levels = {_label_of_level(depth): level for depth, level in enumerate(self.levels)}
        summed_labels = [label for label, level in levels.items() if level.summed]
        only_levels_are_cut = split.keys() <= levels.keys()
        if summed_labels and only_levels_are_cut:
            # Each element is whole, so the call keeps its levels and the op may yet fold the sum.
            results = _bind(self, operands)
        else:
            run: Any = functools.partial(self.op.on_shard, self.apply, split)
            for level in reversed(self.levels):
                run = functools.partial(level.loop, run) if level.summed else level.vmap(run)
            results = run(list(operands))
        summed_axes = tuple(axis for label in summed_labels for axis in split.get(label, ()))
        return lax.psum(results, summed_axes) if summed_axes else results

    def _over_levels(self, run_op: Apply, levels: Sequence[Level], operands: Arrays) -> Arrays:
        """Returns the results for all elements. Each level is a loop, unless the op folds it.

        Only the innermost level can be folded into one call of the kernel.
        """
        if not levels:
            return run_op(self.op, *operands)
        outermost, *inner_levels = levels
        if not inner_levels and all(operand.size for operand in operands):
            # A kernel that refuses the folded call may still serve each element.
            with contextlib.suppress(UnsupportedError):
                folded = self.op.fold(run_op, operands, outermost)
                if folded:
                    return folded
        run_inner_levels = functools.partial(self._over_levels, run_op, inner_levels)
        return outermost.loop(run_inner_levels, operands)

    def run(self, platform: str, operands: Arrays, spread: bool = False) -> tuple[Arrays, Choice]:
        """Traces an implementation, and returns its results and why it was chosen.

        `spread` says that the compiler is yet to partition the operands.
        """

        def attempt(implementation: str, module: ModuleType, tuned_tiles: Tiles) -> Arrays:
            if spread and platform == "tpu" and implementation != "xla":
                raise UnsupportedError(
                    "libtpu cannot partition a kernel; use shard_map or a mesh with explicit axes"
                )
            options = KernelOptions(self.interpret, self.request.tiles or tuned_tiles)
            keywords = {"options": options} if implementation.startswith("mosaic") else {}

            def run_op(op: Op, *arrays: jax.Array) -> Arrays:
                return op.run(module, arrays, **keywords)

            return self._over_levels(run_op, self.levels, operands)

        op = self.op
        requested = self.request.implementation
        may_use_tuning = not (requested or self.request.tiles or self.levels)
        measured = tuning.lookup(op, operands, platform) if may_use_tuning else None
        why_xla = op.why_xla_is_faster(platform, *self.element_types(operands))
        return select(
            op.name, op.package, requested, platform, self.interpret, attempt, measured, why_xla
        )


def apply(op: Op, request: Request, *operands: jax.Array) -> Arrays:
    """Returns the results of `op`. This is how a public function enters the primitive."""
    is_mosaic = request.implementation in ("mosaic_tpu", "mosaic_gpu")
    interpret = is_mosaic and modes.is_interpreting()
    return _bind(Call(op, request, interpret), operands)


def _bind(call: Call, operands: Arrays) -> Arrays:
    """Returns the call's results, from inside a `shard_map` if the mesh has explicit axes."""
    types = [jax.typeof(operand) for operand in operands]
    # The first mesh that is not empty decides: the context's, or else an operand's.
    operand_meshes = [type_.sharding.mesh for type_ in types]
    for mesh in (jax.sharding.get_abstract_mesh(), *operand_meshes):
        if compat.needs_shard_map(mesh, types):
            return sharding.partition_explicit(call.on_shard, call.dims(operands), mesh, operands)
        if not mesh.empty:
            break
    return kernel_p.bind(*_varying_alike(operands, types), call=call)


def _varying_alike(operands: Arrays, types: Sequence[Any]) -> Arrays:
    """Returns the operands, each cast to vary over every manual mesh axis that any of them does.

    Under `shard_map`, every device uses a replicated operand, so its gradient is the sum of the
    devices' gradients. The cast supplies that sum: JAX transposes it to a `psum`
    (`_pvary_transpose_rule` in jax/_src/lax/parallel.py).
    """
    varying_axes = frozenset().union(*(type_.mat.varying for type_ in types))
    cast_operands = []
    for operand, type_ in zip(operands, types, strict=True):
        missing_axes = tuple(varying_axes - type_.mat.varying)
        if missing_axes:
            cast_operands.append(lax.pcast(operand, missing_axes, to="varying"))
        else:
            cast_operands.append(operand)
    return cast_operands


@functools.cache
def _interpreter_effects() -> Any:
    """Returns the effects of an ordered `io_callback`, which the Mosaic interpreters make.

    The equation must declare them before its kernel is traced, to be given their token when it is
    lowered. The effect is private to JAX, so it is read from a traced callback.
    """

    def call_back() -> None:
        io_callback(lambda: None, None, ordered=True)

    return jax.make_jaxpr(call_back)().effects


@kernel_p.def_effectful_abstract_eval
def _abstract_eval(*operands: Any, call: Call) -> tuple[list[Any], Any]:
    """Returns the results' types and the call's effects.

    `_bind` has left no operand cut over an explicit axis, and has made all vary over the same
    manual axes. So the first operand speaks for all.
    """
    first = operands[0]
    replicated = first.sharding.update(spec=jax.P())
    results = [
        jax.core.ShapedArray(
            result.shape,
            result.dtype,
            sharding=replicated,
            manual_axis_type=first.mat,
        )
        for result in call.results(operands)
    ]
    effects = _interpreter_effects() if call.interpret else frozenset()
    return results, effects


@functools.partial(jax.jit, static_argnums=0)
def _compiled(call: Call, *operands: jax.Array) -> Arrays:
    """Returns the results of a program that holds this one equation."""
    return kernel_p.bind(*operands, call=call)


@kernel_p.def_impl
def _eager(*operands: jax.Array, call: Call) -> Arrays:
    """Returns the results of a call outside `jit`, which is compiled all the same.

    With `jit` disabled, `_compiled` would bind the primitive eagerly and come back here for ever.
    `apply_primitive` in jax/_src/dispatch.py enables it in the same way.
    """
    with jax.disable_jit(False):
        return _compiled(call, *operands)


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
    """Returns the MLIR values of the results, from the implementation chosen for `platform`."""

    def run_whole(*operands: jax.Array) -> Arrays:
        results, _ = call.run(platform, operands)
        return results

    def traced(*operands: jax.Array) -> Arrays:
        spread = sharding.is_partitioned_later(ctx.module_context.axis_context)
        if not spread or platform == "tpu":  # libtpu has no custom partitioning.
            results, _ = call.run(platform, operands, spread)
            return results
        # The compiler traces the shards, and a refusal raised from inside it would lose its type.
        # So the call is first traced whole, only to raise that refusal here.
        jax.eval_shape(run_whole, *operands)
        return sharding.partition_auto(call.on_shard, call.dims(operands), operands)

    return compat.lower_on_each_shard(traced, ctx, *values)


def _linear_term(
    call: Call, group: Sequence[int], primals: Arrays, tangents: Sequence[Any]
) -> Arrays:
    """Returns the call's results with the operands in `group` replaced by their tangents."""
    operands = list(primals)
    for index in group:
        operands[index] = ad.instantiate_zeros(tangents[index])
    for index in call.op.weights:
        if index in group:
            # `placed_like` is its own transpose, so this shards the gradient like the weights.
            operands[index] = placed_like(operands[index], primals[index])
    return _bind(call, operands)


def _nonlinear_term(
    call: Call, primals: Arrays, results: Arrays, tangents: Sequence[Any]
) -> Arrays:
    """Returns the tangents that the op's own `jvp` gives, mapped over the levels."""
    rule: Any = functools.partial(call.op.jvp, call.apply)
    for level in reversed(call.levels):
        rule = jax.vmap(rule, in_axes=(level.axes, 0, level.axes))
    return rule(list(primals), results, tangents)


def _jvp(primals: Arrays, tangents: Sequence[Any], *, call: Call) -> tuple[Arrays, Sequence[Any]]:
    """Returns the results and their tangents.

    The tangent of f is the sum of its partial derivatives, each applied to its operands' tangents.
    A linear map is its own derivative. So where f is linear in a group of operands, that group's
    term is f again, with the group's tangents in place of its values. For a product f(a, b), with
    the groups (a) and (b), this gives df = f(da, b) + f(a, db). A group is linear only as a whole,
    so a member that does not vary is given zeros. The op's `jvp` gives one more term, for all the
    operands that are in no group.
    """
    results = _bind(call, primals)
    perturbed = {index for index, tangent in enumerate(tangents) if _is_perturbed(tangent)}

    terms = []
    for group in call.op.linear_in:
        if perturbed.intersection(group):
            terms.append(_linear_term(call, group, primals, tangents))
    nonlinear = perturbed.difference(*call.op.linear_in)
    if nonlinear:
        nonlinear_tangents = [
            tangent if index in nonlinear else None for index, tangent in enumerate(tangents)
        ]
        terms.append(_nonlinear_term(call, primals, results, nonlinear_tangents))

    result_tangents: list[Any] = []
    for index, result in enumerate(results):
        # The op's `jvp` may give the tangents of its first results only.
        addends = [term[index] for term in terms if index < len(term)]
        if addends:
            result_tangents.append(functools.reduce(jnp.add, addends))
        else:
            result_tangents.append(ad.Zero(jax.typeof(result).to_tangent_aval()))
    return results, result_tangents


def _is_perturbed(tangent: Any) -> bool:
    """Returns false for a symbolic zero, and for an integer's tangent, which has dtype float0."""
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.float0


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> Sequence[Any]:
    """Returns a cotangent for each operand that JAX passes as undefined, and `None` for the rest.

    The op's `transpose` pulls back one element. Write A[i] for the linear map of element i of a
    level, A[i]' for its transpose, and dy for the results' cotangent:

        the operand is mapped:    y[i] = A[i] x[i]    so  dx[i] = A[i]' dy[i]
        the operand is shared:    y[i] = A[i] x       so  dx = the sum over i of A[i]' dy[i]

    If the level is itself summed, y is the sum of the y[i], and every dy[i] is the same dy. So
    the transpose over a level is a `vmap` of the element's, and then a sum for a shared operand.

    That would hold a copy of a shared operand's gradient for each element. Where the pull-back is
    a single `apply`, the sum moves inside it: `to_sum` has `_vmap` add a summed level to that
    call, whose results then have no axis for it.
    """
    wanted = [index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    known = list(operands)
    shaped = list(operands)
    for index in wanted:
        known[index] = None
        shaped[index] = operands[index].aval
    element_types = call.element_types(shaped)

    inner_levels_first = call.levels[::-1]
    is_one_apply = len(wanted) == 1 and wanted[0] in call.op.pulled_back_by_apply
    to_sum = tuple(is_one_apply and not level.operands[wanted[0]] for level in inner_levels_first)
    # With nothing to sum, an empty `to_sum` leaves `_vmap` free to use the op's own rule.
    summing_call = dataclasses.replace(call, to_sum=to_sum if any(to_sum) else ())

    def transpose_element(cotangents: Arrays, known: Sequence[Any]) -> Arrays:
        arguments = list(known)
        for index in wanted:
            arguments[index] = element_types[index]
        pulled_back = call.op.transpose(summing_call.apply, cotangents, arguments)
        return [pulled_back[index] for index in wanted]

    rule: Any = transpose_element
    for level, apply_sums in zip(inner_levels_first, to_sum, strict=True):
        rule = functools.partial(_transpose_level, rule, level, apply_sums, wanted)
    dense_cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    gradients = rule(dense_cotangents, known)
    gradient_of = dict(zip(wanted, gradients, strict=True))
    return [gradient_of.get(index) for index in range(len(operands))]


def _transpose_level(
    inner_rule: Callable[[Arrays, Sequence[Any]], Arrays],
    level: Level,
    apply_sums: bool,
    wanted: Sequence[int],
    cotangents: Arrays,
    known: Sequence[Any],
) -> Arrays:
    """Returns the gradients of the `wanted` operands over one level, as `_transpose` derives them.

    `apply_sums` says that `inner_rule` gives a gradient that is already summed over the level.
    """
    cotangent_axis = None if level.summed else 0
    gradient_axis = None if apply_sums else 0
    mapped_rule = jax.vmap(inner_rule, in_axes=(cotangent_axis, level.axes), out_axes=gradient_axis)
    gradients = []
    for index, gradient in zip(wanted, mapped_rule(cotangents, known), strict=True):
        is_shared = not level.operands[index]
        needs_sum = is_shared and not apply_sums and gradient is not None
        gradients.append(gradient.sum(0) if needs_sum else gradient)
    return gradients


def _vmap(operands: Arrays, axes: Sequence[int | None], *, call: Call) -> tuple[Arrays, Any]:
    """Returns the results of a mapped call, and the axis along which each is mapped.

    The op's own rule is tried first, if the call is one element with no sum pending. Otherwise the
    mapped axis becomes the outermost level. JAX applies the rule of the innermost `vmap` first
    (`BatchTrace.process_primitive` runs it under the parent trace), which is why a new level goes
    in front and `to_sum` is consumed from its start.
    """
    if not call.levels and not call.to_sum:
        folded = call.op.vmap(call.apply, operands, axes)
        if folded:
            return folded
    is_mapped = tuple(axis is not None for axis in axes)
    is_summed = call.to_sum[0] if call.to_sum else False
    level = Level(is_mapped, is_summed)
    mapped_axis_first = [
        operand if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    mapped_call = dataclasses.replace(call, levels=(level, *call.levels), to_sum=call.to_sum[1:])
    results = _bind(mapped_call, mapped_axis_first)
    result_axis = None if is_summed else 0
    return results, [result_axis] * len(results)


for _platform in KERNELS:
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
mlir.register_lowering(kernel_p, functools.partial(_lower, "this platform"))
ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
batching.primitive_batchers[kernel_p] = _vmap
