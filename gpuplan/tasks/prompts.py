"""Converts messages, which may hold images, to a request's token ids and encoder inputs."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from executors.locking import synchronized_cached_property
from gpuplan.engine.encoder_runner import EncoderRunner
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.engine.plans.selector import StepError
from gpuplan.engine.request import EncoderInput
from gpuplan.runtime.model_source import ModelSource
from gpuplan.support.data_urls import decode_data_url
from gpuplan.text.chat_images import ImageMarkups, Markup, extract_images
from specs.checkpoints.checkpoint import Checkpoint
from specs.support.errors import UserError

if TYPE_CHECKING:
    from gpuplan.inputs.image_processing import ImageProcessor
    from gpuplan.text.chat_format import ChatFormat, ChatPrompt, Conversation
    from gpuplan.text.tokenizer import Tokenizer

MAX_IMAGE_COUNT = 128  # per prompt
MAX_CACHED_IMAGE_BYTES = 256 << 20  # of preprocessed images, which each turn of a conversation sends again
URL_PREFIXES = ("data:", "http://", "https://")


class EncodedPrompt(NamedTuple):
    token_ids: Sequence[int]
    encoder_inputs: tuple[EncoderInput, ...] = ()


class _PreparedImage(NamedTuple):
    markup: Markup
    encoder_inputs: Sequence[EncoderInput]  # one per run of image tokens

    @property
    def byte_count(self) -> int:
        return sum(array.nbytes for encoder_input in self.encoder_inputs for array in encoder_input.arrays.values())


class PromptEncoder:
    """Thread-safe. A method that takes `context_length` raises ContextFullError for a longer prompt."""

    def __init__(
        self, model_name: str, checkpoint: Checkpoint | None, tokenizer: Tokenizer, runner: ModelRunner | None
    ) -> None:
        self._model_name = model_name
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer
        self._runner = runner
        self._cached_images: dict[bytes, _PreparedImage] = {}  # by the digest of a file, least recently used first
        self._cache_lock = threading.Lock()

    def encode_messages(
        self, messages: Sequence[Mapping[str, Any]], context_length: int | None, skip_reasoning: bool = False
    ) -> EncodedPrompt:
        text_messages, sources = extract_images(messages)
        if not (sources or skip_reasoning):
            return EncodedPrompt(self._tokenizer.encode_chat(text_messages, context_length))
        from gpuplan.text.chat_format import NO_REASONING, Conversation

        conversation = Conversation(
            list(map(dict, messages)), reasoning_effort=NO_REASONING if skip_reasoning else None
        )
        prompt, encoder_inputs = self.encode_conversation(self._chat_format, conversation, context_length)
        return EncodedPrompt(prompt.token_ids, encoder_inputs)

    def encode_conversation(
        self, chat_format: ChatFormat, conversation: Conversation, context_length: int | None
    ) -> tuple[ChatPrompt, tuple[EncoderInput, ...]]:
        messages, sources = extract_images(conversation.messages)
        images, markups = self._prepare_images(sources, context_length), None
        if images:
            markups = ImageMarkups(self._processor.marker, self._placeholder_id, [image.markup for image in images])
        prompt = chat_format.encode_conversation(
            conversation._replace(messages=messages, images=markups), context_length
        )
        return prompt, tuple(
            replace(images[run.image_index].encoder_inputs[run.run_index], position=run.position)
            for run in prompt.image_runs
        )

    def validate_image(self, source: Any, name: str) -> None:
        """Raise UserError unless the model can read the image `source`."""
        self._get_or_prepare_image(source, name)

    def precompile_tower(self) -> None:
        """Prepare the vision tower for an image of any size. An error is left to the first image."""
        with suppress(UserError, StepError):
            policy = self._processor.policy
            self._tower.precompile_image_plans(
                self._processor.get_input_shapes, policy.min_image_tokens, policy.max_image_tokens
            )

    @cached_property
    def _chat_format(self) -> ChatFormat:
        from gpuplan.text.chat_format import ChatFormat

        return ChatFormat(self._tokenizer)

    @property
    def _tower(self) -> EncoderRunner:
        if not (self._runner and self._runner.reads_images and (tower := self._runner.encoder)):
            raise UserError(
                f"{self._model_name} cannot read images. Use a vision-language model, "
                "and keep a GGUF file's mmproj file in its directory."
            )
        return tower

    @synchronized_cached_property
    def _processor(self) -> ImageProcessor:
        from gpuplan.inputs.image_processing import ImageProcessor

        return ImageProcessor(ModelSource(self._tower.spec, self._checkpoint))

    @synchronized_cached_property
    def _placeholder_id(self) -> int:
        """The id of an image token. Its embedding is unused, so any id serves if the vocabulary lacks that token."""
        assert self._runner
        names, vocab_size = (self._processor.placeholder_token, self._processor.marker), self._runner.vocab_size
        token_ids = [self._tokenizer.special_token_ids.get(name, vocab_size) for name in names]
        return next((token_id for token_id in token_ids if token_id < vocab_size), 0)

    def _prepare_images(self, sources: Sequence[Any], context_length: int | None) -> list[_PreparedImage]:
        from gpuplan.text.tokenizer import ContextFullError

        if len(sources) > MAX_IMAGE_COUNT:
            raise UserError(f"the prompt has {len(sources):,} images, but the limit is {MAX_IMAGE_COUNT}")
        # Without a limit, counting the tokens of a few small files could preprocess gigabytes of pixels.
        context_length = context_length or (self._runner.max_context_length if self._runner else None)
        images, token_count = [], 0
        for image_number, source in enumerate(sources, 1):
            images.append(self._get_or_prepare_image(source, f"image {image_number}"))
            token_count += sum(encoder_input.row_count for encoder_input in images[-1].encoder_inputs)
            if context_length and token_count > 2 * context_length:
                raise ContextFullError(None, context_length)
        return images

    def _get_or_prepare_image(self, source: Any, name: str) -> _PreparedImage:
        if isinstance(source, str) and source.startswith(URL_PREFIXES):
            source = decode_data_url(source)
        if not isinstance(source, bytes):
            return self._prepare_image(source, name)
        key, cached_images = hashlib.sha256(source).digest(), self._cached_images
        image = cached_images.get(key) or self._prepare_image(source, name)
        with self._cache_lock:
            cached_images[key] = cached_images.pop(key, image)
            while sum(cached_image.byte_count for cached_image in cached_images.values()) > MAX_CACHED_IMAGE_BYTES:
                del cached_images[next(iter(cached_images))]
        return image

    def _prepare_image(self, source: Any, name: str) -> _PreparedImage:
        processor = self._processor  # a text model's error comes before that of a missing pillow
        from gpuplan.inputs.image_files import read_image

        tower_inputs, markup, grid = processor.process_image(read_image(source, name))
        return _PreparedImage(markup, [replace(self._tower.create_input(arrays), grid=grid) for arrays in tower_inputs])
