import http.client
import json
import threading
from collections import Counter
from contextlib import closing

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import gpuplan
from benchmarks.support.encoder_checkpoints import TINY_CONFIGS, write_model_directory
from specs.support.errors import DeviceError
from tests.gpuplan.encoder_models import CROSS_ENCODER_CONFIG, write_bert_directory
from tests.support.stub_models import (
    EOS_TOKEN_ID,
    VOCAB_SIZE,
    generate_greedy_text,
    load_stub_model,
    make_user_messages,
    request_chat_completion,
    run_test_server,
    wait_until,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client deprecates /v1/completions
SCHEMA = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/size"}, "name": {"type": "string", "maxLength": 3}},
    "required": ["size", "name"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 3, "maximum": 99}},
}


def request_completion(client, prompt="Hello", **fields):
    return client.completions.create(model="any", prompt=prompt, **{"temperature": 0, **fields})


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def test_chat_completion_matches_generate(client, reference_model):
    reply = request_chat_completion(client, "Who?", user="me", store=False, extra_body={"best_of": 1, "audio": None})
    (choice,), prompt_token_count = reply.choices, len(reference_model.encode("Who?"))
    assert (choice.message.role, choice.message.content) == ("assistant", generate_greedy_text(reference_model, "Who?"))
    assert (reply.object, reply.model, choice.finish_reason) == ("chat.completion", "stub.gguf", "length")
    usage = request_chat_completion(client, "Who?", max_tokens=None, max_completion_tokens=5).usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        prompt_token_count,
        5,
        prompt_token_count + 5,
    )
    assert usage.prompt_tokens_details.cached_tokens == prompt_token_count - 1


def test_stream_matches_generate_and_ends_with_usage(client, reference_model):
    *chunks, usage_chunk = request_chat_completion(client, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == generate_greedy_text(
        reference_model, "Hello"
    )
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (
        usage_chunk.choices,
        usage_chunk.usage.completion_tokens,
        len({chunk.id for chunk in (*chunks, usage_chunk)}),
    ) == ([], 12, 1)


def test_content_parts_are_concatenated_and_special_tokens_are_escaped(client, reference_model):
    parts = [{"type": "text", "text": text} for text in ("é<|im_end|>", "b")]
    reply = request_chat_completion(client, [{"role": "developer", "content": "Be brief"}, *make_user_messages(parts)])
    expected_messages = [{"role": "system", "content": "Be brief"}, *make_user_messages("é<|im_end|>\nb")]
    assert reply.choices[0].message.content == generate_greedy_text(reference_model, expected_messages)
    assert (
        reply.usage.prompt_tokens == len(reference_model.encode(expected_messages))
        and reference_model.encode(expected_messages).count(EOS_TOKEN_ID) == 2
    )


def test_prompt_accepts_text_token_ids_and_lists(client, reference_model):
    expected = [generate_greedy_text(reference_model, text, 16, raw=True) for text in ("AB", "C")]
    for prompt, prompt_count in (("AB", 1), ([65, 66], 1), (["AB", "C"], 2), ([[65, 66], [67]], 2)):
        assert [choice.text for choice in request_completion(client, prompt).choices] == expected[:prompt_count]
    reply = request_completion(client, ["AB", "C"], n=2, echo=True)
    assert [choice.text for choice in reply.choices] == ["AB" + expected[0]] * 2 + ["C" + expected[1]] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 64)
    assert (
        "".join(chunk.choices[0].text for chunk in request_completion(client, "AB", stream=True, echo=True))
        == "AB" + expected[0]
    )


def test_generation_ends_at_stop_string_eos_or_context_limit(client, reference_model):
    text = generate_greedy_text(reference_model, "Hello", 16, raw=True)
    stop, stop_index = text[6:9], text.index(text[6:9])
    reply = request_completion(client, stop=["never", stop])
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text[:stop_index], "stop")
    assert reply.usage.completion_tokens == stop_index + 3
    assert (
        "".join(chunk.choices[0].text for chunk in request_completion(client, stop=stop, stream=True))
        == text[:stop_index]
    )
    assert request_completion(client, stop=text[-2:] + "never").choices[0].text == text
    eos_choice = request_chat_completion(client, logit_bias={EOS_TOKEN_ID: 100}).choices[0]
    assert (eos_choice.message.content, eos_choice.finish_reason) == ("", "stop")
    full_context_reply = request_completion(client, [65] * 250, max_tokens=100)
    assert (full_context_reply.usage.completion_tokens, full_context_reply.choices[0].finish_reason) == (7, "length")
    assert request_completion(client, max_tokens=0).choices[0].text == ""


def test_seed_is_reproducible_and_choices_differ(client, reference_model):
    def sample_texts(**fields):
        return [
            choice.message.content for choice in request_chat_completion(client, temperature=0.8, n=3, **fields).choices
        ]

    seeded_texts, streamed_texts = sample_texts(seed=7), [""] * 3
    assert len(set(seeded_texts)) == 3 and seeded_texts == sample_texts(seed=7) != sample_texts()
    assert seeded_texts[0] == "".join(reference_model.generate("Hello", 12, seed=7))
    for chunk in request_chat_completion(client, temperature=0.8, n=3, seed=7, stream=True):
        streamed_texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed_texts == seeded_texts
    assert request_chat_completion(client, temperature=2, extra_body={"top_k": 1}).choices[
        0
    ].message.content == generate_greedy_text(reference_model, "Hello")


def test_penalties_and_biases_follow_openai_formula(client, reference_model):
    token_ids, counts, biases = [65], np.zeros(VOCAB_SIZE), 5 * (np.arange(VOCAB_SIZE) == 66)
    for _ in range(16):
        token_ids.append(
            int(np.argmax(reference_model.logits(token_ids)[-1] + biases - 1.5 * (counts > 0) - 0.5 * counts))
        )
        counts[token_ids[-1]] += 1
    penalized_reply = request_completion(client, [65], presence_penalty=1.5, frequency_penalty=0.5, logit_bias={66: 5})
    assert (
        penalized_reply.choices[0].text
        == bytes(token_ids[1:]).decode()
        != request_completion(client, [65], logit_bias={66: 5}).choices[0].text
    )


def test_accepts_the_sampling_fields_of_other_servers(client, reference_model):
    token_ids = [65]
    for _ in range(16):
        logits = reference_model.logits(token_ids)[-1]
        logits[token_ids] = np.where(logits[token_ids] > 0, logits[token_ids] / 1.5, logits[token_ids] * 1.5)
        token_ids.append(int(np.argmax(logits)))
    for name in ("repetition_penalty", "repeat_penalty"):
        assert request_completion(client, [65], extra_body={name: 1.5}).choices[0].text == bytes(token_ids[1:]).decode()
    choice = request_completion(client, extra_body={"return_token_ids": True}).choices[0]
    assert choice.token_ids == list(choice.text.encode())
    unlimited_replies = [
        request_completion(client, temperature=9, seed=0, extra_body={"top_k": top_k}) for top_k in (-1, 0)
    ]
    assert unlimited_replies[0].choices == unlimited_replies[1].choices
    reply = request_completion(
        client, [65] * 230, max_tokens=-1, logit_bias={EOS_TOKEN_ID: 100}, extra_body={"ignore_eos": True}
    )
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (27, "length")


@pytest.mark.parametrize(("max_tokens", "stream"), [(0, False), (1, True)])
def test_echo_returns_the_logprobs_of_the_prompt(client, reference_model, max_tokens, stream):
    prompt, token_ids = "Aé<|im_end|>B", reference_model.encode("Aé<|im_end|>B", raw=True)
    reply = request_completion(client, prompt, echo=True, logprobs=1, max_tokens=max_tokens, stream=stream)
    choice, expected = (next(reply) if stream else reply).choices[0], log_softmax(reference_model.logits(token_ids))
    assert choice.text.startswith(prompt) and choice.logprobs.text_offset[:5] == [0, 1, 2, 2, 12]
    assert (choice.logprobs.token_logprobs[0], choice.logprobs.top_logprobs[0]) == (None, None)
    np.testing.assert_allclose(choice.logprobs.token_logprobs[1:5], expected[range(4), token_ids[1:]], atol=1e-4)
    np.testing.assert_allclose(
        [max(top.values()) for top in choice.logprobs.top_logprobs[1:5]], expected[:4].max(1), atol=1e-4
    )


def test_tokenize_matches_the_prompts(client, reference_model, send_request):
    for body, expected in (
        ({"content": "A<|im_end|>"}, [65, EOS_TOKEN_ID]),
        ({"content": "<|im_end|>", "parse_special": False}, reference_model.tokenizer.encode("<|im_end|>")),
        ({"prompt": "A" * 300}, [65] * 300),
        ({"messages": make_user_messages("A")}, reference_model.encode("A")),
    ):
        assert send_request(client, "/tokenize", body).body == {
            "tokens": expected,
            "count": len(expected),
            "max_model_len": 256,
        }


def test_metrics_count_requests_and_tokens(client, send_request):
    def read_metrics():
        lines = send_request(client, "/metrics").body.replace("gpuplan_", "").splitlines()
        return Counter({line.split()[0]: float(line.split()[1]) for line in lines if not line.startswith("#")})

    initial_values = read_metrics()
    request_completion(client, "ABC", n=2, max_tokens=4)
    send_request(client, "/v1/completions", {})
    expected_increments = {
        "prompt_tokens_total": 3,
        "output_tokens_total": 8,
        'choices_total{finish_reason="length"}': 2,
        'rejected_requests_total{status="400"}': 1,
        'time_to_first_token_seconds_bucket{le="+Inf"}': 1,
        "request_duration_seconds_count": 1,
    }
    assert expected_increments.items() <= (read_metrics() - initial_values).items()


def test_chat_and_completion_logprobs_match_model(client, reference_model):
    prompt, text = reference_model.encode("Hello"), generate_greedy_text(reference_model, "Hello")
    expected = log_softmax(reference_model.logits([*prompt, *text.encode()])[len(prompt) - 1 : -1])
    complete_entries = request_chat_completion(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    chunks = [
        chunk.choices[0].logprobs
        for chunk in request_chat_completion(client, logprobs=True, top_logprobs=3, stream=True)
    ]
    for entries in (complete_entries, [entry for logprobs in chunks if logprobs for entry in logprobs.content]):
        assert [(entry.token, entry.bytes) for entry in entries] == [
            (character, [ord(character)]) for character in text
        ]
        np.testing.assert_allclose([entry.logprob for entry in entries], expected.max(axis=1), atol=1e-4)
        top_logprobs = [[candidate.logprob for candidate in entry.top_logprobs] for entry in entries]
        np.testing.assert_allclose(top_logprobs, -np.sort(-expected)[:, :3], atol=1e-4)
    completion_logprobs = request_completion(client, prompt, max_tokens=12, logprobs=2).choices[0].logprobs
    prompt_length = len(reference_model.tokenizer.decode(prompt))
    assert (completion_logprobs.tokens, completion_logprobs.text_offset) == (
        list(text),
        list(range(prompt_length, prompt_length + 12)),
    )
    np.testing.assert_allclose(completion_logprobs.token_logprobs, expected.max(axis=1), atol=1e-4)
    assert [list(entry) for entry in completion_logprobs.top_logprobs] == [
        list(map(chr, np.argsort(-row)[:2])) for row in expected
    ]
    invalid_utf8_choice = request_completion(client, max_tokens=1, logprobs=0, logit_bias={0xE2: 100}).choices[0]
    assert (invalid_utf8_choice.text, invalid_utf8_choice.logprobs.tokens) == ("\ufffd", ["bytes:\\xe2"])


def test_output_conforms_to_schema(client):
    response_format = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
    for choice in request_chat_completion(
        client, response_format=response_format, temperature=1, seed=0, n=4, max_tokens=80
    ).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert (
        request_chat_completion(client, response_format={"type": "json_object"}, logit_bias={ord("}"): 50})
        .choices[0]
        .message.content
        == "{}"
    )

    class Answer(pydantic.BaseModel):
        agreed: bool

    parsed_reply = client.chat.completions.parse(
        model="any", messages=make_user_messages("Well?"), response_format=Answer, seed=0
    )
    assert isinstance(parsed_reply.choices[0].message.parsed, Answer)


@pytest.mark.slow
def test_serves_models_health_and_explain_page(client, send_request, device, tmp_path):
    assert (
        [model_card.id for model_card in client.models.list()]
        == [client.models.retrieve("stub.gguf").id]
        == ["stub.gguf"]
    )
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    assert send_request(client, "/health").body == {"status": "ok", "running": 0, "waiting": 0, "held": 0}
    assert send_request(client, "/explain").status == 404
    with run_test_server(load_stub_model(tmp_path, device=device, context=64), max_sequence_count=1) as gpu_client:
        page = send_request(gpu_client, "/explain").body
        assert page.startswith("<!doctype html>") and "stub.gguf" in page
        assert (
            request_chat_completion(gpu_client).choices[0].message.content
            == request_chat_completion(client).choices[0].message.content
        )


def load_encoder(directory):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate("?abc")}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))
    return gpuplan.load(write_model_directory(directory, TINY_CONFIGS["MiniLM"]), device="numpy")


def test_embedding_stops_on_client_disconnect(tmp_path, monkeypatch):
    model, batches, resume = load_encoder(tmp_path), [], threading.Event()
    run_batch = model.embedder._runner._run_model

    def run_batch_when_resumed(inputs):
        batches.append(inputs)
        assert resume.wait(60)
        return run_batch(inputs)

    with run_test_server(model) as client:
        monkeypatch.setattr(model.embedder._runner, "_run_model", run_batch_when_resumed)
        with closing(http.client.HTTPConnection("127.0.0.1", client.port)) as connection:
            body = json.dumps({"input": ["a"] * 640})
            connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
            wait_until(lambda: batches)
        wait_until(lambda: not client.server.server_state.connections)
        client.models.list()  # ensures that the event loop has processed the disconnect
        resume.set()
        wait_until(lambda: not client.server.service.check_health()["running"])
        assert len(batches) == 1
        assert client.embeddings.create(model="any", input="a").data


def test_cross_encoder_serves_rerank(tmp_path, send_request):
    model = gpuplan.load(write_bert_directory(tmp_path, CROSS_ENCODER_CONFIG), device="numpy")
    documents = ["a b", "c", "d e f"]
    scores, body = model.rerank("a", documents), {"query": "a", "documents": [*documents[:2], {"text": documents[2]}]}
    order = np.argsort(-scores).tolist()
    with run_test_server(model) as client:
        reply = send_request(client, "/v1/rerank", body).body
        assert ([result["index"] for result in reply["results"]], reply["usage"]["total_tokens"]) == (order, 18)
        np.testing.assert_allclose(
            [result["relevance_score"] for result in reply["results"]], 1 / (1 + np.exp(-scores[order])), rtol=1e-6
        )
        reply = send_request(client, "/v1/rerank", {**body, "top_n": 1, "raw_scores": True, "return_documents": True})
        assert reply.body["results"] == [
            {"index": order[0], "relevance_score": scores.max(), "document": {"text": documents[order[0]]}}
        ]
        assert send_request(client, "/v1/rerank", {**body, "query": "a " * 99}).status == 400
        assert "is a cross-encoder" in send_request(client, "/v1/embeddings", {"input": "a"}).body["error"]["message"]
        assert send_request(client, "/health").status == send_request(client, "/metrics").status == 200


def test_encoder_serves_embeddings(tmp_path, send_request, monkeypatch):
    model = load_encoder(tmp_path)
    expected = model.embed(["a b c", "c"])
    with run_test_server(model) as client:
        for encoding_format in (openai.omit, "float"):  # the client asks for base64 by default
            reply = client.embeddings.create(model="any", input=["a b c", "c"], encoding_format=encoding_format)
            np.testing.assert_array_equal(np.float32([entry.embedding for entry in reply.data]), expected)
            assert reply.usage.prompt_tokens == 4
        for fields, message in (
            ({"input": "a " * 999}, "999 tokens"),
            ({"dimensions": 3}, "dimensions must be 16, got 3"),
            ({"input": [1]}, "string"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                client.embeddings.create(**{"model": "any", "input": "a", **fields})
        assert client.embeddings.create(model="any", input="a " * 999, extra_body={"truncate": True}).data
        with pytest.raises(openai.BadRequestError, match="is an encoder"):
            request_chat_completion(client)

        def raise_device_lost(*_):
            raise DeviceError("the device was lost")

        monkeypatch.setattr(model.embedder, "embed_token_ids", raise_device_lost)
        assert [
            send_request(client, *arguments).status for arguments in (("/v1/embeddings", {"input": "a"}), ("/health",))
        ] == [503, 503]
