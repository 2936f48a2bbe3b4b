"""Images in each protocol, in a user's message and in a tool's result."""

from unittest import mock

import pytest

from gpuplan.runtime import memory_manager
from gpuplan.runtime.executable_cache import ExecutableCache
from gpuplan.server.protocols.schema import MAX_BODY_BYTES
from tests.support.image_models import (
    create_data_url,
    create_image,
    create_message,
    encode_image,
    generate_text,
    load_image_model,
)
from tests.support.stub_models import request_chat_completion, run_test_server

IMAGES = [create_image(2, 3), create_image(4, 2, seed=1)]
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": {}}}


def create_chat_body(question_url, result_url):
    question, result = ({"type": "image_url", "image_url": {"url": url}} for url in (question_url, result_url))
    messages = [
        {"role": "user", "content": [question, {"type": "text", "text": "A"}]},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "B"}, result]},
    ]
    return {"messages": messages, "max_tokens": 8}


def create_responses_body(question_url, result_url):
    question, result = (
        {"type": "input_image", "image_url": url, "detail": "auto"} for url in (question_url, result_url)
    )
    items = [
        {"role": "user", "content": [question, {"type": "input_text", "text": "A"}]},
        {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "B"}, result]},
    ]
    return {"input": items, "max_output_tokens": 8}


def create_messages_body(question_url, result_url):
    source = {"type": "base64", "media_type": "image/png", "data": question_url.partition(",")[2]}
    result = [{"type": "text", "text": "B"}, {"type": "image", "source": {"type": "url", "url": result_url}}]
    messages = [
        {"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "A"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": result}]},
    ]
    return {"messages": messages, "max_tokens": 8}


PROTOCOLS = {
    "/v1/chat/completions": (create_chat_body, lambda body: body["choices"][0]["message"]["content"]),
    "/v1/responses": (create_responses_body, lambda body: body["output"][0]["content"][0]["text"]),
    "/v1/messages": (create_messages_body, lambda body: body["content"][0]["text"]),
}
URLS = [create_data_url(encode_image(image)) for image in IMAGES]


@pytest.fixture(scope="module")
def image_client(tmp_path_factory):
    with run_test_server(load_image_model(tmp_path_factory.mktemp("served"))) as client:
        yield client


@pytest.mark.parametrize("path", PROTOCOLS)
def test_protocol_gives_the_reply_of_generate(image_client, send_request, tmp_path, path):
    create_body, get_text = PROTOCOLS[path]
    expected = generate_text(
        load_image_model(tmp_path),
        create_message(IMAGES[0], "A"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        create_message("B", IMAGES[1], role="tool"),
    )
    response = send_request(image_client, path, {**create_body(*URLS), "temperature": 0})
    assert get_text(response.body).strip() == expected.strip()


@pytest.mark.parametrize("path", PROTOCOLS)
def test_only_valid_inline_data_is_accepted(image_client, send_request, tmp_path, path):
    (image_path := tmp_path / "image.png").write_bytes(encode_image(IMAGES[0]))
    errors = {
        str(image_path): "must hold its data",
        image_path.as_uri(): "must hold its data",
        f"http://127.0.0.1:{image_client.port}/health": "must hold its data",
        "data:image/png;base64,$": "not valid base64",
        create_data_url(str(image_path).encode()): "cannot read image 2",
    }
    for url, error in errors.items():
        response = send_request(image_client, path, PROTOCOLS[path][0](URLS[0], url))
        assert response.status == 400 and error in response.body["error"]["message"]


def test_body_may_exceed_the_limit_for_text(image_client, send_request):
    padded_url = create_data_url(encode_image(IMAGES[0]) + bytes(MAX_BODY_BYTES))
    response = send_request(image_client, "/v1/messages/count_tokens", create_messages_body(padded_url, URLS[1]))
    assert response.body == send_request(image_client, "/v1/messages/count_tokens", create_messages_body(*URLS)).body
    assert response.body["input_tokens"] > 14


def test_tower_is_compiled_for_every_image_size_before_the_first_request(tmp_path):
    with run_test_server(load_image_model(tmp_path, params={"max_image_tokens": 100})) as client:
        compile_graph = ExecutableCache._compile_graph
        with mock.patch.object(ExecutableCache, "_compile_graph", autospec=True, side_effect=compile_graph) as spy:
            for side in (2, 9):
                part = {
                    "type": "image_url",
                    "image_url": {"url": create_data_url(encode_image(create_image(side, side)))},
                }
                request_chat_completion(client, [{"role": "user", "content": [part]}], max_tokens=1)
    assert "the encoder" not in [call.args[1].purpose for call in spy.call_args_list]


@pytest.mark.parametrize("has_free_memory", [False, True])
def test_precompiled_tower_is_loaded_only_into_free_memory(tmp_path, device, monkeypatch, has_free_memory):
    if not has_free_memory:
        monkeypatch.setattr(memory_manager, "_probe_free_bytes", lambda *_: 0)
    model = load_image_model(tmp_path, device=device, params={"max_image_tokens": 64})
    model.runner.reset_caches()
    model.prompt_encoder.precompile_tower()
    cache = model.executable_cache
    assert (len(cache._compiled_graphs), len(cache._entries)) == (1, has_free_memory)
