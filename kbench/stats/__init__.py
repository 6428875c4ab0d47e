"""Statistics: the design of the measurements, and pure functions of their numbers."""
