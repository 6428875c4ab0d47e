"""The project under test: its configuration, commits, builds and suite."""
