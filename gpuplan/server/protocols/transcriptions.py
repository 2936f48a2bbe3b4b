"""OpenAI's `/v1/audio/transcriptions`, whose body is a form with one file."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, BinaryIO, ClassVar, Literal

from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from gpuplan.server.errors import ApiError
from gpuplan.server.protocols.schema import RequestSchema, stream_body, validate_fields
from gpuplan.server.transport import create_json_response
from gpuplan.tasks.transcription import TranscriptionOptions
from gpuplan.text.transcripts import TRANSCRIPT_FORMATTERS, Transcript

MAX_UPLOAD_BYTES = 256 << 20
MAX_UPLOAD_SECONDS = 4 * 3600  # each running request stores its samples in a temporary file
MAX_FIELD_COUNT = 16
MAX_FIELD_BYTES = 16 << 10


class TranscriptionRequest(RequestSchema):
    no_op_values: ClassVar[Mapping[str, Any]] = {"stream": "false", "language": ""}

    model: str = ""
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=1, strict=False)
    timestamp_granularities: Literal["segment"] = "segment"

    def to_options(self) -> TranscriptionOptions:
        needs_timestamps = self.response_format not in ("json", "text")
        return TranscriptionOptions(self.language, self.prompt, needs_timestamps, self.temperature)

    def create_response(self, transcript: Transcript) -> Response:
        if self.response_format == "json":
            return create_json_response({"text": transcript.text})
        if self.response_format == "verbose_json":
            return Response(TRANSCRIPT_FORMATTERS["json"](transcript), media_type="application/json")
        return PlainTextResponse(TRANSCRIPT_FORMATTERS[self.response_format](transcript))


@asynccontextmanager
async def read_transcription_form(request: Request) -> AsyncIterator[tuple[TranscriptionRequest, BinaryIO]]:
    """Yield the fields of `request` and its file, which is deleted afterwards."""
    stream = stream_body(request, "multipart/form-data", MAX_UPLOAD_BYTES)
    parser = MultiPartParser(
        request.headers, stream, max_files=1, max_fields=MAX_FIELD_COUNT, max_part_size=MAX_FIELD_BYTES
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise ApiError(400, f"the body is not a valid multipart/form-data form: {error.message}") from None
    try:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise ApiError(400, "file must be an uploaded audio file", "invalid_value", "file")
        values = {key.removesuffix("[]"): form.getlist(key) for key in form if key != "file"}
        fields = {key: items[0] if len(items) == 1 else items for key, items in values.items()}
        yield validate_fields(fields, TranscriptionRequest), upload.file
    finally:
        await form.close()
