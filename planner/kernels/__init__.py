"""Kernel variants, each beside its WGSL template. `registry.VARIANTS` lists them."""
