"""Every contact with asv's internals."""
