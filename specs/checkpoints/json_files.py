"""JSON readers for a Hugging Face directory, with limits that bound parsing time and memory."""

import json
from pathlib import Path
from typing import Any

from specs.support.errors import UserError

# The largest real file is the shard index of a mixture-of-experts model: about 100 bytes and one value per tensor.
MAX_JSON_BYTES = 32 << 20
MAX_JSON_VALUES = 1 << 20  # a value takes up to 200 bytes in Python, but as few as 2 in the file
_SUGGESTION = "Correct it, or download it again."


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file at `path`."""
    return parse_json_object(read_bytes_with_limit(path), path)


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def read_bytes_with_limit(path: Path, max_bytes: int = MAX_JSON_BYTES) -> bytes:
    if path.stat().st_size > max_bytes:
        raise UserError(f"{path} exceeds the size limit of {max_bytes >> 20} MiB. {_SUGGESTION}")
    return path.read_bytes()


def parse_json_object(data: bytes, path: Path) -> dict[str, Any]:
    if not isinstance(parsed := parse_json(data, path), dict):
        raise UserError(f"{path} does not contain a JSON object. {_SUGGESTION}")
    return parsed


def check_json_value_count(data: bytes, path: Path, max_count: int = MAX_JSON_VALUES) -> None:
    """Reject `data` with more than `max_count` values, counted without parsing by commas and opening brackets."""
    if sum(map(data.count, b",[{")) > max_count:
        raise UserError(f"{path} contains more than {max_count:,} JSON values. {_SUGGESTION}")


def parse_json(data: bytes, path: Path) -> Any:
    check_json_value_count(data, path)
    try:
        return json.loads(data, object_hook=_decode_tagged_float)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} contains invalid JSON ({error}). {_SUGGESTION}") from None


def _decode_tagged_float(value: dict[str, Any]) -> Any:
    """Decode {"__float__": "Infinity"}, which is how transformers writes a float that JSON cannot express."""
    return float(value["__float__"]) if value.get("__float__") in ("Infinity", "-Infinity", "NaN") else value
