"""The one engine that every command measures with. It imports neither asv nor JAX."""
