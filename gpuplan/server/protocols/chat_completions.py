"""OpenAI's `/v1/chat/completions`. The other chat protocols translate their requests to this one."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gpuplan.server.choices import ChoiceDelta
from gpuplan.server.protocols.completions import ChoiceWriter
from gpuplan.server.protocols.generation import (
    GenerationRequest,
    ResponseContext,
    ResponseWriter,
    TokenLimit,
    TopLogprobsCount,
    parse_arguments,
)
from gpuplan.server.protocols.images import DataUrl
from gpuplan.server.protocols.schema import WRAP_STRING_IN_PART, RequestSchema
from gpuplan.server.transport import JsonObject
from gpuplan.text.chat_format import Conversation
from gpuplan.text.output.tools import Tool

MAX_MESSAGE_COUNT = 16_384
MAX_TOOL_COUNT = 128
RESERVED_TEMPLATE_VARIABLES = ("messages", "tools", "add_generation_prompt")

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(RequestSchema):
    type: Literal["text"]
    text: str


class ImageUrl(RequestSchema):
    ignored_fields: ClassVar = frozenset({"detail"})  # the checkpoint determines the resolution
    url: DataUrl


class ImagePart(RequestSchema):
    type: Literal["image_url"]
    image_url: ImageUrl


ContentPart = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class FunctionCall(RequestSchema):
    name: FunctionName
    # Chat templates serialize the arguments themselves.
    arguments: Annotated[
        dict[str, Any], BeforeValidator(lambda value: parse_arguments(value) if isinstance(value, str) else value)
    ]


class ToolCall(RequestSchema):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(RequestSchema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], Field(fail_fast=True), WRAP_STRING_IN_PART] = Field([])
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, exclude=True)
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> "ChatMessage":
        if self.role != "assistant" and (self.tool_calls or not (self.content or self.role == "tool")):
            raise ValueError(f"a {self.role} message must have content and must not have tool_calls")
        self.reasoning_content = self.reasoning_content or self.reasoning
        return self

    def to_template_dict(self) -> dict[str, Any]:
        """Return the message without empty fields, since some templates only test whether a key is present."""
        role = "system" if self.role == "developer" else self.role
        fields = {key: value for key, value in self.model_dump(exclude={"content"}).items() if value}
        return {**fields, "role": role, "content": [part.model_dump() for part in self.content]}


class FunctionDefinition(RequestSchema):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool = Field(False, exclude=True)


class ToolDefinition(RequestSchema):
    type: Literal["function"]
    function: FunctionDefinition


class AllowedTools(RequestSchema):
    mode: Literal["auto", "required"]
    tools: list[ToolDefinition]


class AllowedToolsChoice(RequestSchema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatCompletionRequest(GenerationRequest):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGE_COUNT, fail_fast=True)
    max_completion_tokens: TokenLimit = None
    logprobs: bool = False
    top_logprobs: TopLogprobsCount = 0
    tools: list[ToolDefinition] = Field([], max_length=MAX_TOOL_COUNT)
    tool_choice: Literal["none", "auto", "required"] | ToolDefinition | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @field_validator("chat_template_kwargs")
    @classmethod
    def _validate_template_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name in variables.keys() & RESERVED_TEMPLATE_VARIABLES:
            raise ValueError(f"{name} is a field of the request, not a template variable")
        return {name: value for name, value in variables.items() if value is not None}

    @model_validator(mode="after")
    def _validate_fields(self) -> "ChatCompletionRequest":
        tool_names = [tool.function.name for tool in self.tools]
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs requires logprobs=true")
        if len(set(tool_names)) < len(tool_names):
            raise ValueError("tools contains duplicate function names")
        for name in set(self._list_chosen_names()).difference(tool_names):
            raise ValueError(f"tool_choice function '{name}' is not defined in tools")
        if self.is_call_required and not self.list_callable_tools():
            raise ValueError("tool_choice is 'required', but tools is empty")
        if self.continue_final_message and (self.is_call_required or self.response_format.type != "text"):
            raise ValueError("continue_final_message cannot be combined with a response_format or a required call")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    @property
    def is_call_required(self) -> bool:
        choice = self.tool_choice
        return (choice.allowed_tools.mode if isinstance(choice, AllowedToolsChoice) else choice) not in ("none", "auto")

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, ToolDefinition)

    def _list_chosen_names(self) -> list[str]:
        match self.tool_choice:
            case ToolDefinition(function=function):
                return [function.name]
            case AllowedToolsChoice(allowed_tools=allowed_tools):
                return [tool.function.name for tool in allowed_tools.tools]
        return [] if self.tool_choice == "none" else [tool.function.name for tool in self.tools]

    def list_callable_tools(self) -> list[Tool]:
        names, functions = self._list_chosen_names(), (tool.function for tool in self.tools)
        return [
            Tool(function.name, function.parameters, function.strict)
            for function in functions
            if function.name in names
        ]

    def to_conversation(self) -> Conversation:
        return Conversation(
            [message.to_template_dict() for message in self.messages],
            [] if self.tool_choice == "none" else [tool.model_dump(exclude_none=True) for tool in self.tools],
            self.reasoning_effort,
            {**self.chat_template_kwargs, "add_generation_prompt": self.add_generation_prompt},
            self.continue_final_message,
        )

    def create_writer(self, context: ResponseContext) -> ResponseWriter:
        return ChatCompletionWriter(self, context)


class ChatCompletionWriter(ChoiceWriter):
    id_prefix, response_object_type, chunk_object_type = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatCompletionRequest, context: ResponseContext) -> None:
        super().__init__(request, context)
        self._has_logprobs = request.logprobs
        self._call_counts = [0] * request.n

    def start_stream(self) -> str:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return "".join(self._format_chunk({"index": index, **choice}) for index in range(len(self._call_counts)))

    def _format_choice(self, choice_index: int, delta: ChoiceDelta, is_chunk: bool) -> JsonObject:
        message: JsonObject = {}
        calls: list[JsonObject] = []
        for kind, text, call_id in delta.fragments:
            if kind == "text":
                message["content"] = message.get("content", "") + text
            elif kind == "reasoning":
                message["reasoning_content"] = message["reasoning"] = message.get("reasoning", "") + text
            elif kind == "call":
                index_field = {"index": self._call_counts[choice_index]} if is_chunk else {}
                calls.append(
                    {**index_field, "id": call_id, "type": "function", "function": {"name": text, "arguments": ""}}
                )
                self._call_counts[choice_index] += 1
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                calls.append({"index": self._call_counts[choice_index] - 1, "function": {"arguments": text}})
        if calls:
            message["tool_calls"] = calls
        if not is_chunk:
            message = {"role": "assistant", "content": None if calls else "", "refusal": None, **message}
        formatter = self._context.logprob_formatter
        return {
            "index": choice_index,
            "delta" if is_chunk else "message": message,
            "logprobs": formatter.format_chat_logprobs(delta.logprob_tokens) if self._has_logprobs else None,
            "finish_reason": delta.finish_reason,
        }
