"""A model's tokenizer, independent of the checkpoint format."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import tokenizers
from tokenizers import normalizers

from gpuplan.text.backend import MAX_VOCAB_SIZE, encode_texts, find_sufficient_prefix, is_valid_unicode
from gpuplan.text.byte_encoding import TokenDecoder, decode_sentence_piece
from gpuplan.text.chat_history import HistoryAdapter
from gpuplan.text.chat_images import ImageMarkups, ImageRun, expand_images, render_with_images
from gpuplan.text.chat_template import ChatTemplate
from gpuplan.text.escaping import ESCAPE_MARKER, SpecialTokenEscaper, restore_markers
from specs.support.errors import UserError

# Checkpoints often declare only one of their stop tokens, so these are also recognized by name.
KNOWN_STOP_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|EOT|>",
    "<EOT>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|observation|>",
    "<end_of_utterance>",
    "<\uff5cend▁of▁sentence\uff5c>",
)


class ContextFullError(UserError):
    def __init__(self, token_count: int | None, context_length: int) -> None:
        count_text = f"more than {2 * context_length:,}" if token_count is None else f"{token_count:,}"
        super().__init__(f"the prompt has {count_text} tokens, but the context length is {context_length:,}")


class Tokenizer:
    """Encodes text, prompts and chats, and decodes token ids. Thread-safe.

    `add_bos` prepends BOS to a raw prompt, and `add_bos_to_chat` to a chat whose template omits it. A method that takes
    `context_length` raises ContextFullError for a longer prompt.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        token_decoder: TokenDecoder,
        *,
        bos_token_id: int | None,
        add_bos: bool,
        add_bos_to_chat: bool,
        stop_token_ids: Iterable[int],
        chat_template: ChatTemplate | None,
        source_end_id: int | None = None,
    ) -> None:
        """An encoder-decoder's prompt ends with `source_end_id`, and its output is a new text, not a continuation."""
        named_stop_ids = {
            name: token_id for name in KNOWN_STOP_TOKENS if (token_id := backend.token_to_id(name)) is not None
        }
        _configure_special_tokens(backend, named_stop_ids)
        if "<|return|>" in named_stop_ids:  # in that chat format, <|end|> separates the reasoning from the answer
            named_stop_ids.pop("<|end|>", None)
        added_tokens = backend.get_added_tokens_decoder()
        self.bos_token_id = bos_token_id
        self.source_end_id = source_end_id
        self.stop_token_ids: frozenset[int] = frozenset([*stop_token_ids, *named_stop_ids.values()])
        self.special_token_ids: Mapping[str, int] = {
            token.content: token_id for token_id, token in added_tokens.items() if token.special
        }
        self.chat_template_source = chat_template.source if chat_template else ""
        self.history_adapter = HistoryAdapter(chat_template.render if chat_template else lambda *_, **__: "")
        self._backend = backend
        self._token_decoder = token_decoder
        self._add_bos = add_bos
        self._add_bos_to_chat = add_bos_to_chat
        self._chat_template = chat_template
        self._escaper = SpecialTokenEscaper(self.special_token_ids)
        # Added tokens are plain text, except that SentencePiece marks the spaces in them too.
        decode_added_token = decode_sentence_piece if token_decoder is decode_sentence_piece else str.encode
        self._token_bytes = {
            token_id: b"" if token.special else decode_added_token(token.content)
            for token_id, token in added_tokens.items()
        }

    @cached_property
    def vocab_size(self) -> int:
        """The largest token id plus one. This can exceed the token count, since ids may have gaps."""
        size: int = max(self._backend.get_vocab().values(), default=-1) + 1
        if size > MAX_VOCAB_SIZE:
            raise UserError(f"Token id {size - 1:,} exceeds {MAX_VOCAB_SIZE - 1:,}. Download the tokenizer again.")
        return size

    @property
    def prompt_prefix(self) -> list[int]:
        """The token ids that start every raw prompt: BOS, if the model requires it."""
        return self._encode("", self._add_bos)

    @property
    def has_chat_template(self) -> bool:
        return self._chat_template is not None

    def encode(self, text: str) -> list[int]:
        """Encode `text` as plain text: add no BOS, and do not match special tokens."""
        return self._encode(self._escaper.escape_text(text), add_bos=False)

    def encode_markup(self, text: str) -> list[int]:
        """Encode `text` with its special tokens matched, and add no BOS."""
        return self._encode(text, add_bos=False)

    def encode_prompt(self, text: str, context_length: int | None = None) -> list[int]:
        """Encode a raw prompt: match special tokens, and add the BOS and end tokens that the model requires."""
        if token_ids := self._encode(text, self._add_bos, context_length):
            return token_ids if self.source_end_id in (None, token_ids[-1]) else [*token_ids, self.source_end_id]
        if self.bos_token_id is None:
            raise UserError("The prompt is empty and the model has no BOS token. Pass a non-empty prompt.")
        return [self.bos_token_id]

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], context_length: int | None = None, **template_kwargs: Any
    ) -> list[int]:
        """Encode `messages` with the chat template, including the generation prompt."""
        return self.encode_rendered_chat(self.render_chat(messages, **template_kwargs), context_length)

    def encode_rendered_chat(self, text: str, context_length: int | None = None) -> list[int]:
        return self._encode(text, self._add_bos_to_chat, context_length)

    def encode_rendered_images(
        self, text: str, images: ImageMarkups, context_length: int | None = None
    ) -> tuple[list[int], list[ImageRun]]:
        """As `encode_rendered_chat`, for a `text` that refers to `images`. Also return where their tokens are."""
        token_ids, runs = expand_images(
            text,
            images,
            lambda piece, is_first: self._encode(piece, is_first and self._add_bos_to_chat, context_length),
        )
        if context_length and len(token_ids) > context_length:
            raise ContextFullError(len(token_ids), context_length)
        return token_ids, runs

    def encode_user_prompt(self, text: str, raw: bool, context_length: int | None = None) -> list[int]:
        """Encode `text` as a user message, or as a raw prompt if `raw` or the model has no chat template."""
        if raw or not self.has_chat_template:
            return self.encode_prompt(text, context_length)
        return self.encode_chat([{"role": "user", "content": text}], context_length)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], images: ImageMarkups | None = None, /, **template_kwargs: Any
    ) -> str:
        """Render `messages` with special tokens escaped, also in `template_kwargs` (variables such as `tools`).

        With `images`, the messages come from `extract_images`, and the result refers to the images as they do.
        """
        if self._chat_template is None:
            raise UserError("The model has no chat template. Pass a raw prompt, or use an instruct model.")
        if not messages:
            raise UserError("`messages` is empty. Pass at least one message.")
        try:
            escaped_messages = [self._escape_message(message) for message in messages]
            variables = self._escaper.escape_json(template_kwargs)
            if variables.get("tools"):
                variables["tools"] = self.history_adapter.adapt_tools(variables["tools"])
            render = partial(self._chat_template.render, **variables)
            adapted_messages = self.history_adapter.adapt_messages(escaped_messages)
            text = render_with_images(render, adapted_messages, images.marker) if images else render(adapted_messages)
        except RecursionError:
            raise UserError("A message's tool_calls are nested too deeply. Flatten their arguments.") from None
        if not text:
            raise UserError(
                "The chat template rendered an empty prompt. Check the messages' roles, or use a raw prompt."
            )
        return restore_markers(text)

    def decode(self, token_ids: Iterable[int]) -> str:
        """Return the text of `token_ids` as a continuation, keeping a leading space. Special tokens are omitted."""
        return b"".join(map(self.get_token_bytes, token_ids)).decode("utf-8", "replace")

    def get_token_bytes(self, token_id: int) -> bytes:
        """Return the bytes of `token_id`, or b"" if it is outside the vocabulary, as padded embedding rows are."""
        if not 0 <= token_id < MAX_VOCAB_SIZE:
            return b""
        if token_id not in self._token_bytes:
            token = self._backend.id_to_token(token_id)
            self._token_bytes[token_id] = self._token_decoder(token) if token else b""
        return self._token_bytes[token_id]

    def _encode(self, text: str, add_bos: bool, context_length: int | None = None) -> list[int]:
        if not is_valid_unicode(text):
            raise UserError("The text is not valid Unicode. Convert it to UTF-8.")
        if context_length and len(find_sufficient_prefix(self._backend, text, context_length)) < len(text):
            raise ContextFullError(None, context_length)
        (token_ids,) = encode_texts(self._backend, [text], add_special_tokens=False)
        if add_bos and self.bos_token_id is not None and token_ids[:1] != [self.bos_token_id]:
            token_ids = [self.bos_token_id, *token_ids]
        if context_length and len(token_ids) > context_length:
            raise ContextFullError(len(token_ids), context_length)
        return token_ids

    def _escape_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        if not (
            isinstance(message, Mapping)
            and {"role", "content"} <= message.keys()
            and all(isinstance(value, str) for key, value in message.items() if key != "tool_calls")
        ):
            raise UserError('A message must contain only strings, as in {"role": "user", "content": "Hello"}.')
        calls = message.get("tool_calls") or []
        if not (isinstance(calls, list | tuple) and all(isinstance(call, Mapping) for call in calls)):
            raise UserError("A message's tool_calls must be a list of objects.")
        fields = {key: value for key, value in message.items() if key != "tool_calls" or calls}
        return dict(self._escaper.escape_json(fields))


def _configure_special_tokens(backend: tokenizers.Tokenizer, stop_tokens: Iterable[str]) -> None:
    """Make `backend` match special tokens before normalization, and remove ESCAPE_MARKER during it."""
    added_tokens = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    special_names = {name for name, token in added_tokens.items() if token.special}.union(stop_tokens)
    tokens = [added_tokens.get(name) or tokenizers.AddedToken(name) for name in sorted(special_names)]
    backend.add_special_tokens(
        [
            tokenizers.AddedToken(
                token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False, special=True
            )
            for token in tokens
        ]
    )
    existing_normalizers = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE_MARKER, ""), *existing_normalizers])
