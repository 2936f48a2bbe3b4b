"""Cost-based search: partitions the schedule into kernels, subject to hints and saved plans."""
