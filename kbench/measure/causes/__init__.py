"""Why one arm is slower than another, from what the case runs on each."""
