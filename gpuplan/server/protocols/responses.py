"""OpenAI's `/v1/responses`, without stored state."""

import secrets
import time
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from gpuplan.server.choices import Usage
from gpuplan.server.errors import ApiError
from gpuplan.server.protocols.blocks import BlockWriter
from gpuplan.server.protocols.chat_completions import MAX_MESSAGE_COUNT, ChatCompletionRequest, ReasoningEffort
from gpuplan.server.protocols.generation import (
    ProtocolRequest,
    ResponseContext,
    ResponseWriter,
    TokenLimit,
    format_speculation_usage,
    parse_arguments,
)
from gpuplan.server.protocols.responses_items import (
    CUSTOM_INPUT_KEY,
    ClientTool,
    Item,
    Tool,
    ToolListItem,
    index_client_tools,
    iterate_chat_messages,
    qualify_name,
)
from gpuplan.server.protocols.schema import RequestSchema, validate_fields
from gpuplan.server.transport import JsonObject
from gpuplan.text.output.parser import Fragment

TEXT_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}
ITEM_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ToolReference(RequestSchema):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def to_chat_choice(self) -> JsonObject:
        return {"type": "function", "function": {"name": qualify_name(self.namespace, self.name)}}


class AllowedToolsChoice(RequestSchema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolReference]

    def to_chat_choice(self) -> JsonObject:
        tools = [tool.to_chat_choice() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


class Reasoning(RequestSchema):
    ignored_fields: ClassVar = frozenset({"summary", "generate_summary", "context"})  # all the reasoning is returned
    effort: ReasoningEffort | None = None


class TextFormat(RequestSchema):
    ignored_fields: ClassVar = frozenset({"name", "description"})
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = True


class TextConfig(RequestSchema):
    format: TextFormat = Field(default_factory=TextFormat)
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesRequest(ProtocolRequest):
    ignored_fields: ClassVar = frozenset({"client_metadata", "stream_options", "access_programs", "request_country"})
    no_op_values: ClassVar = {"background": False, "truncation": "disabled", "top_logprobs": 0}
    input: Annotated[
        list[Item],
        Field(max_length=MAX_MESSAGE_COUNT, fail_fast=True),
        BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value),
    ]
    instructions: str | None = None
    max_output_tokens: TokenLimit = None
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ToolReference | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: TextConfig = Field(default_factory=TextConfig)
    include: list[Literal["reasoning.encrypted_content"]] = Field([])
    chat_template_kwargs: dict[str, Any] = Field({})

    def index_tools(self) -> dict[str, ClientTool]:
        history_tools = [tool for item in self.input if isinstance(item, ToolListItem) for tool in item.tools]
        return index_client_tools([*self.tools, *history_tools])

    def to_generation_request(self) -> ChatCompletionRequest:
        system_messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        text_format = self.text.format
        json_schema = None if text_format.schema_ is None else text_format.model_dump(exclude={"type"}, by_alias=True)
        fields = self.dump_common_fields() | {
            "messages": [*system_messages, *iterate_chat_messages(self.input)],
            "max_tokens": self.max_output_tokens,
            "tools": [tool.to_chat_tool() for tool in self.index_tools().values()],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.to_chat_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "response_format": {"type": text_format.type, "json_schema": json_schema},
            "chat_template_kwargs": {"verbosity": self.text.verbosity, **self.chat_template_kwargs},
        }
        return validate_fields(fields, ChatCompletionRequest)

    def create_writer(self, context: ResponseContext) -> ResponseWriter:
        return ResponsesWriter(self, context)


class ResponsesWriter(BlockWriter):
    def __init__(self, request: ResponsesRequest, context: ResponseContext) -> None:
        super().__init__()
        self._tools = request.index_tools()
        self._sequence_numbers = count()
        self._item_id = ""
        echoed_fields = {
            "instructions",
            "max_output_tokens",
            "parallel_tool_calls",
            "temperature",
            "tool_choice",
            "top_p",
        }
        self._response: JsonObject = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **request.model_dump(include=echoed_fields),
            "tools": [tool.model_dump(exclude_unset=True) for tool in request.tools],
        }

    def start_stream(self) -> str:
        self._add_event("response.created", response=self._response)
        self._add_event("response.in_progress", response=self._response)
        return self._pop_events()

    def end_stream(self, usage: Usage) -> str:
        response = self._format_final_response(usage)
        self._add_event(f"response.{response['status']}", response=response)
        return self._pop_events()

    def fail_stream(self, error: ApiError) -> str:
        failure = {"status": "failed", "error": {"code": error.code or "server_error", "message": error.message}}
        self._add_event("response.failed", response={**self._response, **failure, "output": self._finished_blocks})
        return self._pop_events()

    def _add_event(self, event_type: str, **fields: Any) -> None:
        self._events.append({"type": event_type, "sequence_number": next(self._sequence_numbers), **fields})

    def _add_item_event(self, event_type: str, **fields: Any) -> None:
        self._add_event(event_type, item_id=self._item_id, output_index=len(self._finished_blocks), **fields)

    def _start_block(self, block: Fragment) -> None:
        self._item_id = f"{ITEM_ID_PREFIXES[block.kind]}_{secrets.token_hex(12)}"
        item = self._format_item(block, "", "in_progress")
        self._add_event("response.output_item.added", output_index=len(self._finished_blocks), item=item)
        if block.kind != "call":
            self._add_item_event("response.content_part.added", content_index=0, part=_format_part(block, ""))

    def _extend_block(self, block: Fragment, text: str) -> None:
        if block.kind != "call":
            self._add_item_event(
                f"response.{TEXT_PART_TYPES[block.kind]}.delta", content_index=0, delta=text, logprobs=()
            )
        elif self._tools[block.text].definition.type == "function":
            self._add_item_event("response.function_call_arguments.delta", delta=text)

    def _finish_block(self, block: Fragment, text: str, is_truncated: bool) -> JsonObject:
        item = self._format_item(block, text, "incomplete" if is_truncated else "completed")
        if block.kind != "call":
            self._add_item_event(
                f"response.{TEXT_PART_TYPES[block.kind]}.done", content_index=0, text=text, logprobs=()
            )
            self._add_item_event("response.content_part.done", content_index=0, part=_format_part(block, text))
        elif item["type"] == "function_call":
            self._add_item_event("response.function_call_arguments.done", name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            self._add_item_event("response.custom_tool_call_input.delta", delta=item["input"])
            self._add_item_event("response.custom_tool_call_input.done", input=item["input"])
        self._add_event("response.output_item.done", output_index=len(self._finished_blocks), item=item)
        return item

    def _format_item(self, block: Fragment, text: str, status: str) -> JsonObject:
        item: JsonObject = {"id": self._item_id, "status": status}
        if block.kind != "call":
            item["content"] = [_format_part(block, text)] if text else []
            is_text = block.kind == "text"
            return item | (
                {"type": "message", "role": "assistant"} if is_text else {"type": "reasoning", "summary": []}
            )
        namespace, tool, _ = self._tools[block.text]
        item["call_id"] = block.call_id
        if tool.type == "tool_search":
            return item | {"type": "tool_search_call", "execution": "client", "arguments": parse_arguments(text)}
        item |= {"name": tool.name, **({"namespace": namespace} if namespace else {})}
        if tool.type == "custom":
            return item | {"type": "custom_tool_call", "input": parse_arguments(text).get(CUSTOM_INPUT_KEY, "")}
        return item | {"type": "function_call", "arguments": text}

    def _format_final_response(self, usage: Usage) -> JsonObject:
        is_truncated = self._final_delta.finish_reason == "length"
        return self._response | {
            "status": "incomplete" if is_truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": self._finished_blocks,
            "usage": {
                "input_tokens": usage.prompt_token_count,
                "input_tokens_details": {"cached_tokens": usage.cached_token_count, "cache_write_tokens": 0},
                "output_tokens": usage.output_token_count,
                "output_tokens_details": {
                    "reasoning_tokens": usage.reasoning_token_count,
                    **format_speculation_usage(usage),
                },
                "total_tokens": usage.prompt_token_count + usage.output_token_count,
            },
        }


def _format_part(block: Fragment, text: str) -> JsonObject:
    part = {"type": TEXT_PART_TYPES[block.kind], "text": text}
    return {**part, "annotations": [], "logprobs": []} if block.kind == "text" else dict(part)
