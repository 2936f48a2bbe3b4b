"""Converts a request to token ids, a grammar and a parser. This can be slow, so it runs outside the event loop."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

from gpuplan.engine.request import EncoderInput, Grammar
from gpuplan.server.errors import ApiError
from gpuplan.server.protocols.chat_completions import ChatCompletionRequest
from gpuplan.server.protocols.completions import CompletionRequest
from gpuplan.server.protocols.generation import GenerationRequest, ResponseFormat
from gpuplan.server.protocols.tokenization import TokenizeRequest
from gpuplan.tasks.prompts import PromptEncoder
from gpuplan.text.chat_format import ChatFormat, ChatPrompt
from gpuplan.text.constraint import OutputConstraint, OutputRequirements
from gpuplan.text.grammar import GrammarCompiler, build_json_grammar, build_json_rule, relax_schema
from gpuplan.text.output.parser import OutputParser
from gpuplan.text.tokenizer import ContextFullError
from specs.support.errors import UserError


class PreprocessedRequest(NamedTuple):
    prompt_token_ids: Sequence[Sequence[int]]  # each gets `n` choices
    logprobs: int | None
    grammar: Grammar | None
    create_parser: Callable[[], OutputParser] | None = None
    prompt_logprobs: bool = False
    encoder_inputs: tuple[EncoderInput, ...] = ()


class RequestPreprocessor:
    def __init__(self, chat_format: ChatFormat, prompt_encoder: PromptEncoder, context_length: int) -> None:
        self._prompt_encoder = prompt_encoder
        self._context_length = context_length
        self._chat_format = chat_format
        self._tokenizer = chat_format.tokenizer
        if self._tokenizer.stop_token_ids:  # index the vocabulary now: it holds the GIL, which would stall every stream
            with suppress(UserError):  # a vocabulary such as T5's cannot write JSON
                self._grammar_compiler.compile_matcher(build_json_grammar({}))

    @cached_property
    def _grammar_compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._tokenizer, self._chat_format.get_token_bytes)

    def preprocess_request(self, body: GenerationRequest) -> PreprocessedRequest:
        if isinstance(body, CompletionRequest):
            return self._preprocess_completion(body)
        assert isinstance(body, ChatCompletionRequest)
        return self._preprocess_chat(body)

    def count_prompt_tokens(self, body: ChatCompletionRequest) -> int:
        return len(self._encode_chat(body, None)[0].token_ids)

    def tokenize_text(self, body: TokenizeRequest) -> list[int]:
        if body.messages is not None:
            return self._encode_chat(body.to_chat_request(), None)[0].token_ids
        text, add_bos = (
            (body.prompt or "", body.add_special_tokens) if body.content is None else (body.content, body.add_special)
        )
        if not body.parse_special:
            return self._tokenizer.encode(text)
        return self._tokenizer.encode_prompt(text) if add_bos else self._tokenizer.encode_markup(text)

    def _preprocess_completion(self, body: CompletionRequest) -> PreprocessedRequest:
        prompts = [
            self._tokenizer.encode_prompt(prompt, self._context_length) if isinstance(prompt, str) else prompt
            for prompt in body.prompt
        ]
        if (max_prompt_length := max(map(len, prompts))) > self._context_length:
            raise ContextFullError(max_prompt_length, self._context_length)
        json_rule = _build_response_rule(body.response_format)
        if json_rule and body.ignore_eos:
            raise ApiError(400, "ignore_eos cannot be combined with a response_format", "invalid_value", "ignore_eos")
        grammar = self._grammar_compiler.compile_matcher(f"start: {json_rule}") if json_rule else None
        return PreprocessedRequest(
            prompts, body.logprobs, grammar, prompt_logprobs=body.echo and body.logprobs is not None
        )

    def _preprocess_chat(self, body: ChatCompletionRequest) -> PreprocessedRequest:
        (prompt, encoder_inputs), constraint = self._encode_chat(body, self._context_length), None
        requirements = OutputRequirements(
            body.list_callable_tools(),
            body.is_call_required,
            body.allows_parallel_calls,
            _build_response_rule(body.response_format),
            body.thinking_token_budget,
        )
        if requirements.tools or requirements.json_rule or requirements.max_reasoning_tokens is not None:
            constraint = OutputConstraint(self._chat_format, self._grammar_compiler, prompt, requirements)
        create_parser = partial(
            OutputParser,
            self._chat_format.syntax,
            prompt.section,
            requirements.tools,
            allows_text_before_call=requirements.json_rule is None,  # a JSON string may quote a call
        )
        logprobs = body.top_logprobs if body.logprobs else None
        return PreprocessedRequest(
            [prompt.token_ids], logprobs, constraint, create_parser, encoder_inputs=encoder_inputs
        )

    def _encode_chat(
        self, body: ChatCompletionRequest, context_length: int | None
    ) -> tuple[ChatPrompt, tuple[EncoderInput, ...]]:
        conversation = body.to_conversation()
        has_calls = any(message.tool_calls or message.role == "tool" for message in body.messages)
        if (conversation.tools or has_calls) and self._chat_format.syntax.calls is None:
            message = "the chat template writes tool calls in no known syntax; describe it with --output-syntax FILE"
            raise ApiError(400, message, "unsupported_parameter", "tools")
        return self._prompt_encoder.encode_conversation(self._chat_format, conversation, context_length)


def _build_response_rule(response_format: ResponseFormat) -> str | None:
    if (json_schema := response_format.json_schema) is None:
        return build_json_rule({"type": "object"}) if response_format.type == "json_object" else None
    if json_schema.strict:
        return build_json_rule(json_schema.schema_)
    return build_json_rule(relax_schema(json_schema.schema_) or json_schema.schema_, lenient=True)
