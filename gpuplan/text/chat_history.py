"""Rewrites a conversation into a form that its chat template renders in full.

Templates reject or silently drop what their authors did not expect. Each such limit is detected by rendering a small
probe conversation, the first time that a conversation depends on it.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from specs.support.errors import UserError

Message = dict[str, Any]
PARAGRAPH_BREAK = "\n\n"
SHORT_ID_LENGTH = 9  # Mistral's templates require exactly this many letters and digits
# Templates name an assistant's reasoning differently. "content" stands for a block in a list of content blocks.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "content")
PROBE_KEY, PROBE_VALUE, PROBE_ID = "key", "value", "probeid00"
PROBE_FUNCTION = {
    "name": "probe_function",
    "description": "probe_description",
    "parameters": {"type": "object", "properties": {PROBE_KEY: {"type": "string", "description": "A key."}}},
}
PROBE_TOOLS = [{"type": "function", "function": PROBE_FUNCTION}]


def create_probe_messages(*roles: str) -> list[Message]:
    return [{"role": role, "content": f"probe_content_{index}"} for index, role in enumerate(roles)]


def create_probe_exchange(
    call_id: str = PROBE_ID, values: Sequence[str] = (PROBE_VALUE,), **fields: Any
) -> list[Message]:
    """Return a question, an assistant message with `fields` and a call for each of `values`, and a tool's result."""
    functions = [{"name": PROBE_FUNCTION["name"], "arguments": {PROBE_KEY: value}} for value in values]
    calls = [{"id": call_id, "type": "function", "function": function} for function in functions]
    question, result = create_probe_messages("user", "tool")
    return [
        question,
        {"role": "assistant", "content": "", "tool_calls": calls, **fields},
        {**result, "tool_call_id": call_id},
    ]


class HistoryAdapter:
    def __init__(self, render: Callable[..., str]) -> None:
        """`render` takes messages, and template variables as keywords."""
        self._render = render
        self._role_support: dict[tuple[str, ...], bool] = {}

    def render_probe(self, messages: Sequence[Message], **variables: Any) -> str:
        """Return `messages` as the template renders them without adaptation, or "" if it fails."""
        try:
            return self._render(messages, **variables)
        except UserError:
            return ""

    def adapt_messages(self, messages: Sequence[Message]) -> list[Message]:
        messages = self._merge_roles(messages)
        if any(len(message.get("tool_calls", ())) > 1 for message in messages) and not self._supports_parallel_calls:
            messages = list(_split_parallel_calls(messages))
        return [self._adapt_fields(message) for message in messages]

    def adapt_tools(self, tools: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
        if all("description" in tool["function"] for tool in tools) or not self._requires_description:
            return tools
        return [{**tool, "function": {"description": "", **tool["function"]}} for tool in tools]

    def _merge_roles(self, messages: Sequence[Message]) -> list[Message]:
        """Merge the messages whose order the template does not support.

        A late system message becomes a user message. Moving it to the start would invalidate the cached prefix.
        """
        merged: list[Message] = []
        for message in messages:
            role, previous_role = message["role"], merged[-1]["role"] if merged else None
            if role == "system":
                context = {None: (), "system": ("system",)}.get(previous_role, ("user", "assistant"))
                if self._supports_roles(*context, "system", "user"):
                    merged.append(message)
                    continue
                role = "system" if previous_role == "system" else "user"
            if role == "assistant" and previous_role in (None, "system") and not self._supports_roles(role, "user"):
                merged.append({"role": "user", "content": ""})
            if merged and self._must_merge(merged[-1], role):
                previous = merged.pop()
                content = PARAGRAPH_BREAK.join(filter(None, (previous["content"], message["content"])))
                merged.append({**previous, **message, "role": previous_role, "content": content})
            else:
                merged.append({**message, "role": role})
        return merged

    def _must_merge(self, previous: Message, role: str) -> bool:
        match previous["role"], role:
            case "system", "system":
                return True
            case "user", "user":
                return not self._supports_roles("user", "user")
            case "assistant", "assistant":
                return "tool_calls" not in previous and not self._supports_roles("user", role, role, "user")
            case "tool", "user":
                return not self._supports_user_after_tool
        return False

    def _adapt_fields(self, message: Message) -> Message:
        if ("tool_calls" in message or message["role"] == "tool") and self._requires_short_ids:
            calls = [{**call, "id": _shorten_id(call.get("id", ""))} for call in message.get("tool_calls", ())]
            id_fields = (
                {"tool_calls": calls} if calls else {"tool_call_id": _shorten_id(message.get("tool_call_id", ""))}
            )
            message = message | id_fields
        message = dict(message)
        reasoning, content = message.pop("reasoning_content", ""), message["content"]
        if not reasoning:
            return message
        if content and "tool_calls" in message and not self._supports_text_with_reasoning:
            reasoning, content = reasoning + PARAGRAPH_BREAK + content, ""
        return message | _format_reasoning(self._reasoning_field, reasoning, content)

    def _supports_roles(self, *roles: str) -> bool:
        if roles not in self._role_support:
            messages = create_probe_messages(*roles)
            text = self.render_probe(messages)
            self._role_support[roles] = all(message["content"] in text for message in messages)
        return self._role_support[roles]

    def _render_exchange(self, *later_messages: Message, **arguments: Any) -> str:
        return self.render_probe([*create_probe_exchange(**arguments), *later_messages], tools=PROBE_TOOLS)

    @cached_property
    def _supports_user_after_tool(self) -> bool:
        return bool(self._render_exchange(*create_probe_messages("user")))

    @cached_property
    def _supports_parallel_calls(self) -> bool:
        return "probe_second" in self._render_exchange(values=(PROBE_VALUE, "probe_second"))

    @cached_property
    def _requires_short_ids(self) -> bool:
        return not self._render_exchange(call_id=f"call_{PROBE_ID}")

    @cached_property
    def _requires_description(self) -> bool:
        function = {key: value for key, value in PROBE_FUNCTION.items() if key != "description"}
        return not self.render_probe(create_probe_messages("user"), tools=[{"type": "function", "function": function}])

    @cached_property
    def _reasoning_field(self) -> str:
        for field in REASONING_FIELDS:
            text = self._render_exchange(**_format_reasoning(field, "probe_reasoning", ""))
            if re.search("(?<!['\"])probe_reasoning", text):  # a quote shows that the template printed the blocks' repr
                return field
        return REASONING_FIELDS[0]

    @cached_property
    def _supports_text_with_reasoning(self) -> bool:
        return bool(self._render_exchange(**_format_reasoning(self._reasoning_field, "probe_reasoning", "probe_text")))


def _format_reasoning(field: str, reasoning: str, content: str) -> Message:
    if field == "content":
        return {"content": [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]}
    return {field: reasoning, "content": content}


def _shorten_id(call_id: object) -> str:
    return re.sub("[^A-Za-z0-9]", "", str(call_id))[-SHORT_ID_LENGTH:].rjust(SHORT_ID_LENGTH, "0")


def _split_parallel_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Yield `messages` with one call per assistant message, each followed by its result."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        later_messages = (messages[later_index] for later_index in range(index, len(messages)))
        results = list(takewhile(lambda later: later["role"] == "tool", later_messages))
        index += len(results)
        for call in calls:
            yield {**message, "tool_calls": [call]}
            message, result_ids = (
                {"role": "assistant", "content": ""},
                [result.get("tool_call_id") for result in results],
            )
            if call.get("id") in result_ids:
                yield results.pop(result_ids.index(call.get("id")))
            elif results and not any(other.get("id") == result_ids[0] for other in calls):
                yield results.pop(0)
        yield from results
