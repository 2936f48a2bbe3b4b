"""`/v1/responses`, with requests of the shape that Codex CLI sends."""

import json

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

OBJECT = {"type": "object", "properties": {"query": {"type": "string"}}}
PATCH_FORMAT = {"type": "grammar", "syntax": "lark", "definition": 'start: "PATCH"'}
SEARCH_FUNCTION = {"type": "function", "name": "find", "description": "", "strict": False, "parameters": OBJECT}
CODEX_FIELDS = {
    "model": "any",
    "stream": True,
    "tools": [
        {"type": "custom", "name": "apply_patch", "description": "Edit.", "format": PATCH_FORMAT},
        {"type": "namespace", "name": "docs", "description": "", "tools": [SEARCH_FUNCTION]},
        {"type": "tool_search", "execution": "client", "description": "", "parameters": OBJECT},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "text": {"verbosity": "low"},
    "client_metadata": {"originator": "cli"},
}


def format_call(name, key, value):
    return f"<tool_call>\n<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


def make_message(role, text):
    return {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]}


def test_codex_tool_types_round_trip(agent_client, scripted_output, send_request):
    calls = [("apply_patch", "input", '+"a"\n'), ("docs__find", "query", "1"), ("tool_search", "query", "2")]
    text = "Hm\n</think>\n\nOK\n" + "\n".join(format_call(*call) for call in calls)
    scripted_output.texts = [text, "</think>"]
    history = [make_message("developer", "A"), make_message("developer", "B"), make_message("user", "C")]
    stream = send_request(agent_client, "/v1/responses", {**CODEX_FIELDS, "input": history}).body
    events = [json.loads(line.removeprefix("data: ")) for line in stream.splitlines() if line.startswith("data: ")]
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.completed", items)
    _, _, patch, function, search = items
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", '+"a"\n')
    assert (function["namespace"], function["name"], function["arguments"]) == ("docs", "find", '{"query": "1"}')
    assert (search["type"], search["execution"], search["arguments"]) == ("tool_search_call", "client", {"query": "2"})
    assert (
        "A\n\nB" in scripted_output.prompts[0]
        and "PATCH" in scripted_output.prompts[0]
        and "web_search" not in scripted_output.prompts[0]
    )
    history += [
        *items,
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "patched"},
        {"type": "function_call_output", "call_id": function["call_id"], "output": []},
        {
            "type": "tool_search_output",
            "call_id": search["call_id"],
            "status": "completed",
            "execution": "client",
            "tools": [{**SEARCH_FUNCTION, "name": "late_tool", "defer_loading": True}],
        },
        make_message("developer", "late note"),
    ]
    assert send_request(agent_client, "/v1/responses", {**CODEX_FIELDS, "input": history}).status == 200
    for expected_text in (text, "patched", '"name": "late_tool"', "late note"):
        assert expected_text in scripted_output.prompts[1]


def test_token_limit_gives_an_incomplete_response(agent_client, scripted_output):
    scripted_output.texts = ["Long thought"]
    reply = agent_client.responses.create(model="any", input="Go", instructions="Brief", max_output_tokens=4)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.output[0].content[0].text, reply.usage.output_tokens_details.reasoning_tokens) == ("Long", 4)
    assert "system:Brief" in scripted_output.prompts[0]


def test_text_format_constrains_the_output_and_a_failure_ends_the_stream(agent_client, scripted_output):
    text_format = {
        "type": "json_schema",
        "name": "a",
        "schema": {"type": "array", "uniqueItems": True},
        "strict": False,
    }
    scripted_output.texts = ["</think>[1]", "</think>{}"]
    assert agent_client.responses.create(model="any", input="Go", text={"format": text_format}).output_text == "[1]"
    *_, last_event = agent_client.responses.create(model="any", input="Go", text={"format": text_format}, stream=True)
    assert (last_event.type, last_event.response.error.code) == ("response.failed", "server_error")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ({"truncation": "auto"}, "truncation is not supported"),
        ({"tools": [{"type": "file_search"}]}, "tools.0.*file_search"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input.0.*item_reference"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input.0.message.content.0.input_image.image_url",
        ),
        ({"tool_choice": {"type": "function", "name": "f"}}, "'f' is not defined"),
    ],
)
def test_rejects_unsupported_fields_by_name(agent_client, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        agent_client.responses.create(**{"model": "any", "input": "Go", **fields})
