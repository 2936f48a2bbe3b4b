"""Anthropic's `/v1/messages`."""

import re
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from gpuplan.server.choices import Usage
from gpuplan.server.errors import ApiError
from gpuplan.server.protocols.blocks import BlockWriter
from gpuplan.server.protocols.chat_completions import (
    MAX_MESSAGE_COUNT,
    ChatCompletionRequest,
    FunctionName,
    ReasoningEffort,
)
from gpuplan.server.protocols.generation import (
    ProtocolRequest,
    ResponseContext,
    ResponseWriter,
    StopStrings,
    TokenLimit,
    format_speculation_usage,
    parse_arguments,
)
from gpuplan.server.protocols.images import Base64Data, DataUrl, create_chat_part
from gpuplan.server.protocols.schema import WRAP_STRING_IN_PART, RequestSchema, validate_fields
from gpuplan.server.transport import JsonObject, encode_json
from gpuplan.text.output.parser import Fragment

THINKING_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty
# Claude Code starts its system prompt with this header, whose value varies and would defeat the prefix cache.
BILLING_HEADER_PATTERN = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTA_FIELDS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class TextBlock(RequestSchema):
    ignored_fields: ClassVar = frozenset({"citations", "parsed_output"})
    type: Literal["text"]
    text: str


TextBlocks = Annotated[list[TextBlock], Field(fail_fast=True), WRAP_STRING_IN_PART]


class Base64Source(RequestSchema):
    ignored_fields: ClassVar = frozenset({"media_type"})
    type: Literal["base64"]
    data: Base64Data


class UrlSource(RequestSchema):
    type: Literal["url"]
    data: DataUrl = Field(alias="url")


class ImageBlock(RequestSchema):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")


class ThinkingBlock(RequestSchema):
    ignored_fields: ClassVar = frozenset({"signature", "data"})
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(RequestSchema):
    ignored_fields: ClassVar = frozenset({"caller"})
    type: Literal["tool_use"]
    id: str
    name: FunctionName
    input: dict[str, Any]


class ToolResultBlock(RequestSchema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], Field(fail_fast=True), WRAP_STRING_IN_PART
    ] = Field([])
    is_error: bool = False

    def to_chat_message(self) -> JsonObject:
        contents = [block.text if isinstance(block, TextBlock) else block.source.data for block in self.content]
        if self.is_error:
            has_text = contents and isinstance(contents[0], str)
            contents.insert(0, f"Error: {contents.pop(0) if has_text else ''!s}")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": list(map(create_chat_part, contents))}


Block = Annotated[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Message(RequestSchema):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Block], Field(fail_fast=True), WRAP_STRING_IN_PART]

    def iterate_chat_messages(self) -> Iterator[JsonObject]:
        """Yield a message for each tool result, and one for the other blocks."""
        parts, reasoning_texts, calls, has_results = [], [], [], False
        for block in self.content:
            match block:
                case TextBlock():
                    parts.append(create_chat_part(block.text))
                case ImageBlock():
                    parts.append(create_chat_part(block.source.data))
                case ThinkingBlock():
                    reasoning_texts.append(block.thinking)
                case ToolUseBlock():
                    calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
                case ToolResultBlock():
                    has_results = True
                    yield block.to_chat_message()
        if parts or calls or not has_results:
            yield {
                "role": self.role,
                "content": parts or "",
                "reasoning": "".join(reasoning_texts),
                "tool_calls": calls,
            }


class ToolDefinition(RequestSchema):
    ignored_fields: ClassVar = frozenset({"defer_loading", "eager_input_streaming"})
    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False

    def to_chat_tool(self) -> JsonObject:
        function = self.model_dump(include={"name", "description", "strict"})
        return {"type": "function", "function": {**function, "parameters": self.input_schema}}


class ToolChoice(RequestSchema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(RequestSchema):
    ignored_fields: ClassVar = frozenset({"display"})
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(RequestSchema):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestSchema):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessagesRequest(ProtocolRequest):
    ignored_fields: ClassVar = frozenset({"diagnostics", "inference_geo", "speed"})
    no_op_values: ClassVar = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGE_COUNT, fail_fast=True)
    system: TextBlocks = Field([])
    max_tokens: TokenLimit = None
    stop_sequences: StopStrings = Field([])
    tools: list[ToolDefinition] = Field([], fail_fast=True)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: dict[str, Any] = Field({})

    def to_generation_request(self) -> ChatCompletionRequest:
        system = BILLING_HEADER_PATTERN.sub("", "\n".join(block.text for block in self.system))
        messages: list[JsonObject] = [{"role": "system", "content": system}] if system else []
        messages += [chat_message for message in self.messages for chat_message in message.iterate_chat_messages()]
        choice, output_format = self.tool_choice, self.output_config.format
        tool_choices = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
        fields = self.dump_common_fields() | {
            "messages": messages,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.to_chat_tool() for tool in self.tools],
            "tool_choice": tool_choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
        }
        if self.thinking and self.thinking.type == "disabled":
            fields["reasoning_effort"] = "none"
        elif self.thinking:
            fields["chat_template_kwargs"] = {"enable_thinking": True, **self.chat_template_kwargs}
            fields["thinking_token_budget"] = self.thinking.budget_tokens
        if output_format:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": output_format.schema_}}
        return validate_fields(fields, ChatCompletionRequest)

    def create_writer(self, context: ResponseContext) -> ResponseWriter:
        return MessagesWriter(context)


class MessagesWriter(BlockWriter):
    def __init__(self, context: ResponseContext) -> None:
        super().__init__()
        self._message: JsonObject = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": context.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(context.prompt_token_ids[0]), "output_tokens": 0},
        }

    def start_stream(self) -> str:
        self._add_event("message_start", message=self._message)
        return self._pop_events()

    def end_stream(self, usage: Usage) -> str:
        self._add_event("message_delta", delta=self._format_stop_reason(), usage=_format_usage(usage))
        self._add_event("message_stop")
        return self._pop_events()

    def fail_stream(self, error: ApiError) -> str:
        return f"event: error\ndata: {encode_json(error.to_anthropic_body())}\n\n"

    def _start_block(self, block: Fragment) -> None:
        self._add_event("content_block_start", index=len(self._finished_blocks), content_block=_format_block(block, ""))

    def _extend_block(self, block: Fragment, text: str) -> None:
        self._add_block_delta(*DELTA_FIELDS[block.kind], text)

    def _finish_block(self, block: Fragment, text: str, is_truncated: bool) -> JsonObject:
        if block.kind == "reasoning":
            self._add_block_delta("signature_delta", "signature", THINKING_SIGNATURE)
        self._add_event("content_block_stop", index=len(self._finished_blocks))
        return _format_block(block, text)

    def _add_block_delta(self, delta_type: str, field: str, text: str) -> None:
        self._add_event(
            "content_block_delta", index=len(self._finished_blocks), delta={"type": delta_type, field: text}
        )

    def _format_final_response(self, usage: Usage) -> JsonObject:
        content = self._finished_blocks
        return {**self._message, "content": content, **self._format_stop_reason(), "usage": _format_usage(usage)}

    def _format_stop_reason(self) -> JsonObject:
        delta = self._final_delta
        stop_reason = "stop_sequence" if delta.stop_string else STOP_REASONS.get(delta.finish_reason or "")
        return {"stop_reason": stop_reason, "stop_sequence": delta.stop_string}


def _format_block(block: Fragment, text: str) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": THINKING_SIGNATURE if text else ""}
    if block.kind == "text":
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": block.call_id, "name": block.text, "input": parse_arguments(text)}


def _format_usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_token_count - usage.cached_token_count,
        "cache_read_input_tokens": usage.cached_token_count,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_token_count,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_token_count, **format_speculation_usage(usage)},
    }
