"""Validates, reads and writes user arrays and images."""
