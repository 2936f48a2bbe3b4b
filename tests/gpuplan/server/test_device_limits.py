"""Requests near the device limits succeed, and requests that exceed them fail without affecting others."""

import openai
import pytest

import gpuplan
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.engine.sampling.sampler import SamplerConfig
from planner.plan.errors import BufferTooLargeError
from specs.support.errors import OutOfMemoryError
from tests.gpuplan.server.test_features import load_encoder
from tests.support.engine_models import inject_planning_error
from tests.support.stub_models import load_stub_model, request_chat_completion, run_test_server, write_stub_model

VOCABULARY_SIZE = 262_208
# Greedy decoding always selects "a". "b" and "c" have slightly lower logits, and all other tokens much lower.
SPEC = f"""spec: 1
inputs:
  tokens: i32[T]
  positions: i32[T]
graph:
  ids: arange({VOCABULARY_SIZE})
  logits: where((ids >= 97) & (ids < 100), (97 - ids) * 0.2, -50) + (tokens + positions)[:, None] * 0.001
outputs: [logits]
"""


@pytest.mark.slow
@pytest.mark.parametrize("sequence_count", [64, 128])
def test_sampling_features_give_expected_tokens_with_a_large_vocabulary(
    tmp_path, device, send_request, monkeypatch, sequence_count
):
    checkpoint, spec = write_stub_model(tmp_path)
    spec.write_text(SPEC)
    submit_sampling, sampling_errors = ModelRunner.submit_sampling, []

    def record_failure(*args):
        try:
            return submit_sampling(*args)
        except Exception as error:
            sampling_errors.append(error)
            raise

    monkeypatch.setattr(ModelRunner, "submit_sampling", record_failure)
    with run_test_server(
        gpuplan.load(checkpoint, spec, device, "exact", context=64), max_sequence_count=sequence_count
    ) as client:
        max_rows = device.profile.limits.binding_bytes // (4 * VOCABULARY_SIZE)
        assert client.server.service.engine.max_sequence_count == min(sequence_count, max_rows)
        if sequence_count == 64:
            reply = request_chat_completion(client, n=2, presence_penalty=0.5, max_tokens=4)
            assert [choice.message.content for choice in reply.choices] == ["abca"] * 2
        request = {
            "prompt": "a",
            "n": sequence_count,
            "max_tokens": 2,
            "temperature": 0,
            "frequency_penalty": 0.5,
            "logit_bias": {"99": 1, str(VOCABULARY_SIZE - 1): 100},
            "logprobs": 1,
            "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "string"}}},
        }
        choices = send_request(client, "/v1/completions", request).body["choices"]
    assert [choice["text"] for choice in choices] == ['"c'] * sequence_count
    for choice in choices:
        assert choice["logprobs"]["token_logprobs"] == pytest.approx([-50.912, -1.312], abs=1e-3)
    assert not sampling_errors


@pytest.mark.parametrize("error", [BufferTooLargeError("a buffer is too large", 2), OutOfMemoryError("out of memory")])
def test_server_recovers_from_planning_error(tmp_path, send_request, monkeypatch, capfd, error):
    with run_test_server(load_stub_model(tmp_path)) as client:
        expected = request_chat_completion(client).choices[0].message.content
        inject_planning_error(monkeypatch, error, lambda key, _: isinstance(key, SamplerConfig))
        with pytest.raises(openai.InternalServerError, match=str(error)) as raised:
            request_chat_completion(client, n=2, presence_penalty=0.5)
        assert (raised.value.status_code, send_request(client, "/health").status) == (500, 200)
        assert request_chat_completion(client).choices[0].message.content == expected
    assert capfd.readouterr().err == f"error: {error}\n"


def test_encoder_recovers_from_allocation_error(tmp_path, send_request, monkeypatch):
    with run_test_server(load_encoder(tmp_path)) as client:
        with monkeypatch.context() as patch:
            inject_planning_error(patch, OutOfMemoryError("out of memory"), lambda *_: True)
            assert send_request(client, "/v1/embeddings", {"input": "a b"}).status == 500
        assert (
            send_request(client, "/health").status,
            send_request(client, "/v1/embeddings", {"input": "a b"}).status,
        ) == (200, 200)
