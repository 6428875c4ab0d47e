"""Runs benchmarks that were written for google_benchmark or for pytest-benchmark.

Both call the benchmark and keep control until it is over. So each runs in a greenlet, which is
suspended inside its loop while other commits are sampled (`guest.py`).
"""
