"""Sends a request's choices as one JSON response or as server-sent events, until the client disconnects."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gpuplan.server.choices import ChoiceCollector, Usage, compute_usage
from gpuplan.server.errors import ApiError
from gpuplan.server.protocols.generation import ResponseWriter
from gpuplan.server.transport import create_json_response, wait_for_disconnect

STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class SubmittedRequest(NamedTuple):
    prompt_token_ids: Sequence[Sequence[int]]
    choices: Sequence[ChoiceCollector]
    output_ready: asyncio.Event  # set when a choice has new output
    is_streaming: bool

    def compute_usage(self) -> Usage:
        return compute_usage(self.prompt_token_ids, self.choices)


class GenerationResponse(Response):
    def __init__(
        self,
        request: SubmittedRequest,
        writer: ResponseWriter,
        convert_error: Callable[[Exception], ApiError],
        on_end: Callable[[SubmittedRequest], None],
    ) -> None:
        """`convert_error` maps an engine error to an ApiError. `on_end` is called however the response ends."""
        super().__init__()
        self._request = request
        self._writer = writer
        self._convert_error = convert_error
        self._on_end = on_end
        self._is_disconnected = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        disconnect_task = asyncio.create_task(self._watch_for_disconnect(receive))
        try:
            if self._request.is_streaming:
                await self._send_stream(send)
            elif response := await self._build_complete_response(scope["path"]):
                await response(scope, receive, send)
        finally:
            disconnect_task.cancel()
            for choice in self._request.choices:
                choice.handle.cancel()
            self._on_end(self._request)

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        await wait_for_disconnect(receive)
        self._is_disconnected = True
        self._request.output_ready.set()

    async def _wait_for_output(self) -> bool:
        """Wait for new output. Return False if the client disconnected."""
        await self._request.output_ready.wait()
        self._request.output_ready.clear()
        return not self._is_disconnected

    async def _build_complete_response(self, path: str) -> Response | None:
        choices = self._request.choices
        while not (error := self._find_error()) and not all(choice.finished_event for choice in choices):
            if not await self._wait_for_output():
                return None
        if error:
            return error.to_response(path)
        deltas = [choice.pop_delta() for choice in choices]
        return create_json_response(self._writer.format_response(deltas, self._request.compute_usage()))

    async def _send_stream(self, send: Send) -> None:
        """Send server-sent events, merging the tokens that arrive while `send` blocks into one delta."""
        writer = self._writer
        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        text, unfinished_choices, error = writer.start_stream(), dict(enumerate(self._request.choices)), None
        while unfinished_choices and not error:
            if text:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            if not await self._wait_for_output():
                return
            text = ""
            for index, choice in list(unfinished_choices.items()):
                if any(delta := choice.pop_delta()):
                    text += writer.format_delta(index, delta)
                if delta.finish_reason:
                    del unfinished_choices[index]
            error = self._find_error()
        text += writer.fail_stream(error) if error else writer.end_stream(self._request.compute_usage())
        await send({"type": "http.response.body", "body": text.encode()})

    def _find_error(self) -> ApiError | None:
        for choice in self._request.choices:
            if choice.error:
                return self._convert_error(choice.error)
        return None
