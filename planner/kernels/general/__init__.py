"""Elementwise, reduction, scan, scatter, sort and sampling kernels."""
