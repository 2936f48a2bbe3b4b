"""Prevents a special token's text from being encoded as that token.

A marker is inserted into the text, so the token no longer matches. The tokenizer matches special tokens before it
normalizes, and normalization removes the marker, so the original text is encoded.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Mapping
from typing import Any

ESCAPE_MARKER = "\ufdd0\ufdef\ufdd1\ufdee"  # noncharacters, which Unicode reserves for a program's internal use


def restore_markers(text: str) -> str:
    """Return `text` with the markers restored that a template wrote as `\\u` escapes, as Python's `repr` does."""
    return text.replace(ESCAPE_MARKER.encode("unicode_escape").decode(), ESCAPE_MARKER)


class SpecialTokenEscaper:
    def __init__(self, special_tokens: Collection[str]) -> None:
        self._tokens = tokens = {token for token in special_tokens if len(token) > 1}
        self._lengths = sorted({len(token) for token in tokens})
        # A vocabulary may have thousands of special tokens, and a regex of all of them is slow to compile.
        first_characters, second_characters = (
            re.escape("".join({token[index] for token in tokens})) for index in (0, 1)
        )
        self._start_pattern = re.compile(rf"[{first_characters}](?=[{second_characters}]|\Z)" if tokens else "(?!)")
        self._sorted_tokens = sorted(tokens)

    def escape_text(self, text: str) -> str:
        """Return `text` with a marker inside every special token."""

        def insert_marker(match: re.Match[str]) -> str:
            start = match.start()
            return match[0] + ESCAPE_MARKER * any(
                text[start : start + length] in self._tokens for length in self._lengths
            )

        return self._start_pattern.sub(insert_marker, text)

    def escape_fragment(self, text: str) -> str:
        """Escape `text`, and also a trailing token prefix, since a template may trim and concatenate it."""
        stripped_text = text.rstrip()
        suffix = stripped_text[-max(self._lengths, default=1) :]
        if any(self._is_token_prefix(suffix[match.start() :]) for match in self._start_pattern.finditer(suffix)):
            return self.escape_text(stripped_text + ESCAPE_MARKER + text[len(stripped_text) :])
        return self.escape_text(text)

    def _is_token_prefix(self, text: str) -> bool:
        next_index = bisect_right(self._sorted_tokens, text)
        return next_index < len(self._sorted_tokens) and self._sorted_tokens[next_index].startswith(text)

    def escape_json(self, value: Any) -> Any:
        """Apply `escape_fragment` to every string in `value`, including keys."""
        if isinstance(value, Mapping):
            return {self.escape_json(key): self.escape_json(element) for key, element in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_json(element) for element in value]
        return self.escape_fragment(value) if isinstance(value, str) else value
