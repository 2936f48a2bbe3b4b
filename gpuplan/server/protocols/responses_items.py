"""The tools and the input items of OpenAI's `/v1/responses`, and their chat completion equivalents.

A chat template knows only functions, so every tool that the client runs is shown to the model as one.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from gpuplan.server.protocols.chat_completions import FunctionName
from gpuplan.server.protocols.images import DataUrl, create_chat_part
from gpuplan.server.protocols.schema import WRAP_STRING_IN_PART, RequestSchema
from gpuplan.server.transport import JsonObject

CUSTOM_INPUT_KEY = "input"  # the only argument of a custom tool's function
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT_KEY: {"type": "string"}},
    "required": [CUSTOM_INPUT_KEY],
    "additionalProperties": False,
}
TOOL_SEARCH_NAME = "tool_search"


def qualify_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(RequestSchema):
    ignored_fields: ClassVar = frozenset({"defer_loading", "output_schema"})
    type: Literal["function"]
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def to_chat_function(self) -> JsonObject:
        return self.model_dump(include={"description", "parameters", "strict"})


class CustomToolFormat(RequestSchema):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class CustomTool(RequestSchema):
    ignored_fields: ClassVar = frozenset({"defer_loading"})
    type: Literal["custom"]
    name: FunctionName
    description: str = ""
    format: CustomToolFormat = Field(default_factory=CustomToolFormat)

    def to_chat_function(self) -> JsonObject:
        grammar = f"\n\n`{CUSTOM_INPUT_KEY}` must match this {self.format.syntax} grammar:\n{self.format.definition}"
        description = self.description + grammar * (self.format.type == "grammar")
        return {"description": description, "parameters": CUSTOM_PARAMETERS, "strict": True}


class ToolSearchTool(RequestSchema):
    name: ClassVar[str] = TOOL_SEARCH_NAME
    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def to_chat_function(self) -> JsonObject:
        return self.model_dump(include={"description", "parameters"})


class NamespaceTool(RequestSchema):
    type: Literal["namespace"]
    name: FunctionName
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class WebSearchTool(RequestSchema):
    """Codex CLI offers this to every server. Only OpenAI can run it, so the model is not shown it."""

    model_config = ConfigDict(extra="ignore")
    type: Literal["web_search"]


Tool = Annotated[
    FunctionTool | CustomTool | ToolSearchTool | NamespaceTool | WebSearchTool, Field(discriminator="type")
]


class ClientTool(NamedTuple):
    namespace: str | None
    definition: FunctionTool | CustomTool | ToolSearchTool
    namespace_description: str = ""  # shown once, with the first member

    def to_chat_tool(self) -> JsonObject:
        function = {"name": qualify_name(self.namespace, self.definition.name), **self.definition.to_chat_function()}
        if self.namespace_description:
            function["description"] = f"{self.namespace_description}\n\n{function['description'] or ''}".rstrip()
        return {"type": "function", "function": function}


def index_client_tools(tools: Iterable[Tool]) -> dict[str, ClientTool]:
    """Return the tools that the client runs, by the name that the model sees."""
    client_tools: list[ClientTool] = []
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            client_tools += [
                ClientTool(tool.name, member, tool.description * (index == 0))
                for index, member in enumerate(tool.tools)
            ]
        elif not isinstance(tool, WebSearchTool):
            client_tools.append(ClientTool(None, tool))
    return {qualify_name(tool.namespace, tool.definition.name): tool for tool in client_tools}


class TextPart(RequestSchema):
    ignored_fields: ClassVar = frozenset({"logprobs"})
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class ImagePart(RequestSchema):
    ignored_fields: ClassVar = frozenset({"detail"})
    type: Literal["input_image"]
    image_url: DataUrl


TextParts = Annotated[list[TextPart], Field(fail_fast=True), WRAP_STRING_IN_PART]
ContentParts = Annotated[
    list[Annotated[TextPart | ImagePart, Field(discriminator="type")]], Field(fail_fast=True), WRAP_STRING_IN_PART
]


class BaseItem(RequestSchema):
    ignored_fields: ClassVar = frozenset(
        {"id", "status", "phase", "execution", "caller"}
        | {"encrypted_content", "encrypted_function_args", "internal_chat_message_metadata_passthrough"}
    )


class MessageItem(BaseItem):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: ContentParts

    @model_validator(mode="after")
    def _validate_fields(self) -> "MessageItem":
        if self.role != "user" and any(isinstance(part, ImagePart) for part in self.content):
            raise ValueError(f"an image requires the role user, got {self.role}")
        return self


class AgentMessageItem(BaseItem):
    type: Literal["agent_message"]
    author: str
    recipient: str
    content: TextParts


class ReasoningItem(BaseItem):
    type: Literal["reasoning"]
    summary: TextParts = Field([])
    content: TextParts = Field([])


class CallItem(BaseItem):
    type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    call_id: str
    name: FunctionName = TOOL_SEARCH_NAME
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""

    def to_chat_call(self) -> JsonObject:
        arguments = {CUSTOM_INPUT_KEY: self.input} if self.type == "custom_tool_call" else self.arguments
        return {
            "id": self.call_id,
            "function": {"name": qualify_name(self.namespace, self.name), "arguments": arguments},
        }


class CallOutputItem(BaseItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: ContentParts


class ToolListItem(BaseItem):
    """More tools for the rest of the conversation."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    role: str | None = None
    tools: list[Tool]


Item = Annotated[
    MessageItem | AgentMessageItem | ReasoningItem | CallItem | CallOutputItem | ToolListItem,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message", **item} if isinstance(item, dict) else item),
]


def iterate_chat_messages(items: Iterable[Item]) -> Iterator[JsonObject]:
    """Yield the messages of `items`. The reasoning, text and calls of one turn are separate items, but one message."""
    turn: JsonObject = {}
    for item in items:
        if not (fields := _convert_item(item)):
            continue
        starts_turn = fields["role"] != "assistant" or ("reasoning" in fields and turn.keys() - {"role", "reasoning"})
        if turn and (starts_turn or turn["role"] != "assistant"):
            yield turn
            turn = {}
        for key, value in fields.items():
            turn[key] = turn[key] + value if key in turn and key != "role" else value
    if turn:
        yield turn


def _convert_item(item: Item) -> JsonObject | None:
    match item:
        case MessageItem():
            return {"role": item.role, "content": _convert_parts(item.content)}
        case AgentMessageItem():
            return {"role": "user", "content": f"From {item.author}:\n{_join_parts(item.content)}"}
        case ReasoningItem():
            return {"role": "assistant", "reasoning": _join_parts(item.content or item.summary)}
        case CallItem():
            return {"role": "assistant", "tool_calls": [item.to_chat_call()]}
        case CallOutputItem():
            return {"role": "tool", "tool_call_id": item.call_id, "content": _convert_parts(item.output)}
        case ToolListItem(type="tool_search_output"):
            return {"role": "tool", "tool_call_id": item.call_id, "content": ", ".join(index_client_tools(item.tools))}
    return None


def _convert_parts(parts: Sequence[TextPart | ImagePart]) -> str | list[JsonObject]:
    """Return a string unless there is an image, so that the items of one turn can be concatenated."""
    if len(text_parts := [part for part in parts if isinstance(part, TextPart)]) == len(parts):
        return _join_parts(text_parts)
    return [create_chat_part(part.text if isinstance(part, TextPart) else part.image_url) for part in parts]


def _join_parts(parts: Iterable[TextPart]) -> str:
    return "\n".join(part.text for part in parts)
