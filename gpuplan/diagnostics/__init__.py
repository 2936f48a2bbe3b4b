"""`explain`, `bench`, `perplexity` and `selftest`, and their workloads."""
