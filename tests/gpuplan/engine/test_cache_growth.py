"""The KV cache grows on demand, and sliding-window layers hold only their window."""

import gc
import random

import numpy as np
import pytest
import wgpu

import gpuplan
from gpuplan.engine.cache import capacity, sizing
from gpuplan.engine.request import CacheFullError, Request, TokenEvent
from gpuplan.tasks.generation import stream_token_ids
from specs.ir.attributes import CacheKind
from specs.ir.sampling import SamplingParams
from tests.support.engine_models import GREEDY, SPEC, create_prompt, load_model, load_reference
from tests.support.generation import configure_engine, generate_tokens, get_token_ids, run_requests
from tests.support.spec_helpers import write_spec


@pytest.fixture(autouse=True)
def use_small_sizes(monkeypatch):
    monkeypatch.setattr(sizing, "PREFILL_CHUNK_SIZE", 128)
    monkeypatch.setattr(sizing, "DEFAULT_CACHE_TOKENS", 64)


@pytest.mark.slow
def test_growth_during_decoding_and_prefill_preserves_the_cache(tmp_path, device, monkeypatch):
    monkeypatch.setattr(capacity, "GROWTH_ALIGNMENT_PAGES", 1)
    monkeypatch.setattr(sizing, "PREFILL_CHUNK_SIZE", 64)
    mixer = "attention_and_window"
    engine, reference = configure_engine(load_model(tmp_path, mixer, device, None)), load_reference(tmp_path, mixer)
    prompt = create_prompt(60)
    for expected_page_count in (2, 4):
        request = Request(prompt, 12, SamplingParams(), seed=1)
        token_ids = get_token_ids(run_requests(engine, request)[0])
        assert token_ids == reference.generate_tokens(request)
        assert engine.runner.capacity.page_counts[CacheKind.FULL] == expected_page_count
        prompt = prompt + token_ids + create_prompt(127)
    assert (engine.preemption_count, engine.prefilled_token_count) == (0, 60 + 1 + 127)


@pytest.mark.parametrize("has_memory_limit", [False, True])
def test_cache_stops_growing_at_the_device_memory(tmp_path, device, monkeypatch, has_memory_limit):
    gpu, create_buffer, limit = device.gpu, device.gpu.device.create_buffer, 800_000
    model = load_model(tmp_path, device=device, context=None, memory_limit=limit if has_memory_limit else None)
    engine, short_request = configure_engine(model), Request(create_prompt(65), 2, GREEDY, max_chunk_size=64)
    gc.collect()
    monkeypatch.setattr(gpu, "allocated_bytes", 0)

    def create_buffer_within_limit(size, usage):
        if gpu.allocated_bytes + size > limit:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left.")
        return create_buffer(size=size, usage=usage)

    monkeypatch.setattr(gpu.device, "create_buffer", create_buffer_within_limit)
    oversized_events, short_events = run_requests(engine, Request(create_prompt(7000), 1), short_request)
    assert isinstance(oversized_events[0].error, CacheFullError) and "7,000 tokens" in str(oversized_events[0].error)
    assert get_token_ids(short_events) == load_reference(tmp_path).generate_tokens(short_request)
    assert (engine.failure, model.executable_cache.memory_limit) == (None, limit if has_memory_limit else None)


def test_generation_ends_when_the_cache_cannot_grow(tmp_path, monkeypatch):
    model = load_model(tmp_path, context=None)
    monkeypatch.setattr(model.executable_cache, "count_affordable_pages", lambda *_: 2)
    request = Request(create_prompt(120), None, GREEDY, is_batch_invariant=True)
    assert list(stream_token_ids(model.engine, request)) == load_reference(tmp_path).generate_tokens(
        Request(request.prompt_token_ids, 9, GREEDY)
    )


def test_sequence_is_recomputed_when_it_outgrows_the_initial_context(tmp_path):
    text = SPEC.replace("MIXER", "attention(rotated, cache(rotated), cache(heads), scale=0.1 if context > 64 else 1)")
    path = write_spec(tmp_path, "params: {max_context: 256, initial_context: 64}" + text.removeprefix("spec: 1"))
    model, short_model, long_model = (gpuplan.load(path, device="numpy", context=size) for size in (None, 64, 256))
    prompt = create_prompt(60)
    token_ids = get_token_ids(run_requests(model.engine, Request(prompt, 10, GREEDY))[0])
    assert token_ids[:5] == generate_tokens(short_model, Request(prompt, 5, GREEDY))
    assert token_ids[5:] == generate_tokens(long_model, Request(prompt + token_ids[:5], 5, GREEDY))


def test_rope_is_exact_at_long_contexts(tmp_path):
    text = """import: [nn, numpy]
inputs:
  positions: i32[N]
graph:
  y: rope(full([N, 1, 8], 1.0), positions, rope_frequencies(8, 10000), length=1000000, gain=2)
outputs: [y]"""
    positions = np.array([0, 511, 512, 131_071, 999_999])
    angles = positions[:, None] * 10000.0 ** (-np.arange(4) / 4)
    expected = 2 * np.concatenate([np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles)], axis=1)
    actual = gpuplan.load(write_spec(tmp_path, text), device="numpy")(positions=positions)["y"]
    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-6)


@pytest.mark.slow(except_ids="hybrid")
@pytest.mark.parametrize("mixer", ["window", "attention_and_window", "hybrid_and_window"])
def test_random_requests_match_reference_with_a_small_window_pool(tmp_path, mixer):
    """Prompts share prefixes with earlier sequences, while KV pages outside the sliding window are reused."""
    rng, reference = random.Random(0), load_reference(tmp_path, mixer, 1024)
    engine = configure_engine(load_model(tmp_path, mixer, context=1024), 2, cache_tokens=1280)
    sequences, submitted_requests = [create_prompt(700)], []
    while len(submitted_requests) < 12 or engine.running_count or engine.waiting_count:
        if len(submitted_requests) < 12 and rng.random() < 0.1:
            token_ids = rng.choice(sequences[-3:])
            prompt = token_ids[: rng.choice([len(token_ids), len(token_ids) - 2, rng.randrange(len(token_ids))])][:900]
            request = Request(prompt + create_prompt(rng.randrange(1, 70), len(sequences)), rng.randrange(1, 9), GREEDY)
            expected, events = reference.generate_tokens(request), []
            sequences.append(request.prompt_token_ids + expected)
            submitted_requests.append((expected, events))
            engine.add_request(request, events.append)
        engine.step()
    assert (engine.allocated_page_and_slot_count, engine.failure) == (0, None)
    assert engine.runner.capacity.page_counts == {CacheKind.FULL: 20, CacheKind.WINDOW: 18}
    for expected, events in submitted_requests:
        assert [event.id for event in events if isinstance(event, TokenEvent)] == expected
    assert any(events[-1].cached_token_count for _, events in submitted_requests)


def test_prompt_stays_cached_after_an_output_longer_than_the_window_pool(tmp_path):
    engine, prompt = configure_engine(load_model(tmp_path, "window", context=1024)), create_prompt(256)
    run_requests(engine, Request(prompt, 600, GREEDY))
    request = Request(prompt + create_prompt(5, 1), 3, GREEDY)
    (events,) = run_requests(engine, request)
    assert get_token_ids(events) == load_reference(tmp_path, "window", 1024).generate_tokens(request)
    assert events[-1].cached_token_count == 256


@pytest.mark.slow
def test_gemma_3_sliding_window_layers_allocate_only_their_window(get_model_file, monkeypatch):
    monkeypatch.setattr(sizing, "PREFILL_CHUNK_SIZE", 512)
    model = gpuplan.load(get_model_file("gemma-3-4b", "q4_k_m", sparse=True), context=32_768)
    state_bytes = model.explain(profile="h100").plan.get_memory_usage()["state"]
    assert state_bytes == pytest.approx(4096 * (5 * 32_768 + 29 * 25 * 64), rel=0.001)
