"""The `transcribe` command."""

import sys
from contextlib import ExitStack
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpuplan.cli.model_options import ModelOptions, add_model_options
from gpuplan.support.console import log_message, show_count_progress, show_status
from specs.support.errors import UserError
from specs.support.files import write_atomically


class TranscriptFormat(StrEnum):
    text = "text"
    json = "json"
    srt = "srt"
    vtt = "vtt"


FORMAT_BY_SUFFIX = {".txt": "text", ".json": "json", ".srt": "srt", ".vtt": "vtt"}


@add_model_options("context", "draft", "plan")
def transcribe(
    model_options: ModelOptions,
    file: Annotated[Path, Argument(metavar="FILE", help="A wav, mp3, m4a, flac, ogg or webm file, or - for stdin.")],
    language: Annotated[str | None, Option(metavar="CODE", help="Such as en or de. By default detected.")] = None,
    prompt: Annotated[str, Option("--prompt", "-p", metavar="TEXT", help="Suggests spellings and style.")] = "",
    output_format: Annotated[
        TranscriptFormat | None, Option("--format", help="By default that of --output, or text.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .txt, .json, .srt or .vtt file.")] = None,
) -> None:
    """Transcribe speech, as text or with timestamps."""
    from gpuplan.inputs.array_files import validate_output_path

    if output:
        validate_output_path(output, tuple(FORMAT_BY_SUFFIX))
    source = sys.stdin.buffer.read() if file == Path("-") else file
    if isinstance(source, Path) and not source.exists():  # before a download
        raise UserError(f"{file} does not exist")
    model = model_options.load_model()
    from gpuplan.inputs.audio import decode_audio
    from gpuplan.tasks.transcription import TranscriptionOptions, run_isolated_request
    from gpuplan.text.transcripts import TRANSCRIPT_FORMATTERS

    format_name = output_format or FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
    transcriber, options = model.transcriber, TranscriptionOptions(language, prompt, format_name != "text")
    transcriber.validate_options(options)
    with ExitStack() as stack:
        with show_status("Reading audio"):
            recording = stack.enter_context(decode_audio(source, transcriber.params.sample_rate))
        advance_progress = stack.enter_context(show_count_progress("Seconds", 0, int(recording.seconds)))
        run_request = partial(run_isolated_request, model.engine)
        transcript = transcriber.transcribe_recording(recording, options, run_request, advance_progress)
    if language is None and transcriber.params.is_multilingual:
        log_message(f"Detected language: {transcript.language}")
    text = TRANSCRIPT_FORMATTERS[format_name](transcript).removesuffix("\n") + "\n"
    if output:
        write_atomically(output, text.encode())
    else:
        sys.stdout.write(text)
