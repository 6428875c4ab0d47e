"""Searches a range of commits or JAX releases for those that made a case slower."""
