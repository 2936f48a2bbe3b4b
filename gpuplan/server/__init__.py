"""An OpenAI-compatible HTTP server. Only `address` can be imported without the `serve` extra."""
