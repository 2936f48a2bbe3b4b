"""Devices, the executable and plan caches, memory management and pipeline parallelism."""
