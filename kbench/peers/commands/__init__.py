"""`kbench peers`, `check` and `tune`."""
