"""Anthropic's `/v1/messages`."""

import anthropic
import pytest

from tests.support.chat.chat_templates import QUESTION
from tests.support.chat.protocol_clients import create_anthropic_client
from tests.support.stub_models import load_stub_model, run_test_server

FIELDS = {"model": "any", "messages": QUESTION, "max_tokens": 100}


@pytest.fixture
def messages_api(agent_client):
    with create_anthropic_client(agent_client) as client:
        yield client.messages


def test_count_tokens_matches_usage_and_omits_the_billing_header(messages_api, scripted_output):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief")]
    fields = {"model": "any", "messages": QUESTION, "system": system, "tools": [{"name": "f", "input_schema": {}}]}
    usage = messages_api.create(max_tokens=1, **fields).usage
    assert messages_api.count_tokens(**fields).input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert "system:Be brief" in scripted_output.prompts[0]


def test_reports_the_stop_reason(messages_api, scripted_output):
    scripted_output.texts = ["One. Two."]
    reply = messages_api.create(**FIELDS, thinking={"type": "disabled"}, stop_sequences=["x", ". "])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("One", "stop_sequence", ". ")
    assert messages_api.create(**{**FIELDS, "max_tokens": 2}).stop_reason == "max_tokens"


def test_thinking_budget_ends_the_reasoning(messages_api):
    reply = messages_api.create(
        **{**FIELDS, "max_tokens": 30}, thinking={"type": "enabled", "budget_tokens": 5}, extra_body={"temperature": 0}
    )
    assert [block.type for block in reply.content] == ["thinking", "text"] and len(reply.content[0].thinking) <= 5


def test_final_assistant_message_is_continued(messages_api, scripted_output):
    scripted_output.texts = ["blue"]
    reply = messages_api.create(**{**FIELDS, "messages": [*QUESTION, {"role": "assistant", "content": "It is"}]})
    assert reply.content[0].text == "blue" and scripted_output.prompts[0].endswith("assistant:It is")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages.0.content.0.*image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        ({"container": "a"}, "container is not supported"),
        ({"system": "A" * 9000}, "prompt is too long"),
    ],
)
def test_errors_use_anthropic_format(messages_api, fields, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as raised:
        messages_api.create(**{**FIELDS, **fields})
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_accepts_the_api_key_header(tmp_path):
    with run_test_server(load_stub_model(tmp_path), "sesame") as client:
        assert create_anthropic_client(client, api_key="sesame").messages.create(**{**FIELDS, "max_tokens": 1}).content
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            create_anthropic_client(client).messages.create(**FIELDS)
