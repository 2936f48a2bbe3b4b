import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from gpuplan.engine.model_runner import ModelRunner
from gpuplan.server.preprocessing import RequestPreprocessor
from gpuplan.server.protocols.schema import MAX_BODY_BYTES
from gpuplan.text.grammar import GrammarMatcher
from specs.support.errors import DeviceError
from tests.support.stub_models import (
    load_stub_model,
    make_user_messages,
    request_chat_completion,
    run_test_server,
    wait_until,
    write_stub_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client deprecates /v1/completions
CHAT_PATH = "/v1/chat/completions"
BODY = {"messages": make_user_messages("Hello"), "max_tokens": 1}
TOOL = {"type": "function", "function": {"name": "f"}}
INVALID_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": 1}}


def make_schema_fields(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": make_user_messages("A" * 300)}, "has 318 tokens, but the context length is 256"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"role": "user"}]}, "messages.0: a user message must have content"),
        ({"messages": [{"role": "judge", "content": "a"}]}, "messages.0.role"),
        (
            {"messages": make_user_messages([{"type": "image_url", "image_url": {"url": "data:,"}}])},
            "content.0.image_url.image_url.url: an image URL must hold its data",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": [INVALID_CALL]}]}, "tool_calls.0.function.arguments"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "no known syntax"),
        ({"tools": [TOOL]}, "--output-syntax"),
        ({"tools": [TOOL, TOOL]}, "duplicate function names"),
        ({"tool_choice": "required"}, "tools is empty"),
        ({"tool_choice": TOOL}, "not defined in tools"),
        ({"reasoning_effort": "huge"}, "reasoning_effort: .*'medium'"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"extra_body": {"repetition_penalty": 0}}, "repetition penalty must be"),
        ({"extra_body": {"repetition_penalty": 1.1, "repeat_penalty": 1.2}}, "differ"),
        ({"extra_body": {"chat_template_kwargs": {"messages": []}}}, "messages is a field of the request"),
        ({"extra_body": {"mirostat": 2}}, "mirostat is not supported"),
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"top_p": 2}, "from 0 to 1"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"n": 129}, "n: .*128"),
        ({"stop": ["a"] * 17}, "stop: .*16"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logit_bias": {300: 1}}, "token id 300 is out of range"),
        ({"top_logprobs": 2}, "requires logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs: .*20"),
        ({"response_format": {"type": "json_schema"}}, "must be used together"),
        (make_schema_fields({"type": "thing"}), "cannot be enforced.*thing"),
        (make_schema_fields({"type": "array", "uniqueItems": True}), "cannot be enforced.*uniqueItems"),
        (make_schema_fields({"$ref": "other.json"}), "cannot be enforced"),
    ],
)
def test_rejects_invalid_chat_request_with_400(client, fields, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        request_chat_completion(client, stream=True, **fields)
    assert raised.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": [[65], [300]]}, "token id 300"),
        ({"prompt": [[]]}, "empty"),
        ({"prompt": [-1]}, "prompt"),
        ({"suffix": "a"}, "suffix is not supported"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"prompt": ["a", "b"], "n": 65}, "at most 128"),
    ],
)
def test_rejects_invalid_completion_request_with_400(client, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.completions.create(**{"model": "any", "prompt": "a", **fields})


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        *((CHAT_PATH, body, 400) for body in (b"", b"{", b"[]", b"\xff", b"[" * 9999, b'{"temperature": NaN}')),
        (CHAT_PATH, rb'{"messages": [{"role": "user", "content": "\ud800"}]}', 400),
        pytest.param(CHAT_PATH, b" " * (MAX_BODY_BYTES + 1), 413, id="large"),
        (CHAT_PATH, None, 405),
        ("/v1/embeddings", {"input": "a"}, 400),
        ("/v1/rerank", {"query": "a", "documents": ["a"]}, 400),
        ("/tokenize", {"model": "any"}, 400),
        ("/v1/other", {}, 404),
        ("/docs", None, 404),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_use_openai_format(client, send_request, path, body, status):
    response = send_request(client, path, body)
    assert (response.status, response.body["error"].keys()) == (status, {"message", "type", "param", "code"})


def test_rejects_cross_origin_requests_and_unknown_hosts(client, send_request):
    server_host = f"127.0.0.1:{client.port}"
    for headers, status in (
        ({"Origin": f"http://{server_host}"}, 200),
        *(({"Host": name}, 200) for name in ("localhost", f"LOCALHOST:{client.port}", "[::1]:80")),
        *(({"Origin": name}, 403) for name in ("http://page.invalid", "null", "http://127.0.0.1:1")),
        *(({"Host": name}, 403) for name in ("page.invalid", "localhost.page.invalid", "192.0.2.1", "[", "")),
        *(
            ({"Content-Type": content_type}, 415)
            for content_type in ("text/plain", "application/x-www-form-urlencoded", "")
        ),
    ):
        assert send_request(client, CHAT_PATH, BODY, **headers).status == status, headers
    preflight = send_request(client, CHAT_PATH, method="OPTIONS", Origin="http://page.invalid")
    assert preflight.status == 403 and "access-control-allow-origin" not in preflight.headers


def test_allowed_origin_gets_cors_headers_and_still_needs_the_key(tmp_path, send_request):
    origin, preflight_headers = (
        "http://ui.invalid",
        {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"},
    )
    with run_test_server(load_stub_model(tmp_path), "sesame", allowed_origins=["http://UI.invalid:80/"]) as client:
        responses = [
            send_request(client, CHAT_PATH, method="OPTIONS", Origin=origin, **preflight_headers),
            send_request(client, CHAT_PATH, {**BODY, "stream": True}, Origin=origin, Authorization="Bearer sesame"),
            send_request(client, CHAT_PATH, BODY, Origin=origin),
            send_request(client, CHAT_PATH, BODY, Origin=f"{origin}:81", Authorization="Bearer sesame"),
            send_request(client, CHAT_PATH, {**BODY, "stream": True}, Authorization="Bearer sesame"),
        ]
    results = [(response.status, response.headers["access-control-allow-origin"]) for response in responses]
    assert results == [(200, origin), (200, origin), (401, origin), (403, None), (200, None)]


def test_api_key_is_required_except_for_health(tmp_path, send_request):
    with run_test_server(load_stub_model(tmp_path), "sesame", ["Proxy.invalid"]) as client:
        assert request_chat_completion(client, extra_headers={"Host": "proxy.invalid"}).choices
        with pytest.raises(openai.AuthenticationError):
            request_chat_completion(client.with_options(api_key="sesam"))
        statuses = [
            send_request(client, path, Authorization="Bearer é").status for path in ("/", "/v1/models", "/health")
        ]
        assert statuses == [401, 401, 200]


def test_full_queue_rejects_new_requests_and_completes_queued_ones(tmp_path, step_gate):
    with run_test_server(load_stub_model(tmp_path), max_sequence_count=1, max_queue_length=2) as client:
        with pytest.raises(openai.BadRequestError, match="limit of 3 open sequences"):
            request_chat_completion(client, n=4)
        step_gate.clear()
        streams = [request_chat_completion(client, stream=True, n=choice_count) for choice_count in (2, 1)]
        with pytest.raises(openai.RateLimitError, match="limit is 3 open sequences"):
            request_chat_completion(client)
        step_gate.set()
        assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * 2
        assert request_chat_completion(client).choices


def make_failing_function(error):
    def raise_error(*_):
        raise error

    return raise_error


def test_lost_device_fails_open_requests_and_health_check(tmp_path, step_gate, send_request, monkeypatch, capfd):
    with run_test_server(load_stub_model(tmp_path)) as client, ThreadPoolExecutor() as pool:
        step_gate.clear()
        stream, future = request_chat_completion(client, stream=True), pool.submit(request_chat_completion, client)
        wait_until(lambda: client.server.service.engine.waiting_count == 2)
        monkeypatch.setattr(ModelRunner, "submit_forward", make_failing_function(DeviceError("the device was lost")))
        step_gate.set()
        for get_response in (lambda: list(stream), future.result, lambda: request_chat_completion(client)):
            with pytest.raises(openai.APIError, match="the device was lost"):
                get_response()
        assert (future.exception().status_code, send_request(client, "/health").status) == (503, 503)
    assert capfd.readouterr().err == "error: the device was lost\n"


def test_internal_error_fails_one_request_and_logs_no_prompt(tmp_path, monkeypatch, capfd, caplog):
    secret = "7f3a9c"
    with run_test_server(load_stub_model(tmp_path)) as client:
        for owner, method in ((RequestPreprocessor, "preprocess_request"), (GrammarMatcher, "accept_token")):
            with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="internal KeyError"):
                patch.setattr(owner, method, make_failing_function(KeyError(secret)))
                request_chat_completion(client, secret, extra_query={"q": secret}, **make_schema_fields({}))
        assert request_chat_completion(client, secret).choices
    log_text = "".join(capfd.readouterr()) + caplog.text
    assert log_text.count("internal KeyError") == 2 and "7f3a9c" not in log_text


def test_serve_command_reports_startup_errors(run_cli, client, monkeypatch):
    monkeypatch.setenv("GPUPLAN_API_KEY", " ")
    for options, message in (
        (["--host", "0.0.0.0"], "requires an API key"),
        (["--port", client.port], "change --port"),
        (["--allow-origin", "*"], "must name one origin"),
    ):
        status, _, stderr = run_cli("serve", "unread.gguf", *options)
        assert status == 2 and message in stderr
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert "pip install 'gpuplan[serve]'" in run_cli("serve", "unread.gguf")[2]


def test_serve_command_listens_on_loopback_until_sigint(tmp_path, monkeypatch):
    path, spec = write_stub_model(tmp_path)
    monkeypatch.setenv("GPUPLAN_API_KEY", "sesame")
    options = ["--spec", spec, "--device", "numpy", "--port", "0", "--parallel", "1", "--no-prefix-reuse"]
    with subprocess.Popen(
        [sys.executable, "-m", "gpuplan", "serve", path, *options], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            client = openai.OpenAI(base_url=url, api_key="sesame", max_retries=0)
            assert [request_chat_completion(client).usage.prompt_tokens_details.cached_tokens for _ in range(2)] == [
                0,
                0,
            ]
            with pytest.raises(openai.AuthenticationError):
                request_chat_completion(client.with_options(api_key="other"))
            stream = request_chat_completion(client, stream=True, max_tokens=None, n=100)
            server.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="shut down"):
                list(stream)
            assert (server.wait(60), server.stderr.read()) == (0, "")
        finally:
            server.kill()


def test_health_check_detects_device_lost_while_idle(tmp_path, device, send_request, monkeypatch, capfd):
    with run_test_server(load_stub_model(tmp_path, device=device, context=64), max_sequence_count=1) as client:
        assert send_request(client, "/health").status == 200
        monkeypatch.setattr(device.gpu, "read_buffer", make_failing_function(DeviceError("the device was lost")))
        assert [send_request(client, "/health").status for _ in range(2)] == [503, 503]
        with pytest.raises(openai.APIError, match="the device was lost"):
            request_chat_completion(client)
    assert capfd.readouterr().err.count("error: the device was lost\n") == 1
