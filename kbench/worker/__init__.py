"""Code that runs in a child process, in a commit's environment, which may have no JAX or NumPy.

The command imports only protocol.py, and the functions of start.py and serving.py that it sends.
"""
