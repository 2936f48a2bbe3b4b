import asyncio
import gc
import json
import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuplan
from gpuplan.engine.request import Request, RequestHandle
from gpuplan.server.choices import ChoiceCollector
from gpuplan.server.generation_response import GenerationResponse
from gpuplan.server.protocols.chat_completions import ChatCompletionRequest
from gpuplan.text.constraint import OutputConstraint
from gpuplan.text.output.parser import OutputParser
from tests.gpuplan.encoder_models import CROSS_ENCODER_CONFIG, write_bert_directory
from tests.support.chat.chat_templates import load_template_model
from tests.support.stub_models import (
    TOKEN_MIXERS,
    generate_greedy_text,
    load_stub_model,
    make_user_messages,
    request_chat_completion,
    run_test_server,
    wait_until,
)

CHAT_PATH = "/v1/chat/completions"


def post_chat_request(client, body, missing_byte_count=0, path=CHAT_PATH):
    """Send a chat request whose body lacks `missing_byte_count` bytes, and return the open connection."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    headers += f"Content-Type: application/json\r\nContent-Length: {len(data) + missing_byte_count}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", client.port), timeout=60)
    connection.sendall(headers.encode() + data)
    return connection


@pytest.mark.slow(except_ids="attention-True")
@pytest.mark.parametrize("enable_prefix_caching", [True, False])
@pytest.mark.parametrize("mixer", TOKEN_MIXERS)
def test_concurrent_requests_match_sequential_generation(tmp_path, step_gate, mixer, enable_prefix_caching):
    reference_model = load_stub_model(tmp_path, mixer)
    conversations = [make_user_messages("SHARED " * (index % 4 * 5) + f"QUESTION {index}") for index in range(16)]
    expected = [
        generate_greedy_text(reference_model, messages, 8 + index) for index, messages in enumerate(conversations)
    ]
    assert len(set(expected)) == 16 and len({text[:8] for text in expected}) > 12
    with (
        run_test_server(
            load_stub_model(tmp_path, mixer),
            max_sequence_count=24,
            enable_prefix_caching=enable_prefix_caching,
            cache_tokens=4096,
        ) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        for _ in range(2):
            step_gate.clear()
            futures = [
                pool.submit(request_chat_completion, client, messages, max_tokens=8 + index)
                for index, messages in enumerate(conversations)
            ]
            wait_until(lambda: client.server.service.engine.waiting_count == 16)
            step_gate.set()
            assert [future.result().choices[0].message.content for future in futures] == expected
        cached_counts = [future.result().usage.prompt_tokens_details.cached_tokens for future in futures]
    assert any(cached_counts) == enable_prefix_caching


@pytest.mark.slow
@pytest.mark.parametrize("mixer", TOKEN_MIXERS)
def test_second_turn_after_stop_string_matches_uncached_prefill(tmp_path, device, monkeypatch, mixer):
    monkeypatch.setattr("gpuplan.engine.model_runner.SLOW_STEP_US", float("inf"))  # so that steps run past the stop
    reference_model, messages = load_stub_model(tmp_path, mixer), make_user_messages("A FIRST QUESTION")
    stop = generate_greedy_text(reference_model, messages, 12)[8:11]
    with run_test_server(load_stub_model(tmp_path, mixer, device=device), max_sequence_count=1) as client:
        first_reply = request_chat_completion(client, messages, stop=stop, max_tokens=30)
        content = first_reply.choices[0].message.content
        assert (content, first_reply.choices[0].finish_reason) == (
            generate_greedy_text(reference_model, messages, 30, stop=stop),
            "stop",
        )
        messages += [{"role": "assistant", "content": content}, *make_user_messages("AND THEN?")]
        second_reply = request_chat_completion(client, messages)
    assert second_reply.choices[0].message.content == generate_greedy_text(reference_model, messages, 12)
    # Recurrent state cannot be rolled back to before the stop string, so it starts from the prompt's snapshot.
    expected_cached_count = first_reply.usage.prompt_tokens + (len(content) if mixer == "attention" else -8)
    assert second_reply.usage.prompt_tokens_details.cached_tokens == expected_cached_count


@pytest.mark.parametrize("stream", [False, True])
def test_client_disconnect_frees_its_slot(client, step_gate, stream):
    engine = client.server.service.engine
    step_gate.clear()
    with post_chat_request(client, {"messages": make_user_messages("Hello"), "stream": stream, "n": 2}):
        wait_until(lambda: engine.waiting_count == 2)
    wait_until(lambda: engine.waiting_count == 0)
    with post_chat_request(client, {"messages": make_user_messages("Hello"), "stream": stream, "n": 100}):
        step_gate.set()
        wait_until(lambda: engine.running_count)
        step_gate.clear()
    wait_until(lambda: (engine.running_count, engine.waiting_count, engine.allocated_page_and_slot_count) == (0, 0, 0))


def test_tokens_are_merged_into_one_chunk_for_slow_client(client, reference_model):
    service, sent_bodies = client.server.service, []

    async def send_message_slowly(message):
        sent_bodies.append(message.get("body", b""))
        while service.engine.running_count or service.engine.waiting_count:
            await asyncio.sleep(0.002)

    async def stream_response():
        reply = await service.generate_response(
            json.dumps(
                {"messages": make_user_messages("Hi"), "stream": True, "temperature": 0, "max_tokens": 9}
            ).encode(),
            ChatCompletionRequest,
        )
        await reply({}, asyncio.Event().wait, send_message_slowly)

    asyncio.run_coroutine_threadsafe(stream_response(), client.server.servers[0].get_loop()).result(60)
    assert json.loads(sent_bodies[2].splitlines()[0].removeprefix(b"data: "))["choices"][0]["delta"] == {
        "content": generate_greedy_text(reference_model, "Hi", 9)
    }


@pytest.mark.slow
def test_mixed_rerank_requests_leak_no_memory(tmp_path, send_request):
    def send_random_request(index):
        scenario = random.Random(index).choice(["plain", "disconnect", "truncated body", "malformed", "rejected"])
        body = {"query": "a " * (99 if scenario == "rejected" else 1), "documents": ["a b", "c"]}
        if scenario == "malformed":
            body = json.dumps(body).encode()[:20]
        with (
            post_chat_request(client, body, scenario == "truncated body", "/v1/rerank") as connection,
            connection.makefile("rb") as reply,
        ):
            if scenario not in ("disconnect", "truncated body"):
                assert reply.read().split()[1] == (b"200" if scenario == "plain" else b"400")

    def count_blocks_after_requests(indices):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(send_random_request, indices))
        assert send_request(client, "/health").status == 200
        wait_until(lambda: not client.server.server_state.tasks)
        gc.collect()
        return sys.getallocatedblocks()

    model = gpuplan.load(write_bert_directory(tmp_path, CROSS_ENCODER_CONFIG), device="numpy")
    with run_test_server(model) as client:
        initial_block_count = count_blocks_after_requests(range(200))
        final_block_count = count_blocks_after_requests(range(200, 1000))
    assert final_block_count - initial_block_count < 800  # less than one object per request


@pytest.mark.slow
def test_mixed_requests_leak_no_memory(tmp_path, send_request, capfd, caplog):
    def send_random_request(index):
        rng = random.Random(index)
        messages, function = make_user_messages(f"{rng.random():.3}"), {"name": f"f{index % 3}"}
        path, limit_field, body = rng.choice(
            [
                (CHAT_PATH, "max_tokens", {"messages": messages, "response_format": {"type": "json_object"}}),
                (CHAT_PATH, "max_tokens", {"messages": messages}),
                (
                    "/v1/responses",
                    "max_output_tokens",
                    {"input": messages, "tools": [{"type": "function", **function}]},
                ),
                (
                    "/v1/messages",
                    "max_tokens",
                    {"messages": messages, "tools": [{"input_schema": {}, **function}], "tool_choice": {"type": "any"}},
                ),
            ]
        )
        body |= {limit_field: 2, "stream": rng.random() < 0.5, "seed": index}
        scenario = rng.choice(
            ["plain", "no generation", "disconnect", "late disconnect", "truncated body", "malformed", "rejected"]
        )
        if scenario == "no generation":
            path, body = rng.choice(["/tokenize", "/v1/messages/count_tokens"]), {"messages": messages}
            assert send_request(client, "/metrics").status == 200
        body = {
            "disconnect": {**body, limit_field: None},
            "late disconnect": {**body, limit_field: None, "stream": True},
            "malformed": json.dumps(body).encode()[: rng.randrange(40)],
            "rejected": {**body, "logit_bias": {"999": 1}},
        }.get(scenario, body)
        with (
            post_chat_request(client, body, scenario == "truncated body", path) as connection,
            connection.makefile("rb") as reply,
        ):
            if scenario == "late disconnect":
                assert any(b'"delta"' in line and b'"role"' not in line for line in reply)
            elif scenario not in ("disconnect", "truncated body"):
                assert reply.read().split()[1] == (b"400" if scenario in ("malformed", "rejected") else b"200")

    def list_request_objects():
        request_types = (GenerationResponse, ChoiceCollector, RequestHandle, Request, OutputConstraint, OutputParser)
        return [instance for instance in gc.get_objects() if type(instance) in request_types]

    def count_blocks_after_requests(indices):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(send_random_request, indices))
        request_chat_completion(client)
        wait_until(lambda: not client.server.server_state.tasks)
        wait_until(
            lambda: send_request(client, "/health").body == {"status": "ok", "running": 0, "waiting": 0, "held": 0}
        )
        executable_cache.clear_executables()  # one is cached per step size
        gc.collect()
        return sys.getallocatedblocks()

    model = load_template_model(tmp_path, "hermes", context=192)
    executable_cache = model.executable_cache
    preexisting_objects = list_request_objects()  # of earlier tests in this process
    with run_test_server(model, max_sequence_count=4) as client:
        initial_block_count, final_block_count = (
            count_blocks_after_requests(range(200)),
            count_blocks_after_requests(range(200, 1000)),
        )
        live_objects = list_request_objects()
    live_objects = [
        instance for instance in live_objects if not any(instance is other for other in preexisting_objects)
    ]
    assert len(live_objects) <= 8 and final_block_count - initial_block_count < 800  # less than one object per request
    assert (capfd.readouterr().err, caplog.text) == ("", "")
