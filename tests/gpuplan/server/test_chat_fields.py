"""The fields of a chat completion that concern tools, reasoning and the chat template."""

import json

import openai
import pytest

from tests.support.chat.chat_templates import QUESTION, TOOLS
from tests.support.stub_models import load_stub_model, request_chat_completion, run_test_server

CALL = "<tool_call>\n<function=edit_all>\n</function>\n</tool_call>"
ALLOWED_TOOLS = [{"type": "function", "function": {"name": "edit_all"}}]


def request_choice(client, messages=QUESTION, max_tokens=None, **fields):
    return request_chat_completion(client, messages, max_tokens=max_tokens, extra_body=fields).choices[0]


def test_reasoning_is_a_separate_field_without_tools_and_round_trips(agent_client, scripted_output):
    scripted_output.texts = ["Hm\n</think>\n\nHi"]
    reply = request_chat_completion(agent_client, max_tokens=None)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == ("Hm", "Hm", "Hi")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("Hm\n</think>")
    for field in ("reasoning", "reasoning_content"):
        request_choice(agent_client, [*QUESTION, {"role": "assistant", field: "Hm", "content": "Hi"}, *QUESTION], 0)
        assert "<think>\nHm\n</think>\n\nHi" in scripted_output.prompts[-1]


def test_schema_applies_only_after_the_reasoning(agent_client, scripted_output):
    scripted_output.texts = ["Not JSON</think>\n\n{}"]
    message = request_choice(agent_client, response_format={"type": "json_object"}).message
    assert (message.reasoning, message.content) == ("Not JSON", "{}")


def test_history_accepts_a_truncated_call_and_an_empty_result(agent_client, scripted_output):
    scripted_output.texts = ["</think><function=edit>\n<parameter=text>\nABCDEF"]
    choice = request_choice(
        agent_client,
        max_tokens=len(agent_client.server.service.model.tokenizer.encode(scripted_output.texts[0][:-3])),
        tools=TOOLS,
    )
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("length", '{"text": "ABC')
    messages = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": []}]
    request_choice(agent_client, messages, 0, tools=TOOLS)
    assert "<parameter=text>\nABC\n</parameter>" in scripted_output.prompts[-1]


@pytest.mark.parametrize(
    ("tool_choice", "text", "expected_names"),
    [
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": ALLOWED_TOOLS}}, "No", []),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": ALLOWED_TOOLS}},
            "<tool_call>\n<function=edit>",
            None,
        ),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": ALLOWED_TOOLS}}, "No", None),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": ALLOWED_TOOLS}}, CALL, ["edit_all"]),
        (ALLOWED_TOOLS[0], CALL + CALL, None),
        ("none", CALL, []),
    ],
)
def test_tool_choice_limits_the_calls(agent_client, scripted_output, tool_choice, text, expected_names):
    scripted_output.texts = [f"</think>{text}"]
    if expected_names is None:  # the script's assertion fails the request
        with pytest.raises(openai.InternalServerError, match="AssertionError"):
            request_choice(agent_client, tools=TOOLS, tool_choice=tool_choice)
    else:
        calls = request_choice(agent_client, tools=TOOLS, tool_choice=tool_choice).message.tool_calls
        assert [call.function.name for call in calls or ()] == expected_names
    assert ('"edit"' in scripted_output.prompts[-1]) == (tool_choice != "none")


def test_continue_final_message_extends_the_answer(agent_client, scripted_output):
    scripted_output.texts = ["blue"]
    messages = [*QUESTION, {"role": "assistant", "content": "It is "}]
    choice = request_choice(agent_client, messages, continue_final_message=True, add_generation_prompt=False)
    assert choice.message.content == "blue" and scripted_output.prompts[-1].endswith("assistant:It is ")


def test_reasoning_effort_none_closes_the_reasoning(agent_client, scripted_output):
    scripted_output.texts = ["Hi"]
    assert request_choice(agent_client, reasoning_effort="none").message.content == "Hi"


def test_user_syntax_constrains_a_call_that_the_model_starts(tmp_path):
    model = load_stub_model(tmp_path, template="{{ tools[0].function.name }}{{ self_name }}{{ messages[0].content }}")
    free_text = "".join(model.generate(model.tokenizer.encode("fXGo"), 12, temperature=0))
    trigger = next(character for character in free_text[4:] if character not in " " + free_text[:4])
    syntax = {"calls": {"trigger": trigger, "start": trigger + "{name}", "parallel": False}}
    (path := tmp_path / "syntax.yaml").write_text(json.dumps(syntax))
    parameters = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}]
    with run_test_server(model, output_syntax=path) as client:
        message = request_choice(client, tools=tools, chat_template_kwargs={"self_name": "X", "self": 1}).message
    assert message.content == free_text.partition(trigger)[0].rstrip()
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [("f", '{"a": 1}')]
