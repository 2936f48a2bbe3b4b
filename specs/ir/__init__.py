"""The graph IR: nodes, builders, loops, batch metadata and analyses."""
