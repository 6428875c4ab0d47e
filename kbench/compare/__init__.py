"""`kbench compare`: a paired verdict on two commits, or on two JAX releases."""

from .command import add_arguments, main

__all__ = ["add_arguments", "main"]
