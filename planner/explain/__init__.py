"""`explain`: reports a plan's kernels, estimated costs and optimization remarks."""
