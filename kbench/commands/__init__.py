"""asv's commands and kbench's own. Each parses its flags, calls the layers below, and prints."""
