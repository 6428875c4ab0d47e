"""The stored results: their files, series and steps, and what users have accepted."""
