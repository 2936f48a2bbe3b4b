"""Partitions a graph into row chunks or pipeline stages."""
