"""Runs a plan on wgpu, or a logical graph on NumPy."""
