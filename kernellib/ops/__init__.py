"""One folder for each op: `api` is its public face, and each other module an implementation."""
