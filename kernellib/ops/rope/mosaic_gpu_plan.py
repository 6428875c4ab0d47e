"""How the GPU's rope kernel sees an array of any rank and axis order, and how it tiles it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from kernellib.backends import gpu
from kernellib.backends.options import KernelOptions
from kernellib.ops.rope.rotation import Rotation

_SHORT_SEQUENCE = 16


@dataclasses.dataclass(frozen=True)
class Plan:
    """x as `[batch * outer, rows, planes * inner, columns, vector]`, with positions `[batch, seq]`.

    Rows are the sequence and columns the features, or the other way round; whichever runs along the
    columns is counted in vectors. `outer` and `inner` count the heads that share their positions.
    Of the features, `turning` are first in their pair (or all of it, if partners are neighbours),
    and the last `still` are copied. Interleaved rows are seen as two planes, even and odd.
    """

    batch: int
    outer: gpu.Tiled
    seq: gpu.Tiled
    inner: gpu.Tiled
    features: int
    turning: gpu.Tiled
    still: int
    partner: Literal["neighbour", "second_half", "second_plane"]
    feature_minor: bool
    threads: gpu.Threads

    @property
    def planes(self) -> int:
        return 2 if self.partner == "second_plane" else 1

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = (self.seq.extent, self.features)[:: 1 if self.feature_minor else -1]
        outer, inner = self.batch * self.outer.extent, self.planes * self.inner.extent
        return outer, rows, inner, columns, self.threads.vector

    @property
    def tile(self) -> tuple[int, ...]:
        return self.threads.rows, self.threads.columns, self.threads.vector

    @property
    def seq_axes(self) -> tuple[int, ...]:
        return (0,) if self.feature_minor else (1, 2)

    @property
    def feature_axes(self) -> tuple[int, ...]:
        return (1, 2) if self.feature_minor else (0,)


def make_plan(
    x: jax.Array, positions: Sequence[jax.Array], rotation: Rotation, options: KernelOptions
) -> tuple[Plan, Sequence[jax.Array]]:
    """The plan, and the positions that go with it. x ends with its sequence or its features."""
    first, last = sorted((rotation.seq_axis, rotation.feature_axis))
    features, seq = x.shape[rotation.feature_axis], x.shape[rotation.seq_axis]
    batch = math.prod(positions[0].shape[:-1])
    outer = math.prod(x.shape[positions[0].ndim - 1 : first])
    inner = math.prod(x.shape[first + 1 : last])
    turning, still = len(rotation.frequencies), features - rotation.rotary_dim
    feature_minor = last == rotation.feature_axis or seq * inner == 1
    partner: Literal["neighbour", "second_half", "second_plane"] = "second_half"

    def cover(rows: int, columns: int, vector: int, widest: int = gpu.THREADS) -> gpu.Threads:
        if rotation.in_place:
            # Tiles must divide the axes, since an overlap would be turned twice.
            rows, columns = rows & -rows, columns & -columns
        return gpu.Threads.covering(rows, columns, vector, widest)

    if feature_minor:
        # A decode step has too few positions in a sequence to fill a tile: find rows elsewhere.
        if seq == 1:
            outer, inner = 1, outer * inner
        if outer == 1:
            batch, seq = 1, batch * seq
        if seq < _SHORT_SEQUENCE:
            rows = batch, outer, seq, inner
            positions = [jnp.broadcast_to(p.reshape(batch, 1, seq, 1), rows) for p in positions]
            batch, outer, seq, inner = 1, 1, math.prod(rows), 1
        if rotation.interleaved:
            partner, turning = "neighbour", rotation.rotary_dim
        vector = gpu.vector_length(x.dtype, turning, still)
        threads = cover(
            seq, turning if rotation.in_place else min(turning, still or turning), vector
        )
        features, turning, still = features // vector, turning // vector, still // vector
        seq_tile, feature_tile = threads.rows, threads.columns
    else:
        if rotation.interleaved:
            partner, features, still = "second_plane", features // 2, still // 2
        vector = gpu.vector_length(x.dtype, seq)
        down = turning if rotation.in_place else min(turning, still or turning)
        threads = cover(down, seq, vector, widest=16)
        seq //= vector
        feature_tile, seq_tile = threads.rows, threads.columns
    threads.require_busy(x)

    blocks = batch * outer * inner * (seq // seq_tile)
    sharing = inner if inner > 1 else outer
    usual = math.gcd(sharing, 4, gpu.floor_power_of_two(blocks // gpu.BUSY_BLOCKS))
    heads = min(gpu.tile_sizes(options, heads=usual)["heads"], sharing)
    heads = math.gcd(heads, sharing) if rotation.in_place else heads
    plan = Plan(
        batch=batch,
        outer=gpu.Tiled(outer, 1 if inner > 1 else heads),
        seq=gpu.Tiled(seq, seq_tile),
        inner=gpu.Tiled(inner, heads if inner > 1 else 1),
        features=features,
        turning=gpu.Tiled(turning, feature_tile),
        still=still,
        partner=partner,
        feature_minor=feature_minor,
        threads=threads,
    )
    return plan, positions
