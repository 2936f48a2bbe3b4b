"""Converts an argument's value to JSON. Chat templates write values as JSON, as Python literals, or as bare text."""

import json
import re
from collections.abc import Collection

from gpuplan.text.output.tools import has_json_type

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
PYTHON_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
ESCAPE_PATTERN = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4}|.)")
STRING_PATTERN = r"""(?P<double>"(?:[^"\\]|\\.)*+")|'(?P<single>(?:[^'\\]|\\.)*+)'"""
BARE_KEY_PATTERN = r"""(?<=[{,])\s*+(?P<key>[^\s"'<{}\[\],:][^{}\[\],:]*+):"""


def encode_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def convert_value(text: str, types: Collection[str], quote: str) -> str:
    """Return the JSON of a value that the model wrote as `text`, for a parameter of one of the JSON `types`.

    `quote` is the syntax's string delimiter, if any. Text that is not a literal of an allowed type is a string.
    """
    json_text = _translate_literal(text, quote).strip()
    try:
        value = json.loads(json_text, parse_constant=int)  # `int` rejects NaN and Infinity
    except (ValueError, RecursionError):
        return encode_string(text)
    if isinstance(value, str):
        is_literal = bool(quote)
    elif "string" not in types:
        is_literal = True
    else:
        # An unquoted `3.10` is a string, since a template would write that number as `3.1`.
        is_canonical = isinstance(value, list | dict) or text in (json.dumps(value), str(value))
        is_literal = any(has_json_type(value, name) for name in types) and (is_canonical or bool(quote))
    return json_text if is_literal else encode_string(text)


def _translate_literal(text: str, quote: str) -> str:
    """Rewrite Python's strings and constants as JSON. With `quote`, also rewrite bare keys and strings in `quote`."""
    patterns = [STRING_PATTERN, r"\b(?P<constant>True|False|None)\b"]
    if len(quote) > 1:
        patterns.insert(0, f"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}")
    if quote:
        patterns.insert(0, BARE_KEY_PATTERN)
    return re.sub("|".join(patterns), _translate_token, text, flags=re.DOTALL)


def _translate_token(match: re.Match[str]) -> str:
    match match.lastgroup:
        case "key":
            return f"{encode_string(match['key'])}:"
        case "raw":
            return encode_string(match["raw"])
        case "single":
            return encode_string(ESCAPE_PATTERN.sub(_decode_escape, match["single"]))
        case "constant":
            return PYTHON_CONSTANTS[match[0]]
    return match[0] if _is_json(match[0]) else encode_string(ESCAPE_PATTERN.sub(_decode_escape, match[0][1:-1]))


def _decode_escape(match: re.Match[str]) -> str:
    return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else PYTHON_ESCAPES.get(match[1], match[0])


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
