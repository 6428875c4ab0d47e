"""What the native kernels share: their loading, XLA's FFI, threads and vectors."""
