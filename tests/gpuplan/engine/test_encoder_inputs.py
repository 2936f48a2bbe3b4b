"""An encoder runs once per input, and a request's steps read its outputs from pages on the device."""

from dataclasses import replace

import numpy as np
import pytest

from gpuplan.engine import encoder_runner
from gpuplan.engine.cache import sizing
from gpuplan.engine.config import PrefixStoreConfig
from gpuplan.engine.encoder_runner import EncoderRunner
from gpuplan.engine.model_runner import StepPlan
from gpuplan.engine.plans.keys import PlanKey, StepOutput
from gpuplan.engine.request import FailedEvent, Request
from gpuplan.runtime.executable_cache import ExecutableCache
from specs.ir.attributes import CacheKind
from specs.ir.batch_metadata import ScheduledChunk
from specs.ir.image_spans import ImageSpan
from specs.support.errors import UserError
from tests.support.encoder_decoders import (
    SPEC,
    assert_greedy_output,
    compute_expected_logits,
    create_request,
    load_encoder_decoder,
)
from tests.support.engine_models import GREEDY, VOCAB_SIZE, create_prompt, load_model
from tests.support.generation import configure_engine, generate_tokens, get_token_ids, run_requests

IMAGE_SPEC = """
    import: [nn]
    include: [image_inputs]
    params:
      width: 12
      table: cos(arange(70 * 12).reshape(-1, 12) ** 1.5)
    inputs:
      tokens: i32[T]
    graph:
      logits: embed_images(table[tokens])
    outputs: [logits]
    entry_points:
      encoder:
        inputs:
          patches: f32[N, 24]
        graph:
          image_embeddings: patches.reshape(-1, 12) * 1e6
        outputs: [image_embeddings]
"""


@pytest.fixture
def encoded_lengths(monkeypatch):
    """Return a list that receives the row count of each encoder run."""
    row_counts, submit_run = [], EncoderRunner.submit_run

    def record_run(self, encoder_input, page_ids):
        row_counts.append(encoder_input.row_count)
        submit_run(self, encoder_input, page_ids)

    monkeypatch.setattr(EncoderRunner, "submit_run", record_run)
    return row_counts


def assert_batch_is_correct(directory, model, source_lengths, max_tokens, **config):
    sources = [create_prompt(length, seed=length) for length in source_lengths]
    engine = configure_engine(model, len(sources), **config)
    all_events = run_requests(engine, *(Request(source_ids, max_tokens, GREEDY) for source_ids in sources))
    for source_ids, events in zip(sources, all_events, strict=True):
        assert len(events) == max_tokens + 1
        assert_greedy_output(directory, source_ids, get_token_ids(events))
    return engine


def test_batch_runs_the_encoder_once_per_distinct_input(tmp_path, encoded_lengths):
    assert_batch_is_correct(tmp_path, load_encoder_decoder(tmp_path), [1, 200, 65, 65, 64], 6)
    assert encoded_lengths == [1, 200, 65, 64]


@pytest.mark.slow
def test_device_decodes_several_steps_per_submission(tmp_path, device, encoded_lengths):
    """The pool grows beyond one request's pages, and the decoder's positions pass the shortest input's length."""
    model = load_encoder_decoder(tmp_path, device)
    assert_batch_is_correct(tmp_path, model, [3, 130, 200, 129], 12)
    assert len(encoded_lengths) == 4
    key = model.runner.get_ideal_plan_key(4, 4, StepOutput.TOKEN, 0)
    assert model.runner.get_max_step_count(StepPlan(key, model.runner.plan_selector.get_or_compile(key))) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-4), ("auto", 5e-2)])
def test_device_logits_match_the_stateless_program(tmp_path, device, precision, tolerance):
    """The tiled kernel must mask the keys after a short input, also for a query at a later position."""
    model = load_encoder_decoder(tmp_path, device, precision, hints=["use(tiled_attention)"])
    source_ids, target_ids = create_prompt(5), create_prompt(150, seed=1)
    logits = model(tokens=target_ids, source_tokens=source_ids)["logits"]
    np.testing.assert_allclose(logits, compute_expected_logits(tmp_path, source_ids, target_ids), atol=tolerance)


def test_input_lengths_of_one_range_share_a_plan(tmp_path, monkeypatch):
    compiled_purposes, compile_graph = [], ExecutableCache._compile_graph
    monkeypatch.setattr(
        ExecutableCache,
        "_compile_graph",
        lambda self, request: compiled_purposes.append(request.purpose) or compile_graph(self, request),
    )
    load_encoder_decoder(tmp_path).engine.warm_up(for_server=True)
    assert compiled_purposes.count("the encoder") == 3
    compiled_purposes.clear()
    monkeypatch.setattr(encoder_runner, "MAX_CACHED_PLANS", 1)
    model = load_encoder_decoder(tmp_path)
    for length, expected_count in [(3, 1), (64, 1), (65, 2), (100, 2), (4, 3)]:
        generate_tokens(model, Request(create_prompt(length), 1, GREEDY))
        assert compiled_purposes.count("the encoder") == expected_count


def test_encoder_that_cannot_be_padded_gets_exact_plans(tmp_path):
    model = load_encoder_decoder(tmp_path, text=SPEC.replace("embed(source_tokens)", "embed(source_tokens[::-1])"))
    source_ids = create_prompt(9)
    assert_greedy_output(tmp_path, source_ids[::-1], generate_tokens(model, Request(source_ids, 4, GREEDY)))


def test_preempted_request_keeps_its_input(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "MAX_ENCODER_PAGES", 4)
    model = load_encoder_decoder(tmp_path)
    engine = configure_engine(model, 3, cache_tokens=256)
    sources, prompt_ids = [create_prompt(length) for length in (70, 80, 200)], create_prompt(126, seed=1)
    all_events = run_requests(engine, *(create_request(model, source_ids, prompt_ids, 5) for source_ids in sources))
    assert engine.preemption_count
    for source_ids, events in zip(sources, all_events, strict=True):
        assert_greedy_output(tmp_path, source_ids, get_token_ids(events), prompt_ids)


def test_input_larger_than_the_page_pool_fails_only_its_request(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "MAX_ENCODER_PAGES", 2)
    engine = configure_engine(load_encoder_decoder(tmp_path), 2)
    failed_events, finished_events = run_requests(
        engine, *(Request(create_prompt(length), 1, GREEDY) for length in (129, 128))
    )
    assert "cannot hold the encoder's outputs" in str(failed_events[-1].error)
    assert finished_events[-1].reason == "length"


def test_failed_check_of_the_encoder_fails_only_its_request(tmp_path):
    model = load_encoder_decoder(tmp_path)
    requests = [create_request(model, source_ids, [1]) for source_ids in ([1, VOCAB_SIZE], [1, 2], [1, VOCAB_SIZE])]
    first_events, second_events, third_events = run_requests(configure_engine(model, 3), *requests)
    assert all(
        isinstance(events[0], FailedEvent) and "70" in str(events[0].error) for events in (first_events, third_events)
    )
    assert_greedy_output(tmp_path, [1, 2], get_token_ids(second_events), [1])


def test_prefix_cache_key_covers_the_input_and_the_encoder(tmp_path):
    def count_cached_tokens(text, *sources):
        model = load_encoder_decoder(tmp_path, text=text)
        engine = configure_engine(model, prefix_store=PrefixStoreConfig(directory=tmp_path / "prefixes"))
        requests = [create_request(model, source_ids, create_prompt(66), 1) for source_ids in sources]
        counts = [run_requests(engine, request)[0][-1].cached_token_count for request in requests]
        engine.wait_for_saved_prefixes()
        return counts

    assert count_cached_tokens(SPEC, [1, 2], [2, 1], [1, 2]) == [0, 0, 65]
    assert count_cached_tokens(SPEC, [2, 2], [2, 1]) == [0, 64]
    assert count_cached_tokens(SPEC.replace("2 * sin(encoded)", "3 * sin(encoded)"), [2, 1]) == [0]


@pytest.mark.parametrize("uses_device", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_image_rows_replace_their_tokens_unrounded(tmp_path, request, uses_device):
    device = request.getfixturevalue("device") if uses_device else "numpy"
    runner = load_encoder_decoder(tmp_path, device, "auto", IMAGE_SPEC).runner
    patches = np.random.default_rng(0).standard_normal((35, 24), np.float32)
    batch = replace(runner.get_padded_batch_shape(72, 1), has_images=True)
    runner.capacity.grow_pool(CacheKind.ENCODER, 3)
    runner.encoder.submit_run(runner.encoder.create_input({"patches": patches}), [2, 0])
    key = PlanKey(batch, StepOutput.ALL_LOGITS, 0)
    chunk = ScheduledChunk(0, 72, [0, 1], image_spans=[ImageSpan(1, 71, page_ids=[2, 0])])
    run = runner.submit_forward(StepPlan(key, runner.plan_selector.get_or_compile(key)), [[chunk]], [0] * 72, None)
    logits = run.result()["logits"]
    np.testing.assert_array_equal(logits[1:71], patches.reshape(-1, 12) * np.float32(1e6))
    np.testing.assert_allclose(logits[[0, 71]], np.cos(np.arange(12) ** 1.5)[None].repeat(2, 0), atol=1e-6)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda model: generate_tokens(model, Request(create_prompt(201))), "the encoder reads at most 200"),
        (lambda model: model.logits([1, 2]), "pass the inputs `tokens` and `source_tokens`"),
        (lambda model: model(tokens=[1], source_tokens=[]), "source_tokens is empty"),
        (lambda model: model(tokens=[1], source_tokens=[[1]]), r"source_tokens has shape \[1, 1\]"),
        (lambda model: model(tokens=[1], source_tokens=[1] * 201), "201 rows, but max_encoder_length is 200"),
    ],
)
def test_rejects_invalid_input(tmp_path, run, message):
    with pytest.raises(UserError, match=message):
        run(load_encoder_decoder(tmp_path))


def test_rejects_encoder_input_that_the_model_does_not_support(tmp_path):
    model = load_encoder_decoder(tmp_path)
    request = create_request(model, [1], [1])
    with pytest.raises(UserError, match="takes one encoder input"):
        generate_tokens(model, replace(request, encoder_inputs=request.encoder_inputs * 2))
    with pytest.raises(UserError, match="lacks the entry point 'encoder'"):
        generate_tokens(load_model(tmp_path), request)
    with pytest.raises(UserError, match="runs on one device"):
        generate_tokens(load_encoder_decoder(tmp_path, device=["0", "1"]), Request([1]))
    with pytest.raises(UserError, match="reads samples, not text"):
        generate_tokens(load_encoder_decoder(tmp_path, text=SPEC.replace("source_tokens", "samples")), Request([1]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("encoder_cache(encoded)", "encoded", "must both be"),
        ("(2 * sin(encoded))", "(encoded + x[0])", "only on the encoder's outputs and on weights"),
        ("(mixed + crossed)", "(mixed + crossed + encoded[0])", "can read encoded only in attention"),
        ("(mixed + crossed)", "(mixed + crossed / len(encoded))", "row count of encoded"),
        ("(mixed + crossed)", "(mixed + crossed[::-1])", "cross-token dependency"),
        ("score=alibi([0.02, 0.01])", "causal=true", "cannot be causal"),
        ("max_encoder_length: 200", "unused: 200", "needs the param max_encoder_length"),
        ("encoded: encode(embed(source_tokens))", "encoded: table[source_tokens]", r"output encoded is f32\[2, 12\]"),
        ("decoder_start_token: 3", "unused: 3", "decoder_start_token must be"),
    ],
)
def test_rejects_invalid_spec(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        generate_tokens(load_encoder_decoder(tmp_path, text=SPEC.replace(old, new)), Request([1, 2], 1))
