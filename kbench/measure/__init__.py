"""Takes the measurements, and neither prints nor stores them. Begin with run.py."""
