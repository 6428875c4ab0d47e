"""Code that runs only in the child process of `kbench peers`, `check` and `tune`."""
