"""Runs tasks on a Dask cluster. Only `connection.py` imports Dask as it loads.

The client (`client.py`) gives each Dask worker a seat on its host (`seats.py`), and sends it files
(`parcels.py`) and tasks. A worker (`leases.py`) hands them to a process of its own (`agent.py`),
which measures as a single machine does.
"""
