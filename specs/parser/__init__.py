"""Parses a YAML spec and its expressions into a syntax tree."""
