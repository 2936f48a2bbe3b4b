"""The wire protocols. Each is a request schema, and a writer that formats the output of the engine."""
