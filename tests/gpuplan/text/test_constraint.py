import random
from functools import cache

import jsonschema
import numpy as np
import pytest

from gpuplan.text.chat_format import Conversation
from gpuplan.text.constraint import OutputConstraint, OutputRequirements
from gpuplan.text.grammar import GrammarCompiler, build_json_rule
from gpuplan.text.output.syntax import load_bundled_syntaxes
from gpuplan.text.output.tools import Tool
from specs.support.errors import UserError
from tests.gpuplan.text.output.test_parser import TOOLS, for_each_template, parse_chunks
from tests.support.chat.chat_templates import ARGUMENTS, QUESTION, THINKING, collect_turn, render_turn

CALL = '<tool_call>\n{"name": "edit", "arguments": {"text": "a"}}\n</tool_call>'
JSON_OBJECT = build_json_rule({"type": "object"})
STRICT_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Os", 3]},
        "warm": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["days", "city"],
    "additionalProperties": False,
    "$defs": {
        "day": {
            "type": "object",
            "properties": {"hour": {"type": "integer", "minimum": 1, "maximum": 24}, "unit": {"const": "h"}},
            "required": ["hour"],
            "additionalProperties": False,
        }
    },
}


@cache
def get_compiler(chat_format):
    return GrammarCompiler(chat_format.tokenizer, chat_format.get_token_bytes)


def create_constraint(chat_format, tools=TOOLS, variables=THINKING, **requirements):
    prompt = chat_format.encode_conversation(Conversation(QUESTION, template_variables=variables))
    return OutputConstraint(chat_format, get_compiler(chat_format), prompt, OutputRequirements(tools, **requirements))


def list_allowed_ids(constraint):
    return np.flatnonzero(np.unpackbits(constraint.compute_token_bitmask().view(np.uint8), bitorder="little")).tolist()


def find_masked_text(chat_format, text, **options):
    """Return `text` and the end token from their first masked token on, or None if the constraint allows them."""
    constraint, tokenizer = create_constraint(chat_format, **options), chat_format.tokenizer
    token_ids = tokenizer.encode_markup(text + "</s>")
    for index, token_id in enumerate(token_ids):
        if token_id not in list_allowed_ids(constraint):
            return b"".join(map(chat_format.get_token_bytes, token_ids[index:])).decode()
        constraint.accept_token(token_id)
    return None


@for_each_template
@pytest.mark.parametrize("mode", ["auto", "strict", "required"])
def test_allows_the_turn_that_the_template_renders(get_chat_format, path, mode):
    chat_format = get_chat_format(path)
    arguments = chat_format.syntax.calls.arguments
    is_quote_limited = mode != "auto" and arguments and arguments.has_ambiguous_quote
    turn, text = render_turn(chat_format, {**ARGUMENTS, "text": "it's"} if is_quote_limited else ARGUMENTS)
    tools = [tool._replace(strict=mode == "strict") for tool in TOOLS]
    text = text.replace(turn.text, "") if mode == "required" else text
    assert find_masked_text(chat_format, text, tools=tools, is_call_required=mode == "required") is None


@pytest.mark.parametrize("family", load_bundled_syntaxes())
def test_random_required_calls_parse_and_follow_the_schema(get_chat_format, family):
    chat_format, rng = get_chat_format(family), random.Random(0)
    tools, variables = [Tool("f", STRICT_PARAMETERS, strict=True)], {"enable_thinking": False}
    for _ in range(8):
        constraint, data = create_constraint(chat_format, tools, variables, is_call_required=True), b""
        while not chat_format.tokenizer.stop_token_ids.intersection(allowed_ids := list_allowed_ids(constraint)):
            constraint.accept_token(token_id := rng.choice(allowed_ids))
            data += chat_format.get_token_bytes(token_id)
        fragments, has_complete_calls = parse_chunks(chat_format.syntax, [data.decode()], tools=tools)
        assert has_complete_calls, data
        for _, arguments in collect_turn(fragments).calls:
            jsonschema.validate(arguments, STRICT_PARAMETERS)


@pytest.mark.parametrize(
    ("family", "text", "options", "expected_masked_text"),
    [
        ("hermes", "<think>Use <tool_call> here</think>No.", {}, None),
        ("hermes", "<think>a</think>So <tool_call> here", {}, " here"),
        ("hermes", CALL.replace("edit", "exit"), {}, 'xit", "arguments": {"text": "a"}}\n</tool_call>'),
        ("hermes", f"{CALL}\n{CALL}", {"allows_parallel_calls": False}, CALL),
        ("hermes", CALL, {"is_call_required": True}, None),
        ("hermes", "<think>a", {"is_call_required": True}, ""),
        ("hermes", "<think>a</think>Text", {"is_call_required": True}, "Text"),
        ("hermes", "<think>[</think>\n\n{}", {"json_rule": JSON_OBJECT}, None),
        ("hermes", f"<think>[</think>{CALL}", {"json_rule": JSON_OBJECT}, None),
        ("hermes", "<think>", {"json_rule": JSON_OBJECT, "variables": {"enable_thinking": False}}, "hink>"),
        ("hermes", "<think>123456</think>", {"max_reasoning_tokens": 4}, "56</think>"),
        ("hermes", "<think>1234</think>56", {"max_reasoning_tokens": 4}, None),
        ("glm4.7", "{}", {"json_rule": JSON_OBJECT}, ""),
        ("glm4.7", "{}", {"json_rule": JSON_OBJECT, "variables": {"enable_thinking": False}}, None),
        ("llama3", '{"name": "edit", "age": 3}', {}, None),
        ("llama3", '{"name": "edit", "parameters": 3}', {}, "3}"),
        ("qwen3-coder", "</think><function=edit>\n<parameter=old>\n</parameter>\n</function>", {}, None),
        ("qwen3-coder", "</think><function=edit>\n</function>", {"is_call_required": True}, "/function>"),
        (
            "harmony",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>{}",
            {"json_rule": JSON_OBJECT},
            None,
        ),
    ],
)
def test_masks_only_invalid_output(get_chat_format, family, text, options, expected_masked_text):
    assert find_masked_text(get_chat_format(family), text, **options) == expected_masked_text


def test_is_inactive_until_a_call_starts_and_copies_are_independent(get_chat_format):
    chat_format = get_chat_format("hermes")
    constraint = create_constraint(chat_format)
    for token_id in chat_format.tokenizer.encode_markup("<think><tool_call></think>a<tool_call"):
        constraint.accept_token(token_id)
        assert not constraint.is_active
    (copied_constraint := constraint.copy()).accept_token(ord(">"))
    constraint.accept_token(ord("s"))
    assert (list_allowed_ids(copied_constraint), constraint.is_active) == ([ord("\n")], False)


@pytest.mark.parametrize("family", ["hermes", "qwen3-coder", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "items": {"type": "string", "pattern": "^(?!a)"}}, "look-around|pattern"),
    ],
)
def test_unenforceable_keyword_is_an_error_only_in_a_strict_tool(get_chat_format, family, schema, message):
    chat_format, tool = get_chat_format(family), Tool("f", {"properties": {"a": schema}})
    assert create_constraint(chat_format, [tool], is_call_required=True).is_active
    with pytest.raises(UserError, match=message):
        create_constraint(chat_format, [tool._replace(strict=True)])


def test_recursive_schema_is_enforced_and_a_deep_one_is_rejected(get_chat_format):
    def create_tools(depth):
        lists = {
            str(index): {"type": "array", "items": {"$ref": f"#/$defs/{(index + 1) % depth}"}} for index in range(depth)
        }
        return [Tool("f", {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": lists}, strict=True)]

    chat_format = get_chat_format("gemma4")
    assert find_masked_text(chat_format, "<|tool_call>call:f{a:[[],[[1", tools=create_tools(1)) == "1"
    with pytest.raises(UserError, match="nested too deeply"):
        create_constraint(chat_format, create_tools(1000))
