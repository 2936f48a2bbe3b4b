"""A model's chat template together with the syntax of its output."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gpuplan.text import chat_history
from gpuplan.text.chat_history import PARAGRAPH_BREAK, PROBE_FUNCTION, PROBE_TOOLS, Message, create_probe_messages
from gpuplan.text.chat_images import ImageMarkups, ImageRun
from gpuplan.text.output.sections import Section
from gpuplan.text.output.syntax import REASONING_EFFORTS, OutputSyntax, load_bundled_syntaxes, read_output_syntax
from gpuplan.text.tokenizer import Tokenizer
from specs.support.errors import UserError

NO_REASONING = "none"
CONTINUATION_MARKER = "\ufdd2\ufdec"  # noncharacters that mark the end of a message in the rendered text
TOOLS_PROMPT = "You can call these tools:\n{definitions}\n\nWrite a call as: {example}"


class Conversation(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()  # in the form of OpenAI's chat completions
    reasoning_effort: str | None = None  # NO_REASONING or one of REASONING_EFFORTS
    template_variables: Mapping[str, Any] = {}
    continue_final_message: bool = False
    images: ImageMarkups | None = None  # those that the messages refer to, after `extract_images`


class ChatPrompt(NamedTuple):
    token_ids: list[int]
    section: Section  # in which the output starts
    may_reason: bool
    image_runs: Sequence[ImageRun] = ()


class ChatFormat:
    """Thread-safe. The syntax is the file at `syntax_path`, or else the bundled one that matches the template."""

    def __init__(self, tokenizer: Tokenizer, syntax_path: Path | None = None) -> None:
        self.tokenizer = tokenizer
        self.syntax = read_output_syntax(syntax_path.expanduser()) if syntax_path else _detect_syntax(tokenizer)
        # A special token has no text, unless it is part of a marker.
        markers = self.syntax.list_markers()
        self._marker_bytes = {
            token_id: name.encode()
            for name, token_id in tokenizer.special_token_ids.items()
            if any(name in marker for marker in markers)
        }
        reasoning, source = self.syntax.reasoning, tokenizer.chat_template_source
        self._has_reasoning = reasoning.start in source or reasoning.end in source
        self._has_reasoning_switch = "enable_thinking" in source

    def get_token_bytes(self, token_id: int) -> bytes:
        return self._marker_bytes.get(token_id) or self.tokenizer.get_token_bytes(token_id)

    def encode_conversation(self, conversation: Conversation, context_length: int | None = None) -> ChatPrompt:
        messages, images, reasoning = list(conversation.messages), conversation.images, self.syntax.reasoning
        variables = {**self._get_effort_variables(conversation.reasoning_effort), **conversation.template_variables}
        if conversation.tools:
            variables["tools"] = conversation.tools
            if not self._shows_tools:
                messages = self._describe_tools(messages, conversation.tools)
        if conversation.continue_final_message:
            text = self._render_continuation(messages, images, variables)
            is_open = reasoning.start in (prefix := messages[-1]["content"]) and reasoning.end not in prefix
            section, may_reason = Section.REASONING if is_open else Section.TEXT, is_open
        else:
            text = self.tokenizer.render_chat(messages, images, **variables)
            is_open = text.rstrip().endswith(reasoning.start.strip())
            is_closed = text.rstrip().endswith(reasoning.end.strip())
            if variables.get("enable_thinking") is False and not is_closed:
                if is_open or (self._has_reasoning and not self._has_reasoning_switch):
                    text += reasoning.start * (not is_open) + reasoning.end
                is_open, is_closed = False, True
            section = Section.REASONING if is_open else Section.START
            may_reason = is_open or (self._has_reasoning and not is_closed)
        if images:
            token_ids, image_runs = self.tokenizer.encode_rendered_images(text, images, context_length)
            return ChatPrompt(token_ids, section, may_reason, image_runs)
        return ChatPrompt(self.tokenizer.encode_rendered_chat(text, context_length), section, may_reason)

    def _render_continuation(
        self, messages: Sequence[Message], images: ImageMarkups | None, variables: Mapping[str, Any]
    ) -> str:
        """Return the prompt that ends inside the last message, after its content."""
        final_message = {**messages[-1], "content": messages[-1]["content"] + CONTINUATION_MARKER}
        variables = {**variables, "add_generation_prompt": False}
        text = self.tokenizer.render_chat([*messages[:-1], final_message], images, **variables)
        if CONTINUATION_MARKER not in text:
            raise UserError("continue_final_message: the chat template does not render the last message's content")
        return text.rpartition(CONTINUATION_MARKER)[0]

    def _get_effort_variables(self, effort: str | None) -> dict[str, Any]:
        """Return the template variables for `effort`, or for the nearest one that the model supports."""
        if effort in (None, NO_REASONING):
            return {"enable_thinking": False} if effort else {}
        if not self._supported_efforts:
            return {"enable_thinking": True}
        ranks = {name: rank for rank, name in enumerate(REASONING_EFFORTS)}
        nearest_effort = min(reversed(self._supported_efforts), key=lambda name: abs(ranks[name] - ranks[str(effort)]))
        return {"enable_thinking": True, "reasoning_effort": nearest_effort}

    @cached_property
    def _supported_efforts(self) -> list[str]:
        messages, render_probe = create_probe_messages("user"), self.tokenizer.history_adapter.render_probe
        return [effort for effort in self.syntax.reasoning.efforts if render_probe(messages, reasoning_effort=effort)]

    @cached_property
    def _shows_tools(self) -> bool:
        text = self.tokenizer.history_adapter.render_probe(create_probe_messages("user"), tools=PROBE_TOOLS)
        return str(PROBE_FUNCTION["name"]) in text

    def _describe_tools(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
        """Return `messages` with `tools` in the system prompt, for a template that renders calls but not tools."""
        assert self.syntax.calls
        description = TOOLS_PROMPT.format(
            definitions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=self.syntax.calls.format_example("NAME", "KEY", "VALUE"),
        )
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": description}, *messages]
        return [{**messages[0], "content": messages[0]["content"] + PARAGRAPH_BREAK + description}, *messages[1:]]


def _detect_syntax(tokenizer: Tokenizer) -> OutputSyntax:
    """Return the bundled syntax in which the template writes a call, or else one that only has reasoning."""
    syntaxes = load_bundled_syntaxes().values()
    text = tokenizer.history_adapter.render_probe(chat_history.create_probe_exchange(), tools=PROBE_TOOLS)
    call = str(PROBE_FUNCTION["name"]), chat_history.PROBE_KEY, chat_history.PROBE_VALUE, chat_history.PROBE_ID
    for syntax in syntaxes:
        if syntax.calls and syntax.calls.format_example(*call) in text:
            return syntax
    for syntax in syntaxes:
        if syntax.reasoning.start in tokenizer.chat_template_source:
            return replace(syntax, calls=None)
    return OutputSyntax()
