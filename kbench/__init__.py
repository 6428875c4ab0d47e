"""The `kbench` command and the asv plugin: what asv lacks for benchmarking JAX."""
