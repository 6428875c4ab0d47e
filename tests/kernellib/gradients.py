"""Differentiates a `Case`, and varies its arguments."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.kernellib.cases import CASES

DIFFERENTIABLE = [name for name, case in CASES.items() if case.has_gradient]


def of_floats(function, args):
    """`function` of the float arguments alone, giving its float results; and those arguments."""
    places = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]

    def restricted(*floats):
        given = dict(zip(places, floats, strict=True))
        results = function(*(given.get(i, x) for i, x in enumerate(args)))
        return [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.floating)]

    return restricted, tuple(args[i] for i in places)


def variants(args):
    """Three calls' arguments, stacked. The floats differ between them."""
    return [np.stack([x, -x, 2 * x] if x.dtype.kind == "f" else [x] * 3) for x in args]


def gradient(case, implementation, args):
    function, floats = of_floats(case.function(implementation), args)

    def loss(floats):
        return sum(jnp.sin(y.astype(np.float32)).sum() for y in function(*floats))

    return jax.grad(loss)(floats)
