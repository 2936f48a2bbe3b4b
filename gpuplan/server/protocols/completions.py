"""OpenAI's `/v1/completions`, and the response format that chat completions share with it."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator, model_validator

from gpuplan.engine.request import TokenEvent
from gpuplan.server.choices import ChoiceDelta, Usage
from gpuplan.server.errors import ApiError
from gpuplan.server.protocols.generation import (
    MAX_CHOICE_COUNT,
    GenerationRequest,
    ResponseContext,
    ResponseWriter,
    TokenLimit,
    TopLogprobsCount,
    format_speculation_usage,
)
from gpuplan.server.transport import JsonObject, encode_json, format_sse_event

TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]


class CompletionRequest(GenerationRequest):
    prompt: list[str | TokenIds] = Field(min_length=1, max_length=MAX_CHOICE_COUNT)
    max_tokens: TokenLimit = 16
    logprobs: TopLogprobsCount | None = None
    echo: bool = False
    return_token_ids: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _wrap_single_prompt(cls, value: Any) -> Any:
        return value if isinstance(value, list) and not (value and isinstance(value[0], int)) else [value]

    @model_validator(mode="after")
    def _validate_fields(self) -> "CompletionRequest":
        if len(self.prompt) * self.n > MAX_CHOICE_COUNT:
            raise ValueError(f"n * len(prompt) must be at most {MAX_CHOICE_COUNT}, got {self.n * len(self.prompt)}")
        return self

    def create_writer(self, context: ResponseContext) -> ResponseWriter:
        return CompletionWriter(self, context)


class ChoiceWriter(ResponseWriter):
    """Writes a list of choices, or a stream of chunks with one choice each."""

    id_prefix: ClassVar[str]
    response_object_type: ClassVar[str]
    chunk_object_type: ClassVar[str]

    def __init__(self, request: GenerationRequest, context: ResponseContext) -> None:
        self._context = context
        self._include_usage = request.stream_options.include_usage
        self._common_fields: JsonObject = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object_type if request.stream else self.response_object_type,
            "created": int(time.time()),
            "model": context.model_name,
            **({"usage": None} if self._include_usage else {}),
        }
        self._chunk_prefix = f'data: {encode_json(self._common_fields).removesuffix("}")},"choices":['

    @abstractmethod
    def _format_choice(self, choice_index: int, delta: ChoiceDelta, is_chunk: bool) -> JsonObject: ...

    def _format_chunk(self, choice: JsonObject) -> str:
        return f"{self._chunk_prefix}{encode_json(choice)}]}}\n\n"

    def format_response(self, choices: Sequence[ChoiceDelta], usage: Usage) -> JsonObject:
        formatted_choices = [self._format_choice(index, choice, False) for index, choice in enumerate(choices)]
        return {**self._common_fields, "choices": formatted_choices, "usage": _format_usage(usage)}

    def start_stream(self) -> str:
        return ""

    def format_delta(self, choice_index: int, delta: ChoiceDelta) -> str:
        return self._format_chunk(self._format_choice(choice_index, delta, True))

    def end_stream(self, usage: Usage) -> str:
        return format_sse_event(self.format_response([], usage)) * self._include_usage + "data: [DONE]\n\n"

    def fail_stream(self, error: ApiError) -> str:
        return format_sse_event(error.to_openai_body())


def _format_usage(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_token_count,
        "completion_tokens": usage.output_token_count,
        "total_tokens": usage.prompt_token_count + usage.output_token_count,
        "prompt_tokens_details": {"cached_tokens": usage.cached_token_count},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_token_count,
            **format_speculation_usage(usage),
        },
    }


class CompletionWriter(ChoiceWriter):
    id_prefix, response_object_type, chunk_object_type = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, context: ResponseContext) -> None:
        super().__init__(request, context)
        decode = context.logprob_formatter.tokenizer.decode
        self._request = request
        self._prompt_texts = [prompt if isinstance(prompt, str) else decode(prompt) for prompt in request.prompt]
        self._echoed_indices: set[int] = set()

    def _format_choice(self, choice_index: int, delta: ChoiceDelta, is_chunk: bool) -> JsonObject:
        prompt_index, formatter = choice_index // self._request.n, self._context.logprob_formatter
        prompt_text, prompt_ids = self._prompt_texts[prompt_index], self._context.prompt_token_ids[prompt_index]
        text, logprobs = delta.join_fragments("text"), None
        if has_echo := self._request.echo and choice_index not in self._echoed_indices:
            self._echoed_indices.add(choice_index)
            text = prompt_text + text
        if self._request.logprobs is not None:
            tokens, offsets = delta.logprob_tokens, [len(prompt_text) + offset for offset in delta.text_offsets]
            if has_echo:
                tokens = [TokenEvent(prompt_ids[0]), *delta.prompt_logprob_tokens, *tokens]
                offsets = formatter.compute_text_offsets(prompt_ids, prompt_text) + offsets
            logprobs = formatter.format_completion_logprobs(tokens, offsets)
        choice = {"index": choice_index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        return {**choice, "token_ids": delta.token_ids} if self._request.return_token_ids else choice
