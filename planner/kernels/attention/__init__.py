"""Attention and linear recurrence kernels."""
