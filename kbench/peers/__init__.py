"""`kbench peers`: the installed kernels beside their peers and the machine's limits."""

from .command import add_arguments, main

__all__ = ["add_arguments", "main"]
