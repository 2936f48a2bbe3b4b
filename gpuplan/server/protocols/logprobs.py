"""Formats tokens and their log probabilities."""

from collections.abc import Sequence

from gpuplan.engine.request import TokenEvent
from gpuplan.server.transport import JsonObject
from gpuplan.text.tokenizer import Tokenizer


class LogprobFormatter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._special_token_names = {token_id: name for name, token_id in tokenizer.special_token_ids.items()}

    def format_chat_logprobs(self, tokens: Sequence[TokenEvent]) -> JsonObject:
        content = [
            {
                **self._format_logprob(token.id, token.logprob),
                "top_logprobs": [self._format_logprob(*candidate) for candidate in token.top_logprobs],
            }
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def format_completion_logprobs(self, tokens: Sequence[TokenEvent], text_offsets: Sequence[int]) -> JsonObject:
        """A token without a log probability, which is the first of a prompt, gets nulls."""

        def format_candidates(token: TokenEvent) -> JsonObject:
            candidates = (*token.top_logprobs, (token.id, token.logprob))
            return {self._format_token(token_id): logprob for token_id, logprob in candidates}

        return {
            "tokens": [self._format_token(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else format_candidates(token) for token in tokens],
            "text_offset": text_offsets,
        }

    def compute_text_offsets(self, token_ids: Sequence[int], text: str) -> list[int]:
        """Return the index in `text` of each of its tokens. The tokenizer may have added a BOS or a leading space."""
        data, byte_offset, text_offset, text_offsets = text.encode(), 0, 0, []
        for token_id in token_ids:
            text_offsets.append(text_offset)
            piece = self._special_token_names.get(token_id, "").encode() or self.tokenizer.get_token_bytes(token_id)
            piece = next(option for option in (piece, piece.lstrip(), b"") if data.startswith(option, byte_offset))
            byte_offset += len(piece)
            text_offset += sum(byte & 0xC0 != 0x80 for byte in piece)  # UTF-8's continuation bytes start no character
        return text_offsets

    def _format_token(self, token_id: int) -> str:
        data = self.tokenizer.get_token_bytes(token_id)
        try:
            return self._special_token_names.get(token_id) or data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _format_logprob(self, token_id: int, logprob: float | None) -> JsonObject:
        token_bytes = list(self.tokenizer.get_token_bytes(token_id)) or None
        return {"token": self._format_token(token_id), "logprob": logprob, "bytes": token_bytes}
