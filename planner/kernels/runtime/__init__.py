"""Kernels that compute no graph node: weight fetch, multi-step submission and TLB prefetch."""
