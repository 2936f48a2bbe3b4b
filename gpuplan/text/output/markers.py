"""Finds literal markers in text that arrives in chunks."""

import re
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from gpuplan.text.output.syntax import WHITESPACE

ResultT = TypeVar("ResultT")
ParserCoroutine = Generator[None, None, ResultT]  # yields when it needs more text
TextSink = Callable[[str], object]


class MarkerSet:
    """Of the markers that match at one index, the longest wins. `is_final` means that no more text will follow."""

    def __init__(self, markers: Iterable[str]) -> None:
        self.markers = frozenset(filter(None, markers))
        self._sorted_markers = sorted(self.markers)
        self._lengths = sorted({len(marker) for marker in self.markers}, reverse=True)
        self._max_length = max(self._lengths, default=0)
        first_characters = re.escape("".join(sorted({marker[0] for marker in self.markers})))
        self._find_first_character = re.compile(f"[{first_characters}]" if self.markers else "(?!)").search

    def match(self, text: str, start: int, is_final: bool) -> str | None:
        """Return the marker at `start`, "" if there is none, or None if that depends on text that has not arrived."""
        window = text[start : start + self._max_length]
        index = bisect_right(self._sorted_markers, window)
        if not is_final and index < len(self._sorted_markers) and self._sorted_markers[index].startswith(window):
            return None
        for length in self._lengths:
            if window[:length] in self.markers:
                return window[:length]
        return ""

    def search(self, text: str, is_final: bool) -> tuple[int, str]:
        """Return the index of the first marker and that marker, or else the length that cannot start one and ""."""
        start = 0
        while candidate := self._find_first_character(text, start):
            marker = self.match(text, candidate.start(), is_final)
            if marker != "":
                return candidate.start(), marker or ""
            start = candidate.end()
        return len(text), ""


class TextReader:
    """The input of a parser that is written as a coroutine, and resumed whenever `buffer` grows or the input ends."""

    def __init__(self) -> None:
        self.buffer = ""
        self.is_closed = False

    def skip_whitespace(self) -> ParserCoroutine[None]:
        """Wait until `buffer` starts with another character."""
        while not (text := self.buffer.lstrip(WHITESPACE)):
            yield
        self.buffer = text

    def read_marker(self, markers: MarkerSet) -> ParserCoroutine[str]:
        """Consume and return the marker at the start of `buffer`, or return "". A truncated marker never returns."""
        while (marker := markers.match(self.buffer, 0, False)) is None:
            if self.is_closed and (marker := markers.match(self.buffer, 0, True)):
                break
            yield
        self.buffer = self.buffer[len(marker) :]
        return marker

    def read_until(self, markers: MarkerSet, sink: TextSink | None = None) -> ParserCoroutine[str]:
        """Pass the text before the next marker to `sink`, then consume and return the marker.

        A partial marker at the end of the input is dropped.
        """
        while True:
            index, marker = markers.search(self.buffer, self.is_closed)
            if sink and index and (marker or not self.is_closed):
                sink(self.buffer[:index])
            self.buffer = self.buffer[index + len(marker) :]
            if marker:
                return marker
            yield

    def read_text_until(self, markers: MarkerSet) -> ParserCoroutine[tuple[str, str]]:
        """Consume and return the text before the next marker, and that marker."""
        chunks: list[str] = []
        marker = yield from self.read_until(markers, chunks.append)
        return "".join(chunks), marker
