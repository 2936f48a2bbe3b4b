"""Utilities for all subpackages: console output and per-device arguments."""
