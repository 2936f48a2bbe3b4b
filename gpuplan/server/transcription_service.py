"""The service of a speech model: a thread per request passes its windows to the engine, which batches them."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from gpuplan.api.model import Model
from gpuplan.engine.request import FailedEvent, Request, RequestEvent, TokenEvent
from gpuplan.inputs.audio import AudioFile, decode_audio
from gpuplan.server.engine_service import EngineService
from gpuplan.server.protocols.transcriptions import MAX_UPLOAD_SECONDS, read_transcription_form
from gpuplan.server.services import ServingConfig
from specs.support.errors import UserError

ABORT_POLL_SECONDS = 0.1


class TranscriptionService(EngineService):
    def __init__(self, model: Model, config: ServingConfig) -> None:
        try:
            import av  # noqa: F401 (report a missing dependency at startup)
        except ImportError:
            raise UserError("serving a speech model requires PyAV: pip install 'gpuplan[audio]'") from None
        # A cached prefix would hold a few tokens, and be valid only for the same window of audio.
        super().__init__(model, config._replace(enable_prefix_caching=False), config.max_sequence_count)
        self._transcriber = model.transcriber
        self._open_request_count = 0  # from the start of the upload, which occupies a temporary file
        self.engine.warm_up()
        model.transcribe(np.zeros(1))  # compiles the encoder, and loads its weights

    def get_load(self) -> dict[str, int]:
        load = super().get_load()
        return load | {"waiting": max(0, self._pool_task_count - load["running"])}

    async def transcribe_audio(self, request: HttpRequest) -> Response:
        self._check_capacity(self._open_request_count + 1)
        self._open_request_count += 1
        try:
            return await self._transcribe_upload(request)
        finally:
            self._open_request_count -= 1

    async def _transcribe_upload(self, request: HttpRequest) -> Response:
        async with read_transcription_form(request) as (body, file):

            def create_response(raise_if_aborted: Callable[[], None]) -> Response:
                transcriber, options = self._transcriber, body.to_options()
                transcriber.validate_options(options)
                source, sample_rate = AudioFile("the file", file), transcriber.params.sample_rate
                with decode_audio(source, sample_rate, MAX_UPLOAD_SECONDS, raise_if_aborted) as recording:
                    run_request = partial(self._run_request, raise_if_aborted)
                    transcript = transcriber.transcribe_recording(
                        recording, options, run_request, lambda _: raise_if_aborted()
                    )
                return body.create_response(transcript)

            return await self._run_until_disconnect(create_response, request.receive)

    def _run_request(self, raise_if_aborted: Callable[[], None], request: Request) -> list[int]:
        """Wait for the end of `request`. Waking per token would cause a GIL handoff per token."""
        events, has_ended = list[RequestEvent](), threading.Event()

        def handle_event(event: RequestEvent) -> None:
            events.append(event)
            if not isinstance(event, TokenEvent):
                has_ended.set()

        handle = self.engine.add_request(request, handle_event)
        try:
            while not has_ended.wait(ABORT_POLL_SECONDS):
                raise_if_aborted()
        finally:
            handle.cancel()
        if isinstance(events[-1], FailedEvent):
            raise self._convert_error(events[-1].error)
        return [event.id for event in events if isinstance(event, TokenEvent)]
