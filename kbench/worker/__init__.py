"""Code that runs only in a child process, in a commit's environment."""
