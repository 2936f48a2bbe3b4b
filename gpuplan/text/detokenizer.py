"""Incrementally decodes generated token ids to text."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpuplan.text.tokenizer import Tokenizer


class IncrementalDetokenizer:
    """Emits complete characters, up to but excluding a stop token or a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        get_token_bytes: Callable[[int], bytes] | None = None,
        ignore_eos: bool = False,
    ) -> None:
        self._stop_strings = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        # A special token has no text to match, so a stop string that names one stops at its id.
        special_ids = tokenizer.special_token_ids
        self._stop_strings_by_id = {special_ids[text]: text for text in self._stop_strings if text in special_ids}
        self.stop_token_ids = {*(() if ignore_eos else tokenizer.stop_token_ids), *self._stop_strings_by_id}
        self.is_finished = False
        self.matched_stop_string: str | None = None
        self.decoded_character_count = 0  # includes buffered characters
        self._get_token_bytes = get_token_bytes or tokenizer.get_token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._buffer = ""
        self._strips_first_space = tokenizer.source_end_id is not None

    def add_token(self, token_id: int) -> str:
        """Decode `token_id`, and return the new text that cannot be part of a stop string."""
        if token_id in self.stop_token_ids:
            self.matched_stop_string = self._stop_strings_by_id.get(token_id)
            return self.flush()
        return self._emit_text(self._decoder.decode(self._get_token_bytes(token_id)))

    def flush(self) -> str:
        """Finish decoding and return the buffered text."""
        if self.is_finished:
            return ""
        text = self._emit_text(self._decoder.decode(b"", final=True))
        self.is_finished = True
        return text + self._buffer

    def _emit_text(self, chunk: str) -> str:
        """Return the buffer plus `chunk`, up to a stop string. Buffer a suffix that may start one."""
        if chunk and self._strips_first_space:
            chunk, self._strips_first_space = chunk.removeprefix(" "), False
        self.decoded_character_count += len(chunk)
        if not self._stop_strings:
            return chunk
        text = self._buffer + chunk
        if matches := [(start, stop) for stop in self._stop_strings if (start := text.find(stop)) >= 0]:
            start, self.matched_stop_string = min(matches)
            self.is_finished, self._buffer = True, ""
            return text[:start]
        emit_length = find_partial_match(text, self._stop_strings)
        self._buffer = text[emit_length:]
        return text[:emit_length]


def stream_text(
    tokenizer: Tokenizer,
    token_ids: Iterable[int],
    stop: Sequence[str] = (),
    get_token_bytes: Callable[[int], bytes] | None = None,
) -> Iterator[str]:
    """Yield the text of `token_ids` in chunks. No id is consumed after a stop token or a stop string."""
    detokenizer = IncrementalDetokenizer(tokenizer, stop, get_token_bytes)
    for token_id in token_ids:
        if chunk := detokenizer.add_token(token_id):
            yield chunk
        if detokenizer.is_finished:
            return
    if chunk := detokenizer.flush():
        yield chunk


def find_partial_match(text: str, patterns: Iterable[str]) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of one of `patterns`, or `len(text)`."""
    min_start = len(text)
    for pattern in patterns:
        start = text.find(pattern[0], 0, min_start)
        while start >= 0 and not pattern.startswith(text[start:]):
            start = text.find(pattern[0], start + 1, min_start)
        min_start = min_start if start < 0 else start
    return min_start
