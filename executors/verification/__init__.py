"""Compares device results with the reference interpreter, within error bounds."""
