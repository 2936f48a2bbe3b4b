"""Fusion analysis: fusion nodes, their ordering, fusion groups and tiling."""
