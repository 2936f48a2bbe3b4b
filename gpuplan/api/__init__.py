"""The Python API: `load`, `Model`, and the chat session and plan check that take a `Model`."""
