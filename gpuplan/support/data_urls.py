"""Decodes the inline data of a request."""

import base64
import re

from specs.support.errors import UserError

DATA_URL_PATTERN = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def decode_data_url(url: str) -> bytes:
    if not (match := DATA_URL_PATTERN.match(url)):
        raise UserError("an image URL must hold its data, as in data:image/png;base64,...; nothing is downloaded")
    return decode_base64(url[match.end() :])


def decode_base64(text: str) -> bytes:
    """Line breaks are ignored, since the `base64` command writes them."""
    try:
        return base64.b64decode(text.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError:
        raise UserError("the image's data is not valid base64") from None
