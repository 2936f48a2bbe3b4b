"""JSON and server-sent event encoding, and disconnect detection."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive

JsonObject = dict[str, Any]

# The output is ASCII, since some clients treat U+2028 in a stream as a line break.
encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def create_json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(body), status, headers, "application/json")


def format_sse_event(body: Any) -> str:
    return f"data: {encode_json(body)}\n\n"


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
