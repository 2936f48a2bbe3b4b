"""Errors in the response formats of OpenAI and Anthropic."""

import traceback

from starlette.responses import Response

from gpuplan.server.transport import JsonObject, create_json_response
from gpuplan.support.console import log_message
from gpuplan.text.tokenizer import ContextFullError
from specs.support.errors import DeviceError, OutOfMemoryError, UserError

HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
OPENAI_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
ANTHROPIC_PATH = "/v1/messages"
CONTEXT_LENGTH_CODE = "context_length_exceeded"


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status = status
        self.message = message
        self.code = code
        self.param = param

    def to_openai_body(self) -> JsonObject:
        error_type = OPENAI_ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": error_type, "param": self.param, "code": self.code}}

    def to_anthropic_body(self) -> JsonObject:
        # The protocol has no error codes, so clients recognize a full context by these words.
        message = "prompt is too long: " * (self.code == CONTEXT_LENGTH_CODE) + self.message
        error_type = ANTHROPIC_ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": error_type, "message": message}}

    def to_response(self, path: str) -> Response:
        """Return the error in the protocol of the endpoint at `path`."""
        body = self.to_anthropic_body() if path.startswith(ANTHROPIC_PATH) else self.to_openai_body()
        return create_json_response(body, self.status, HEADERS_BY_STATUS.get(self.status))


def to_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextFullError():
            return ApiError(400, f"{error}; shorten the prompt or increase --context", CONTEXT_LENGTH_CODE)
        case UserError():
            return ApiError(400, str(error))
        case DeviceError() if not isinstance(error, OutOfMemoryError):
            return create_unavailable_error(error)
    return ApiError(500, describe_error(error))


def create_unavailable_error(failure: Exception) -> ApiError:
    return ApiError(503, f"the model has stopped: {describe_error(failure)}. Restart the server.", "model_stopped")


def describe_error(error: BaseException) -> str:
    """Return a message that is safe to log. The message of an unexpected error may quote a prompt, so it is omitted."""
    return str(error) if isinstance(error, DeviceError | UserError) else f"an internal {type(error).__name__}"


def log_error(error: BaseException) -> None:
    frames = [] if isinstance(error, DeviceError | UserError) else traceback.format_tb(error.__traceback__)
    log_message(f"{''.join(frames)}error: {describe_error(error)}")
