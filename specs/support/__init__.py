"""Utilities for all packages: errors, atomic file writes, formatting and integer arithmetic."""
