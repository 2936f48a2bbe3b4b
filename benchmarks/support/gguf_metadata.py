"""Writes hyperparameters to a GGUF file with the value types that llama.cpp expects."""

from collections.abc import Mapping
from typing import Any

import gguf


def add_hyperparameters(writer: gguf.GGUFWriter, values: Mapping[str, Any]) -> None:
    """Add each of `values` that is not None, under its key prefixed with the architecture."""
    add_by_type: Mapping[type, Any] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in values.items():
        if value is not None:
            add_by_type[type(value)](f"{writer.arch}.{key}", value)
