"""`/tokenize`, with the fields of both llama.cpp and vLLM."""

from typing import Any

from pydantic import model_validator

from gpuplan.server.protocols.chat_completions import ChatCompletionRequest
from gpuplan.server.protocols.schema import RequestSchema, validate_fields


class TokenizeRequest(RequestSchema):
    model: str = ""
    content: str | None = None
    add_special: bool = False  # whether `content` gets the BOS that a prompt would
    parse_special: bool = True
    prompt: str | None = None
    add_special_tokens: bool = True  # whether `prompt` does
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _validate_fields(self) -> "TokenizeRequest":
        if [self.content, self.prompt, self.messages].count(None) != 2:
            raise ValueError("exactly one of content, prompt and messages is required")
        if self.add_special and not self.parse_special:
            raise ValueError("add_special requires parse_special")
        return self

    def to_chat_request(self) -> ChatCompletionRequest:
        return validate_fields(self.model_dump(include=set(ChatCompletionRequest.model_fields)), ChatCompletionRequest)
