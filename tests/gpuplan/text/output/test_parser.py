import json
import random

import pytest

from gpuplan.text.chat_format import Conversation
from gpuplan.text.output.parser import OutputParser
from gpuplan.text.output.sections import Section
from gpuplan.text.output.syntax import load_bundled_syntaxes
from gpuplan.text.output.tools import Tool
from tests.support.chat import chat_templates
from tests.support.chat.chat_templates import PARAMETERS, QUESTION, THINKING, Turn, collect_turn, render_turn

TOOLS = [Tool("edit", PARAMETERS), Tool("edit_all", {})]
for_each_template = pytest.mark.parametrize("path", chat_templates.TOOL_TEMPLATE_PATHS, ids=lambda path: path.stem)


def parse_chunks(syntax, chunks, section=Section.START, tools=TOOLS):
    parser = OutputParser(syntax, section, tools)
    return list(parser.iterate_fragments(chunks)), parser.has_complete_calls


def assert_parses_at_any_split(syntax, text, expected, **options):
    for chunks in [list(text), *([text[:index], text[index:]] for index in range(len(text)))]:
        fragments, has_complete_calls = parse_chunks(syntax, chunks, **options)
        assert (collect_turn(fragments), has_complete_calls) == (expected, bool(expected.calls)), chunks


def get_section(chat_format):
    return chat_format.encode_conversation(Conversation(QUESTION, template_variables=THINKING)).section


def test_each_bundled_syntax_is_detected_from_its_template(get_chat_format):
    for name, syntax in load_bundled_syntaxes().items():
        assert get_chat_format(name).syntax == syntax, name


@for_each_template
def test_parses_a_rendered_turn_at_any_split(get_chat_format, path):
    chat_format = get_chat_format(path)
    turn, text = render_turn(chat_format)
    assert_parses_at_any_split(chat_format.syntax, text, turn, section=get_section(chat_format))


@for_each_template
def test_parses_random_arguments(get_chat_format, path):
    chat_format, rng = get_chat_format(path), random.Random(0)
    pieces = [*"\"'\\\n ,:(){}[]<>é😀", "\\n", "None", "true", "1.0", "</think>", "<parameter=", "\u2028"]

    def create_string():
        return "".join(rng.choices(pieces, k=rng.randrange(6)))

    def create_value(depth):
        scalars = [create_string(), None, True, -7, 1e-5]
        return rng.choice([[create_value(depth - 1)], {"a b": create_value(depth - 1)}, *scalars] if depth else scalars)

    for _ in range(15):
        turn, text = render_turn(chat_format, {"text": create_string(), "rows": [create_value(2), create_value(2)]})
        assert collect_turn(parse_chunks(chat_format.syntax, text, get_section(chat_format))[0]) == turn, text


@for_each_template
def test_truncated_output_gives_a_prefix_of_the_arguments(get_chat_format, path):
    chat_format = get_chat_format(path)
    text, section = render_turn(chat_format)[1], get_section(chat_format)

    def parse_arguments(length):
        fragments, _ = parse_chunks(chat_format.syntax, [text[:length]], section)
        return "".join(fragment.text for fragment in fragments if fragment.kind == "arguments")

    arguments = parse_arguments(len(text))
    for length in range(len(text)):
        assert arguments.startswith(parse_arguments(length)), text[:length]


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("hermes", " a <tool \n", Turn(text=" a <tool \n")),
        ("hermes", " <thin", Turn(text=" <thin")),
        ("hermes", "\n<think>\na </thi", Turn("a </thi")),
        ("hermes", "<think></think>\n\nb <think></think> ", Turn(text="b <think></think> ")),
        (
            "hermes",
            '<think><tool_call>\n{"name": "edit", "arguments": </think>b',
            Turn('<tool_call>\n{"name": "edit", "arguments":', "b"),
        ),
        ("llama3", '{"name": "Al"} ', Turn(text='{"name": "Al"} ')),
        ("llama3", 'a {"name": "edit", "parameters": {}}', Turn(text='a {"name": "edit", "parameters": {}}')),
        ("llama3", '<|python_tag|>{"name": "edit", "parameters": {}}', Turn(calls=[("edit", {})])),
        ("mistral-nemo", '[TOOL_CALLS][{"name": "edit", "arguments": {}}]', Turn(calls=[("edit", {})])),
        ("qwen3-coder", "a\n<function=edit>\n</function>\n</tool_call>", Turn(text="a", calls=[("edit", {})])),
        (
            "qwen3-coder",
            "<function=edit>\n<parameter=old>\n</parameter>\n<parameter=text>\nls\n</parameter>\n</function>",
            Turn(calls=[("edit", {"old": "", "text": "ls"})]),
        ),
        (
            "lfm2.5",
            '<|tool_call_start|>[edit(text="a\\n\\\'")]<|tool_call_end|>So edit(x).',
            Turn(text="So edit(x).", calls=[("edit", {"text": "a\n'"})]),
        ),
        (
            "harmony",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>to b",
            Turn("a", "to b"),
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>b<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{}",
            Turn(text="b", calls=[("edit", {})]),
        ),
    ],
)
def test_parses_output_that_no_template_renders(family, text, expected):
    assert_parses_at_any_split(load_bundled_syntaxes()[family], text, expected)


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/version"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/version"}], "description": ""}, "3", "3"),
        ({"anyOf": [{"type": "null"}, {"$ref": "#/$defs/version"}]}, "3.10", "3.10"),
        ({"type": ["null", "string"]}, "true", "true"),
        ({"type": ["null", "string"]}, "Nonesuch", "Nonesuch"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string"}, "None", "None"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "[]"}, "[]", "[]"),
        ({"type": ["number", "string"]}, "3.10", "3.10"),
        ({"type": ["number", "string"]}, "3.1", 3.1),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "['a\\x00', True]", ["a\0", True]),
        ({}, '"a"', '"a"'),
        ({}, "False", False),
        ({"$ref": "#/properties/value"}, "[1]", [1]),
        ({"type": {}, "anyOf": 1, "$ref": "#/a/b"}, "1", 1),
    ],
)
def test_schema_decides_the_type_of_an_unquoted_value(schema, text, expected):
    tools = [Tool("f", {**PARAMETERS, "properties": {"value": schema}})]
    output = f"<function=f>\n<parameter=value>\n{text}\n</parameter>\n</function>"
    fragments, _ = parse_chunks(load_bundled_syntaxes()["qwen3-coder"], output, tools=tools)
    assert json.dumps(collect_turn(fragments).calls) == json.dumps([("f", {"value": expected})])


def test_string_argument_streams_before_it_ends():
    parser = OutputParser(load_bundled_syntaxes()["qwen3-coder"], Section.START, TOOLS)
    parser.feed_text('<function=edit>\n<parameter=note>\nline "1"\nline')
    assert parser.pop_fragments()[-1].text == '{"note": "line \\"1\\"\\nline'
