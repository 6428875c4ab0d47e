"""`kbench blame`: every commit, or JAX release, that made a case slower, and why."""

from .command import add_arguments, main

__all__ = ["add_arguments", "main"]
