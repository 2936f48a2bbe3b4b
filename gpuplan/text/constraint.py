"""Constrains a chat model's output. A schema or a call binds only after the reasoning."""

import codecs
import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from executors.interface import Array
from gpuplan.text.chat_format import ChatFormat, ChatPrompt
from gpuplan.text.grammar import ANY_TEXT, GrammarCompiler, GrammarMatcher, quote_literal
from gpuplan.text.output.call_grammar import OPTIONAL_WHITESPACE, build_call_grammar, join_alternatives, to_lexemes
from gpuplan.text.output.sections import Section, SectionSplitter
from gpuplan.text.output.syntax import CallSyntax, OutputSyntax
from gpuplan.text.output.tools import Tool
from specs.support.errors import UserError
from specs.support.integers import ceil_div


class OutputRequirements(NamedTuple):
    tools: Sequence[Tool] = ()  # those that may be called
    is_call_required: bool = False
    allows_parallel_calls: bool = True
    json_rule: str | None = None  # the Lark expression of the text
    max_reasoning_tokens: int | None = None


class OutputConstraint:
    """The grammar state of one request.

    With a schema or a required call, one matcher follows the whole output. Otherwise the constraint is inactive, and
    allows every token, until the text contains the start of a call.
    """

    def __init__(
        self, chat_format: ChatFormat, compiler: GrammarCompiler, prompt: ChatPrompt, requirements: OutputRequirements
    ) -> None:
        syntax, tokenizer = chat_format.syntax, chat_format.tokenizer
        self._compiler = compiler
        self._get_token_bytes = chat_format.get_token_bytes
        self._stop_token_ids = tokenizer.stop_token_ids
        self._word_count = ceil_div(tokenizer.vocab_size, 32)
        self._matcher: GrammarMatcher | None = None
        self._call_matcher: GrammarMatcher | None = None  # in its initial state
        self._undecoded_bytes = b""
        self._remaining_reasoning_tokens = requirements.max_reasoning_tokens
        self._reasoning_end_ids = tuple(tokenizer.encode_markup(syntax.reasoning.end))
        self._forced_token_ids: tuple[int, ...] = ()
        call_rules, triggers = None, []
        if syntax.calls and requirements.tools:
            call_rules = build_call_grammar(
                syntax.calls,
                requirements.tools,
                required=requirements.is_call_required,
                parallel=requirements.allows_parallel_calls,
            )
        if requirements.is_call_required or requirements.json_rule:
            json_rule = None if requirements.is_call_required else requirements.json_rule
            self._matcher = compiler.compile_matcher(*_build_output_grammars(syntax, prompt, call_rules, json_rule))
        elif syntax.calls and call_rules:
            self._call_matcher = compiler.compile_matcher(f"start: answer\n{call_rules}")
            triggers = _list_triggers(syntax.calls, requirements.tools)
        self._splitter = SectionSplitter(syntax, prompt.section, triggers, not syntax.calls or syntax.calls.text_before)
        self._enforce_reasoning_limit()

    @property
    def is_active(self) -> bool:
        return self._matcher is not None or bool(self._forced_token_ids)

    def copy(self) -> "OutputConstraint":
        constraint = copy.copy(self)
        constraint._splitter = copy.copy(self._splitter)
        constraint._matcher = self._matcher and self._matcher.copy()
        return constraint

    def compute_token_bitmask(self) -> Array:
        if self._forced_token_ids:
            word_index, bit_index = divmod(self._forced_token_ids[0], 32)
            bitmask = np.zeros(self._word_count, np.uint32)
            bitmask[word_index] = 1 << bit_index
            return bitmask.view(np.int32)
        return self._matcher.compute_token_bitmask() if self._matcher else np.full(self._word_count, -1, np.int32)

    def accept_token(self, token_id: int) -> None:
        self._forced_token_ids = self._forced_token_ids[1:]
        if token_id in self._stop_token_ids:  # only with `ignore_eos`; the rest of the output is unconstrained
            self._matcher = self._call_matcher = self._remaining_reasoning_tokens = None
        elif self._matcher:
            self._matcher.accept_token(token_id)
        if self._call_matcher or self._remaining_reasoning_tokens is not None:
            self._scan_token(token_id)

    def _scan_token(self, token_id: int) -> None:
        splitter, data = self._splitter, self._undecoded_bytes + self._get_token_bytes(token_id)
        text, decoded_length = codecs.utf_8_decode(data, "replace", False)
        self._undecoded_bytes = data[decoded_length:]
        if self._remaining_reasoning_tokens and splitter.section is Section.REASONING:
            self._remaining_reasoning_tokens -= 1
        if splitter.split_text(text, _discard_content):
            assert self._call_matcher
            matcher, call_prefix = self._call_matcher.copy(), splitter.buffer.encode() + self._undecoded_bytes
            try:
                for byte_token_id in self._compiler.encode_bytes(call_prefix):
                    matcher.accept_token(byte_token_id)
            except UserError:  # this token continues the trigger with other text, as in "<tool_call>`"
                splitter.section, splitter.buffer = Section.TEXT, ""
            else:
                self._matcher, self._call_matcher, self._remaining_reasoning_tokens = matcher, None, None
        self._enforce_reasoning_limit()

    def _enforce_reasoning_limit(self) -> None:
        is_at_limit = self._remaining_reasoning_tokens == 0 and self._splitter.section is Section.REASONING
        if is_at_limit and not (self._forced_token_ids or self._undecoded_bytes or self._splitter.buffer.strip()):
            self._forced_token_ids = self._reasoning_end_ids


def _discard_content(_section: Section, _text: str) -> None:
    pass


def _list_triggers(syntax: CallSyntax, tools: Sequence[Tool]) -> list[str]:
    """Return the texts that activate the grammar: a trigger, or the whole header of a call that starts with none."""
    headers = (syntax.list_start + header for tool in tools for header in syntax.format_headers(tool.name))
    return [*syntax.trigger, *(header.rstrip() for header in headers if not header.startswith(syntax.trigger))]


def _build_output_grammars(
    syntax: OutputSyntax, prompt: ChatPrompt, call_rules: str | None, json_rule: str | None
) -> list[str]:
    """Return alternative grammars for any reasoning that `prompt` allows, followed by calls or by JSON."""
    separator = OPTIONAL_WHITESPACE
    if syntax.message_start:
        separator += f" ({to_lexemes(syntax.message_start)} {OPTIONAL_WHITESPACE})?"
    answers = [(separator, call_rules)] if call_rules else []
    if json_rule:
        text_start = join_alternatives(map(to_lexemes, syntax.text.start or [""]))
        answers.append(
            (separator * (prompt.may_reason or bool(syntax.message_start)), f"answer: {text_start} {json_rule}")
        )
    grammars, is_open = [], prompt.section is Section.REASONING
    reasoning_start = "" if is_open else f"{OPTIONAL_WHITESPACE} {to_lexemes(syntax.reasoning.start)}"
    reasoning_rule = f"reasoning[lazy]: {ANY_TEXT} {quote_literal(syntax.reasoning.end)}"
    for prefix, rules in answers:
        if not is_open:
            grammars.append(f"start: {prefix} answer\n{rules}")
        if prompt.may_reason:
            grammars.append(f"start: {reasoning_start} reasoning {prefix} answer\n{reasoning_rule}\n{rules}")
    return grammars
