"""Runs an opaque kernel on each shard where it lies, from a labelling of its dimensions."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from kernellib.backends import compat

Labels: TypeAlias = tuple[str | None, ...]
MeshAxes: TypeAlias = tuple[str, ...]
Split: TypeAlias = Mapping[str, MeshAxes]
Arrays: TypeAlias = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Dims:
    """A label for each dimension, as in einsum. `None` marks one that a kernel needs whole."""

    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]
    # Where shardings disagree, this operand stays where it lies. A negative one is a result.
    stays: int = 0

    def behind(self, label: str, operands: Sequence[bool], results: bool) -> "Dims":
        """With one more leading dimension in those operands, and perhaps in the results."""
        pairs = zip(self.operands, operands, strict=True)
        return Dims(
            tuple((label,) * has + labels for labels, has in pairs),
            tuple((label,) * results + labels for labels in self.results),
            self.stays,
        )

    def split(
        self, mesh: Mesh | AbstractMesh, operands: Sequence[Any], results: Sequence[Any] = ()
    ) -> Split:
        """The mesh axes over which each label is cut. After `stays`, the first operand wins."""
        split: dict[str, MeshAxes] = {}
        arrays = list(zip(self.operands, operands, strict=True))
        known = arrays + list(zip(self.results, results, strict=False))
        for labels, operand in (
            [known[self.stays], *arrays] if results or self.stays > 0 else arrays
        ):
            spec = getattr(operand.sharding, "spec", ())
            for label, size, entry in zip(labels, operand.shape, spec, strict=False):
                if label is None or label in split or entry is None:
                    continue
                axes = entry if isinstance(entry, tuple) else (entry,)
                free = not any(axis in taken for axis in axes for taken in split.values())
                if free and size % math.prod(mesh.shape[axis] for axis in axes) == 0:
                    split[label] = axes
        return split

    def shardy_rule(self) -> tuple[str, dict[str, tuple[str, ...]]]:
        whole: list[str] = []

        def factor(label: str | None) -> str:
            if label is None:
                whole.append(label := f"whole{len(whole)}")
            return label

        left, right = (
            ", ".join(" ".join(map(factor, labels)) for labels in side)
            for side in (self.operands, self.results)
        )
        return f"{left} -> {right}", {"need_replication_factors": tuple(whole)}


def _shardings(mesh: Any, side: tuple[Labels, ...], split: Split) -> tuple[NamedSharding, ...]:
    specs = (PartitionSpec(*(label and split.get(label) for label in labels)) for labels in side)
    return tuple(NamedSharding(mesh, spec) for spec in specs)


def partition_explicit(
    on_shard: Callable[[Split, Arrays], Arrays], dims: Dims, mesh: AbstractMesh, operands: Arrays
) -> Arrays:
    """For meshes with explicit axes, where shardings are part of the operands' types."""
    types = [jax.typeof(operand) for operand in operands]
    split = dims.split(mesh, types)
    # The results lie as the first operand does, even where that has to move.
    outputs = _shardings(mesh, dims.results, dataclasses.replace(dims, stays=0).split(mesh, types))
    inputs = _shardings(mesh, dims.operands, split)
    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.shard_map(
            lambda *shards: tuple(on_shard(split, shards)),
            in_specs=tuple(sharding.spec for sharding in inputs),
            out_specs=tuple(sharding.spec for sharding in _shardings(mesh, dims.results, split)),
            axis_names=compat.mappable_explicit_axes(mesh),
        )(*jax.reshard(tuple(operands), inputs))
        return jax.reshard(results, outputs) if dims.stays > 0 else results


def is_partitioned_later(context: Any) -> bool:
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) != set(context.mesh.axis_names)
    return isinstance(context, mlir.ShardingContext) and context.num_devices > 1


def partition_auto(
    on_shard: Callable[[Split, Arrays], Arrays], dims: Dims, operands: Arrays
) -> Arrays:
    """For the other meshes, where only the compiler learns the shardings."""

    def partition(mesh: Mesh, arguments: Any, results: Any) -> tuple[Any, ...]:
        split = dims.split(mesh, arguments, results)

        def run(*shards: jax.Array) -> tuple[jax.Array, ...]:
            compat.drop_stack_frames()
            return tuple(on_shard(split, shards))

        return (
            mesh,
            run,
            _shardings(mesh, dims.results, split),
            _shardings(mesh, dims.operands, split),
        )

    # The jit hides the kernel's constants, which custom_partitioning does not accept.
    whole = jax.jit(lambda *arrays: tuple(on_shard({}, arrays)))
    partitioned = custom_partitioning(lambda *arrays: whole(*arrays))
    partitioned.def_partition(partition, sharding_rule=lambda *_: dims.shardy_rule())
    return partitioned(*operands)


def shard_start(axes: MeshAxes, shard_size: int) -> jax.Array:
    """Where this device's shard begins along a dimension that is cut over `axes`."""
    return lax.axis_index(axes).astype(np.int32) * shard_size


def stack_shards(summary: jax.Array, axes: MeshAxes) -> jax.Array:
    """Every device's small `summary`, in shard order, on every device."""
    mine = jnp.arange(lax.axis_size(axes), dtype=np.int32) == lax.axis_index(axes)
    mine = lax.expand_dims(mine, range(1, summary.ndim + 1))
    return lax.psum(jnp.where(mine, summary[None], jnp.zeros((), summary.dtype)), axes)
