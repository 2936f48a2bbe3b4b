"""Measures kernel times and host-device bandwidth."""
