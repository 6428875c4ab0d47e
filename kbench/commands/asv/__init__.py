"""The asv commands that kbench replaces. asv still parses their flags."""
