"""A transcript, and its formats: text, JSON, and SRT and WebVTT subtitles."""

import html
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    text: str
    token_ids: Sequence[int]  # with the timestamps


class Transcript(NamedTuple):
    text: str
    language: str  # a code, such as "en"
    duration: float  # in seconds
    segments: Sequence[Segment]


def format_json(transcript: Transcript) -> str:
    """Return `transcript` with the keys of OpenAI's `verbose_json`."""
    segments = [
        {"id": index, "start": start, "end": end, "text": text, "tokens": token_ids}
        for index, (start, end, text, token_ids) in enumerate(transcript.segments)
    ]
    return json.dumps(transcript._asdict() | {"segments": segments})


def format_srt(transcript: Transcript) -> str:
    # SRT has no escapes, and a parser may take any line with an arrow for a time range.
    cues = enumerate(_list_cues(transcript, ","), 1)
    return "\n".join(f"{number}\n{times}\n{text.replace('-->', '→')}\n" for number, (times, text) in cues)


def format_vtt(transcript: Transcript) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n" for times, text in _list_cues(transcript, "."))
    return "\n".join(["WEBVTT\n", *cues])


def _list_cues(transcript: Transcript, decimal_mark: str) -> list[tuple[str, str]]:
    """Return the time range and the text, as one line, of each segment that has text."""
    return [
        (f"{_format_time(start, decimal_mark)} --> {_format_time(end, decimal_mark)}", " ".join(text.split()))
        for start, end, text, _ in transcript.segments
        if text.strip()
    ]


def _format_time(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"


TRANSCRIPT_FORMATTERS: Mapping[str, Callable[[Transcript], str]] = {
    "text": lambda transcript: transcript.text,
    "json": format_json,
    "srt": format_srt,
    "vtt": format_vtt,
}
