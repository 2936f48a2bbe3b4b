"""Benchmarks of gpuplan, and tools that generate their model files."""
