"""JAX kernels for CPU, GPU and TPU."""
