"""The report page and the CSV, which are published beside asv's site."""
