"""Reads and validates a request body. An unknown field is rejected, because ignoring it could change the result."""

from collections.abc import AsyncGenerator, Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from gpuplan.server.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_IMAGE_BODY_BYTES = 32 << 20  # for a model that reads images
# Metadata and performance hints, which do not affect the result.
IGNORED_FIELDS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "cache_prompt"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prompt_cache_breakpoint", "cache_control"}
    | {"include_obfuscation", "annotations", "parsed", "parsed_arguments", "index"}
)
WRAP_STRING_IN_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
WRAP_STRING_IN_PART = BeforeValidator(
    lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value
)


class RequestSchema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    ignored_fields: ClassVar[frozenset[str]] = frozenset()  # in addition to IGNORED_FIELDS
    # Unsupported fields that some clients always send, with the value that has no effect.
    no_op_values: ClassVar[Mapping[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_unset_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            key: value
            for key, value in fields.items()
            if not (key in IGNORED_FIELDS or key in cls.ignored_fields or value in (None, cls.no_op_values.get(key)))
        }


SchemaT = TypeVar("SchemaT", bound=RequestSchema)


async def read_body(request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    # Browsers send other content types cross-origin without a CORS preflight.
    return b"".join([chunk async for chunk in stream_body(request, "application/json", max_bytes)])


async def stream_body(request: Request, media_type: str, max_bytes: int) -> AsyncGenerator[bytes, None]:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
        raise ApiError(415, f"send the body with `Content-Type: {media_type}`", "unsupported_media_type")
    byte_count = 0
    try:
        async for chunk in request.stream():
            byte_count += len(chunk)
            if byte_count > max_bytes:
                raise ApiError(413, f"the body exceeds the limit of {max_bytes:,} bytes", "request_too_large")
            yield chunk
    except ClientDisconnect:
        raise ApiError(400, "the client disconnected before sending the complete body") from None


def parse_body(data: bytes, schema_type: type[SchemaT]) -> SchemaT:
    try:
        fields = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}", "invalid_json") from None
    return validate_fields(fields, schema_type)


def validate_fields(fields: object, schema_type: type[SchemaT]) -> SchemaT:
    try:
        return schema_type.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
    # A union's members are named by their types, as in list[int].
    param = ".".join(str(part) for part in first_error["loc"] if "[" not in str(part)) or None
    if first_error["type"] == "extra_forbidden":
        close_matches = get_close_matches(str(param)[:80], schema_type.model_fields, n=1, cutoff=0.85)
        suggestion = f"did you mean {close_matches[0]}?" if close_matches else "remove it"
        raise ApiError(400, f"{param} is not supported; {suggestion}", "unsupported_parameter", param)
    message = (
        "Input should be an object"
        if first_error["type"] == "model_type"
        else first_error["msg"].removeprefix("Value error, ")
    )
    raise ApiError(400, f"{param or 'the body'}: {message}", "invalid_value", param)
