"""Binds a parsed spec to a checkpoint and to sizes, and evaluates it into a graph."""
