"""asv's own site: its graphs, its list and its page of regressions."""
