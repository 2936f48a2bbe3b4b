"""The images of a request. They are decoded to bytes at once, so nothing that a request names is fetched or opened."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator

from gpuplan.server.transport import JsonObject
from gpuplan.support.data_urls import decode_base64, decode_data_url
from specs.support.errors import UserError


def _create_validator(decode: Callable[[str], bytes]) -> BeforeValidator:
    def decode_field(value: Any) -> Any:
        try:
            return decode(value) if isinstance(value, str) else value
        except UserError as error:
            raise ValueError(error) from None  # which pydantic reports with the field's name

    return BeforeValidator(decode_field)


DataUrl = Annotated[bytes, _create_validator(decode_data_url)]
Base64Data = Annotated[bytes, _create_validator(decode_base64)]


def create_chat_part(content: str | bytes) -> JsonObject:
    """Return a chat completion's content part for a text, or for the bytes of an image file."""
    if isinstance(content, str):
        return {"type": "text", "text": content}
    return {"type": "image_url", "image_url": {"url": content}}
