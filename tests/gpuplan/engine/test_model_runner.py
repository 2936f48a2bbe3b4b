from dataclasses import replace

import numpy as np
import pytest

import gpuplan
from executors.runtime.multi_step import MAX_STEPS_PER_SUBMISSION
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.engine.request import Request
from gpuplan.runtime.buckets import get_kv_length_bucket, get_token_bucket
from gpuplan.tasks.generation import stream_token_ids
from specs.ir.sampling import SamplingParams
from specs.support.errors import UserError
from tests.support.engine_models import GREEDY, create_prompt, load_model
from tests.support.generation import ReferenceModel, configure_engine, generate_tokens, get_token_ids, run_requests

TOKEN_IDS = np.random.default_rng(0).integers(0, 1000, 70).tolist()


@pytest.fixture(scope="module")
def model(get_model_file, device):
    model = gpuplan.load(get_model_file("tiny", "f16"), device=device, precision="exact", context=128)
    configure_engine(model, 3, enable_prefix_caching=False)
    return model


@pytest.fixture(scope="module")
def numpy_model(get_model_file):
    return gpuplan.load(get_model_file("tiny", "f16"), device="numpy", context=128)


@pytest.fixture(scope="module")
def reference(numpy_model):
    return ReferenceModel(numpy_model)


@pytest.mark.slow
def test_prefill_chunks_and_single_tokens_match_numpy_across_pages(model, reference):
    expected = reference.compute_logits(TOKEN_IDS)
    for chunk_size in (512, 1):
        np.testing.assert_allclose(model.logits(TOKEN_IDS, chunk_size), expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("device_name", ["device", "minimal_device"])
def test_default_precision_is_close_to_numpy(request, device_name, get_model_file):
    path = get_model_file("tiny", "q4_k_m")
    model = gpuplan.load(path, device=request.getfixturevalue(device_name))
    expected = ReferenceModel(gpuplan.load(path, device="numpy", context=128)).compute_logits(TOKEN_IDS[:12])
    assert 0 < np.linalg.norm(model.logits(TOKEN_IDS[:12]) - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.slow
def test_batched_and_single_requests_match_numpy(model, reference):
    requests = [
        Request(TOKEN_IDS[:3], 6, GREEDY),
        Request(TOKEN_IDS[:62], 6, SamplingParams(top_k=20), seed=5),
        Request(TOKEN_IDS[9:12], 6, SamplingParams(1.5, 9), seed=6),
    ]
    batched_token_ids = list(map(get_token_ids, run_requests(model.engine, *requests)))
    assert batched_token_ids == [generate_tokens(model, request) for request in requests]
    assert batched_token_ids == list(map(reference.generate_tokens, requests))


@pytest.mark.slow
@pytest.mark.parametrize("repeat_penalty", [1, 3])
def test_multi_step_submissions_match_numpy(tmp_path, device, monkeypatch, repeat_penalty):
    step_counts, submit_forward = [], ModelRunner.submit_forward

    def record_step_count(runner, plan, steps, *args):
        step_counts.append(len(steps))
        return submit_forward(runner, plan, steps, *args)

    monkeypatch.setattr(ModelRunner, "submit_forward", record_step_count)
    model = load_model(tmp_path, device=device, context=512)
    # Both cross a page boundary, their mean length crosses a KV length bucket, and one stops within a submission.
    requests = [
        Request(create_prompt(50), 48, SamplingParams(1.5, 9, repeat_penalty=repeat_penalty), seed=3),
        Request(create_prompt(380), 48, SamplingParams(1.5, 9), seed=4),
    ]
    expected = list(map(ReferenceModel(model).generate_tokens, requests))
    engine = configure_engine(model, 2)
    assert list(map(get_token_ids, run_requests(engine, *requests))) == expected
    assert {2, 3, MAX_STEPS_PER_SUBMISSION} <= set(step_counts)
    stop_token_ids = {expected[0][30]}
    stopped_requests = [replace(request, stop_token_ids=stop_token_ids) for request in requests]
    stopped_token_ids = get_token_ids(run_requests(engine, *stopped_requests)[0])
    assert stopped_token_ids == expected[0][: expected[0].index(*stop_token_ids) + 1]


@pytest.mark.slow
def test_steps_in_flight_of_a_paused_request_do_not_affect_others(model, reference):
    request = Request(TOKEN_IDS[:3], 5, SamplingParams(), seed=1, is_batch_invariant=True)
    expected = generate_tokens(model, request)
    paused_request = Request(TOKEN_IDS[3:6], 50, GREEDY, is_batch_invariant=True)
    paused_stream = stream_token_ids(model.engine, paused_request)
    paused_token_ids = [next(paused_stream) for _ in range(4)]
    assert generate_tokens(model, request) == expected
    assert paused_token_ids + list(paused_stream) == reference.generate_tokens(paused_request)


def test_generation_ends_at_the_context_length_and_never_truncates_a_prompt(numpy_model):
    assert len(generate_tokens(numpy_model, Request([1] * 126, None, GREEDY))) == 3
    with pytest.raises(UserError, match=r"129 tokens do not fit in the context of 128"):
        generate_tokens(numpy_model, Request([1] * 129, 1))


def test_default_context_is_the_models_and_oversized_context_is_rejected(get_model_file):
    assert gpuplan.load(get_model_file("tiny", "f16"), device="numpy").engine.context_length == 32_768
    with pytest.raises(UserError, match="from 1 to 32,768"):
        gpuplan.load(get_model_file("tiny", "f16"), context=40_000)


@pytest.mark.parametrize("token_ids", [[1024], [-1], [1.5], [[1]]])
def test_rejects_invalid_token_ids(numpy_model, token_ids):
    with pytest.raises(UserError, match="token id"):
        numpy_model.logits(token_ids)


def test_empty_input_returns_empty_logits(numpy_model):
    assert numpy_model.logits([]).shape == (0, 1024)


@pytest.mark.slow
def test_generation_is_deterministic_per_seed_and_excludes_the_stop_string(model):
    def generate_text(**settings):
        return "".join(model.generate(TOKEN_IDS[:3], 8, **settings))

    text = generate_text(seed=1)
    assert text == generate_text(seed=1) != generate_text(seed=2)
    assert generate_text(seed=1, stop=text[4:7]) == text[: text.index(text[4:7])]


@pytest.mark.slow
def test_insufficient_memory_limit_reports_the_required_bytes(get_model_file, device):
    with pytest.raises(UserError, match=r"needs .* MB .* has 1 MB"):
        gpuplan.load(get_model_file("tiny", "f16"), device=device, memory_limit="1MB").logits([1])


def test_bucket_padding_overhead_is_bounded():
    assert all(token_count <= get_token_bucket(token_count) < 1.5 * token_count for token_count in range(1, 513))
    assert list(map(get_kv_length_bucket, (0, 255, 256, 1023, 1024, 8192))) == [64, 64, 512, 512, 2048, 8192]
