"""One module for each op: the description of its workloads, and its benchmark classes."""
