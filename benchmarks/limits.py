"""What the machine can do at best: the roofs of the report's roofline."""

from kbench.harness import limits


class Xla(limits.Xla):
    """Plain JAX at its fastest. No kernellib code runs, so a step here is the machine's."""


class Blas(limits.Blas):
    """NumPy's BLAS, which can beat XLA on a CPU."""
