"""The asv suite. Importing any module here must not start a JAX back end: asv forks afterwards."""
