"""The NumPy reference interpreter."""
