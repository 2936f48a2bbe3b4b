"""Checks the Host, Origin and API key headers before a request is routed."""

import secrets

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gpuplan.server.address import ListenAddress
from gpuplan.server.errors import ApiError, log_error


class AccessMiddleware:
    def __init__(self, app: ASGIApp, address: ListenAddress) -> None:
        self._app = app
        self._address = address
        # It answers a preflight, which carries no API key, and adds its headers to every other response.
        self._cross_origin_app = CORSMiddleware(
            self._authenticate_request,
            allow_origins=list(address.allowed_origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._select_app(scope["path"], Headers(scope=scope))(scope, receive, send)
        except Exception as error:  # the 500 response is already sent, and uvicorn would log the error's message
            log_error(error)

    def _select_app(self, path: str, headers: Headers) -> ASGIApp:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._address.is_allowed_host(host):
            message = "the Host header is not an allowed host; add it with --allow-host"
            return ApiError(403, message, "unknown_host").to_response(path)
        if origin in (None, f"http://{host}", f"https://{host}"):
            return self._authenticate_request
        if origin in self._address.allowed_origins:
            return self._cross_origin_app
        message = "the Origin header is not an allowed origin; add it with --allow-origin"
        return ApiError(403, message, "cross_origin").to_response(path)

    async def _authenticate_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, api_key = self._app, self._address.api_key
        if api_key and scope["path"] != "/health" and not _has_api_key(Headers(scope=scope), api_key):
            message = "missing or invalid API key; send `Authorization: Bearer KEY` or `X-Api-Key: KEY`"
            app = ApiError(401, message, "invalid_api_key").to_response(scope["path"])
        await app(scope, receive, send)


def _has_api_key(headers: Headers, api_key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    sent_keys = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(secrets.compare_digest(key.strip().encode("latin-1"), api_key.encode()) for key in sent_keys)
