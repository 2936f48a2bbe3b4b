"""Reads a JSON Lines file of requests. An invalid line counts as a request, whose result is an error."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from specs.support.errors import UserError, suggest_name

MAX_LINE_BYTES = 16 << 20
ResultRow = dict[str, Any]
FieldTypes = Mapping[str, tuple[type, ...]]
SAMPLING_FIELD_TYPES: FieldTypes = {
    "temperature": (float,),
    "top_k": (int,),
    "top_p": (float,),
    "min_p": (float,),
    "repeat_penalty": (float,),
}
GENERATION_FIELD_TYPES: FieldTypes = {
    "prompt": (str,),
    "messages": (list,),
    "raw": (bool,),
    "max_tokens": (int,),
    "seed": (int,),
    "stop": (str, list),
    **SAMPLING_FIELD_TYPES,
}
_TYPE_NAMES = {str: "a string", int: "an integer", float: "a number", bool: "true or false", list: "a list"}


class RequestLine(NamedTuple):
    line_number: int
    text: bytes
    ordinal: int  # among the lines that are not blank, from 1


def read_request_lines(path: Path) -> Iterator[RequestLine]:
    """Yield the non-blank lines of `path`. An overlong line is truncated to MAX_LINE_BYTES + 1 bytes."""
    ordinals = count(1)
    with path.open("rb") as file:
        for line_number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            remainder = text
            while remainder and not remainder.endswith(b"\n"):
                remainder = file.readline(MAX_LINE_BYTES)
            if line_number == 1:
                _validate_first_line(path, text)
            if (text := text.removeprefix(codecs.BOM_UTF8)).strip():
                yield RequestLine(line_number, text, next(ordinals))


def _validate_first_line(path: Path, text: bytes) -> None:
    """Raise UserError if the first line, `text`, shows that `path` is not UTF-8 JSON Lines."""
    if b"\0" in text or text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8")
    if b"}\r{" in text:
        raise UserError(f"{path} has bare CR line endings; save it with LF or CRLF")
    if re.match(rb"\s*(\[\s*\{|[\[{]\s*$)", text.removeprefix(codecs.BOM_UTF8)):
        raise UserError(
            f"{path} is one JSON document; expected JSON Lines: one object per line, with no enclosing array"
        )


def parse_request(line: RequestLine, row: ResultRow, field_types: FieldTypes) -> dict[str, Any]:
    """Return the fields of `line`, validated against `field_types`. Move its `id` field to `row`."""
    if len(line.text) > MAX_LINE_BYTES:
        raise UserError(f"the line exceeds the limit of {MAX_LINE_BYTES >> 20} MiB")
    try:
        fields = json.loads(line.text.decode())
    except UnicodeDecodeError:
        raise UserError("the line is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"the line is not JSON: {error}".replace("line 1 column", "column")) from None
    if not isinstance(fields, dict):
        raise UserError(f"the line is not a JSON object, got {type(fields).__name__}; write one request per line")
    fields = {field_name: value for field_name, value in fields.items() if value is not None}
    for field_name, value in sorted(fields.items(), key=lambda field: field[0] != "id"):
        allowed_types = (str, int) if field_name == "id" else field_types.get(field_name)
        if allowed_types is None:
            raise UserError(f"unknown field '{field_name[:80]}'.{suggest_name(field_name[:80], field_types)}")
        # pandas writes nullable integers as floats.
        if type(value) is float and int in allowed_types and value.is_integer():
            value = fields[field_name] = int(value)
        if type(value) not in allowed_types and not (type(value) is int and float in allowed_types):
            expected_types = " or ".join(_TYPE_NAMES[field_type] for field_type in allowed_types)
            raise UserError(f"'{field_name}' must be {expected_types}, got {type(value).__name__}")
        if field_name == "id":
            row["id"] = fields.pop(field_name)
    return fields
