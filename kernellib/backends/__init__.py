"""What the ops share: selection, JAX transformations, FFI loading and version gaps."""
