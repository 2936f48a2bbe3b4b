"""A conversation that reuses its KV cache between turns."""

import secrets
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuplan.api.model import Model
from gpuplan.engine.config import EngineConfig
from gpuplan.engine.request import EncoderInput, Request
from gpuplan.tasks.generation import Generation
from gpuplan.text.chat_format import ChatFormat, ChatPrompt, Conversation
from gpuplan.text.chat_images import create_user_message
from gpuplan.text.output.parser import OutputParser
from specs.ir.sampling import SamplingParams
from specs.support.errors import UserError

MAX_IMAGE_FILE_BYTES = 256 << 20


class ChatSession:
    def __init__(
        self,
        model: Model,
        system: str | None,
        sampling: SamplingParams,
        seed: int | None,
        max_tokens: int | None,
        output_syntax: Path | None = None,
    ) -> None:
        if not model.tokenizer.has_chat_template:
            raise UserError(f"{model.name} has no chat template; use an instruct model, or `gpuplan run --raw`")
        self._chat_format = ChatFormat(model.tokenizer, output_syntax)
        self._prompt_encoder = model.prompt_encoder
        self.engine = model.engine
        self.engine.configure(EngineConfig(enable_prefix_caching=True, fix_pinned_plans=True))
        self.messages: list[dict[str, Any]] = []
        self.attached_images: list[bytes] = []  # the files that the next message starts with
        self.is_context_full = False  # whether the context length truncated the last reply
        self._system_messages = [{"role": "system", "content": system}] if system else []
        self._request = Request(
            (),
            max_tokens,
            sampling,
            seed or 0,
            model.tokenizer.stop_token_ids,
            is_reproducible=seed is not None,
        )

    def attach_image(self, path: Path) -> None:
        """Read the image now, so that later turns do not depend on the file."""
        try:
            with path.expanduser().open("rb") as file:
                data = file.read(MAX_IMAGE_FILE_BYTES + 1)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"cannot read the image {path} ({getattr(error, 'strerror', error)})") from None
        if len(data) > MAX_IMAGE_FILE_BYTES:
            raise UserError(f"the image {path} exceeds the limit of {MAX_IMAGE_FILE_BYTES >> 20} MiB")
        self._prompt_encoder.validate_image(data, f"the image {path}")
        self.attached_images.append(data)

    def generate_reply(
        self,
        text: str,
        write_text: Callable[[str], None],
        is_interrupted: Callable[[], bool],
        write_reasoning: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Stream the reply. An interrupted reply stays in `messages`; an empty one adds no turn."""
        user_message, chat_format = create_user_message(text, self.attached_images), self._chat_format
        prompt, encoder_inputs = self._encode_messages([*self.messages, user_message], self.engine.context_length)
        request = replace(self._request, prompt_token_ids=prompt.token_ids, encoder_inputs=encoder_inputs)
        if request.is_reproducible:  # so that the turn's plans do not depend on timing
            self.engine.wait_for_background_plans()
        else:
            request = replace(request, seed=secrets.randbits(31))
        generation = Generation(
            self.engine,
            chat_format.tokenizer,
            request,
            (),
            chat_format.get_token_bytes,
            is_interrupted=is_interrupted,
            prepare=False,
        )
        reply = {"role": "assistant", "content": "", "reasoning_content": ""}
        for fragment in OutputParser(chat_format.syntax, prompt.section).iterate_fragments(generation):
            key, write = ("content", write_text) if fragment.kind == "text" else ("reasoning_content", write_reasoning)
            reply[key] += fragment.text
            write(fragment.text)
        self.is_context_full = generation.is_context_full and not is_interrupted()
        if reply["content"] or reply["reasoning_content"]:
            self.messages += [user_message, reply]
            self.attached_images = []

    def trim_history(self) -> int:
        """Delete the oldest turns until half of the context is free, and return the deleted turn count."""

        def frees_half_context(turn_count: int) -> bool:
            prompt, _ = self._encode_messages(self.messages[2 * turn_count :])
            return len(prompt.token_ids) <= self.engine.usable_context_length // 2

        deleted_count = bisect_left(range(len(self.messages) // 2), True, key=frees_half_context)
        del self.messages[: 2 * deleted_count]
        return deleted_count

    def _encode_messages(
        self, messages: Sequence[dict[str, Any]], context_length: int | None = None
    ) -> tuple[ChatPrompt, tuple[EncoderInput, ...]]:
        conversation = Conversation([*self._system_messages, *messages])
        return self._prompt_encoder.encode_conversation(self._chat_format, conversation, context_length)
