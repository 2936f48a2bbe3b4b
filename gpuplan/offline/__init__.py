"""Offline batch inference (`gpuplan batch`): reads a file of requests and writes a file of results."""
