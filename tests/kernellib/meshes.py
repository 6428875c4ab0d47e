"""Shards arguments over eight CPU devices, and finds the collectives in a compiled program."""

import re

import jax
from jax.sharding import AxisType, NamedSharding


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((4, 2), ("cut", "spare"), (axis_type,) * 2, devices=jax.devices("cpu"))


def specs(axes):
    return tuple(jax.P() if axis is None else jax.P(*[None] * axis, "cut") for axis in axes)


def shard(mesh, args, axes):
    return jax.device_put(tuple(args), tuple(NamedSharding(mesh, spec) for spec in specs(axes)))


def run_compiled(function, args):
    """The results, and the kinds of collective in the program."""
    compiled = jax.jit(function).lower(*args).compile()
    kinds = r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return compiled(*args), set(re.findall(kinds, compiled.as_text()))


def moved_shapes(text):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute"
    lines = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", text)
    return [
        tuple(map(int, x.split(","))) for line in lines for x in re.findall(r"\[([\d,]+)\]", line)
    ]
