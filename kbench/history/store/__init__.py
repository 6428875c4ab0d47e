"""asv's result files, which are read and written only here."""
