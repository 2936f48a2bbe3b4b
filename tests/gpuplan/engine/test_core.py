"""Continuous batching, the prefix cache and sampler features, compared with the NumPy interpreter."""

import copy
import random
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from executors.reference.interpreter import ReferenceExecutable
from gpuplan.engine.cache import sizing
from gpuplan.engine.request import FailedEvent, FinishedEvent, Request, TokenEvent
from gpuplan.tasks.generation import stream_token_ids
from specs.ir.sampling import SamplingParams
from specs.support.errors import DeviceError, UserError
from tests.support.engine_models import GREEDY, VOCAB_SIZE, create_prompt, load_model, load_reference
from tests.support.generation import configure_engine, get_token_ids, run_requests


@pytest.mark.slow(except_ids="hybrid")
def test_batched_requests_match_the_reference_on_the_device(tmp_path, mixer, device, monkeypatch):
    monkeypatch.setattr(sizing, "PREFILL_CHUNK_SIZE", 16)
    prefix = create_prompt(66)
    requests = [
        Request(prefix + create_prompt(index + 1, index), 5 + index, GREEDY if index % 2 else SamplingParams(), index)
        for index in range(5)
    ]
    expected = list(map(load_reference(tmp_path, mixer).generate_tokens, requests))
    engine = configure_engine(load_model(tmp_path, mixer, device), 2)
    assert list(map(get_token_ids, run_requests(engine, *requests))) == expected


@pytest.mark.slow(except_ids="True-0$")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_random_requests_match_reference_under_cache_pressure(
    tmp_path, mixer, monkeypatch, seed, enable_prefix_caching
):
    """Requests arrive, share prefixes, continue each other, and are preempted and cancelled at random."""
    monkeypatch.setattr(sizing, "PREFILL_CHUNK_SIZE", 48)
    rng, reference = random.Random(seed), load_reference(tmp_path, mixer)
    engine = configure_engine(load_model(tmp_path, mixer), 4, enable_prefix_caching, cache_tokens=320)
    texts, submitted_requests = [create_prompt(130, seed)], []
    while len(submitted_requests) < 24 or engine.running_count or engine.waiting_count:
        if len(submitted_requests) < 24 and rng.random() < 0.3:
            texts += [
                request.prompt_token_ids + get_token_ids(events)
                for request, events, _ in submitted_requests
                if events and not isinstance(events[-1], TokenEvent)
            ]
            text = rng.choice(texts)
            prefix_length = rng.choice([len(text), len(text) - 2, rng.randrange(len(text))])
            prompt = text[: min(prefix_length, 190)] + create_prompt(rng.randrange(1, 6), len(submitted_requests))
            request, events = Request(prompt, rng.randrange(1, 30), GREEDY), []
            submitted_requests.append((request, events, engine.add_request(request, events.append)))
        if submitted_requests and rng.random() < 0.05:
            rng.choice(submitted_requests)[2].cancel()
        engine.step()
    assert (engine.allocated_page_and_slot_count, engine.failure) == (0, None)
    for request, events, _ in submitted_requests:
        expected = reference.generate_tokens(request)
        assert get_token_ids(events) == (expected[: len(events) - 1] if events[-1].reason == "cancelled" else expected)
    assert any(events[-1].cached_token_count for _, events, _ in submitted_requests) == enable_prefix_caching


def test_request_without_free_pages_is_preempted_and_resumed(tmp_path, mixer):
    requests = [Request(create_prompt(60, seed), 12, SamplingParams(), seed) for seed in range(2)]
    engine = configure_engine(load_model(tmp_path, mixer, context=128), 2, cache_tokens=128)
    expected = list(map(load_reference(tmp_path, mixer).generate_tokens, requests))
    assert list(map(get_token_ids, run_requests(engine, *requests))) == expected
    assert engine.prefilled_token_count > 120


@pytest.mark.parametrize("length", [20, 62, 128])
@pytest.mark.parametrize("stop_length", [0, 3])
def test_second_turn_prefills_only_new_tokens(tmp_path, mixer, length, stop_length):
    """`stop_length` counts the tokens of a stop string, which were generated but are not in the conversation."""
    engine, prompt, reply = configure_engine(load_model(tmp_path, mixer)), create_prompt(length), []

    def cancel_after_ten_tokens(event):
        reply.append(event)
        if len(reply) == 10:
            handle.cancel()

    handle = engine.add_request(Request(prompt, None, GREEDY), cancel_after_ten_tokens)
    run_requests(engine)
    differing_token = (reply[10 - max(stop_length, 1)].id + 1) % VOCAB_SIZE
    second_request = Request(prompt + get_token_ids(reply)[: 10 - stop_length] + [differing_token, 5], 6, GREEDY)
    (events,) = run_requests(engine, second_request)
    assert get_token_ids(events) == load_reference(tmp_path, mixer).generate_tokens(second_request)
    cached_count = events[-1].cached_token_count
    assert cached_count == (length + 9 if not stop_length else length + 7 if mixer == "attention" else length - 8)
    assert engine.prefilled_token_count == length + len(second_request.prompt_token_ids) - cached_count


def test_concurrently_prefilled_prompts_all_hit_the_prefix_cache(tmp_path):
    engine = configure_engine(load_model(tmp_path), 3)
    requests = [Request(create_prompt(64) + create_prompt(70, seed), 2, GREEDY) for seed in (1, 2, 3)]
    run_requests(engine, *requests)
    assert [events[-1].cached_token_count for events in run_requests(engine, *requests)] == [133] * 3


def test_reports_length_and_stop_finish_reasons(tmp_path):
    prompt = create_prompt(12)
    expected = load_reference(tmp_path).generate_tokens(Request(prompt, 5, GREEDY))
    unlimited_events, empty_events, stopped_events, full_prompt_events = run_requests(
        configure_engine(load_model(tmp_path, context=16), 2, enable_prefix_caching=False),
        Request(prompt, None, GREEDY),
        Request(prompt, 0),
        Request(prompt, 9, GREEDY, stop_token_ids={expected[2]}),
        Request(create_prompt(16)),
    )
    assert (get_token_ids(unlimited_events), unlimited_events[-1]) == (expected, FinishedEvent("length", 0))
    assert empty_events == [FinishedEvent("length", 0)]
    assert (get_token_ids(stopped_events), stopped_events[-1].reason) == (
        expected[: expected.index(expected[2]) + 1],
        "stop",
    )
    assert len(get_token_ids(full_prompt_events)) == 1


class IncreasingOddGrammar:
    """Allows the odd tokens above the last one, and always token 63."""

    last_token, is_active = -1, True

    def copy(self):
        return copy.copy(self)

    def compute_token_bitmask(self):
        token_ids = np.arange(64)
        is_allowed = (token_ids > self.last_token) & (token_ids % 2 == 1) | (token_ids == 63)
        return np.packbits(is_allowed, bitorder="little").view(np.int32)

    def accept_token(self, token):
        self.last_token = token


@pytest.mark.parametrize("device_name", ["numpy", "device"])
def test_penalties_biases_grammars_and_logprobs_match_reference(request, tmp_path, device_name):
    reference, prompt = load_reference(tmp_path), create_prompt(5)
    base_request = Request(prompt, 6, GREEDY)
    engine_requests = [
        replace(base_request, presence_penalty=-1, frequency_penalty=0.4, logit_bias={3: 6, 69: -100}, logprobs=20),
        replace(base_request, grammar=IncreasingOddGrammar(), logprobs=0),
        base_request,
        replace(base_request, sampling_params=GREEDY.override(repeat_penalty=0.5), logit_bias={3: 1}),
    ]
    model = load_model(tmp_path, device="numpy" if device_name == "numpy" else request.getfixturevalue(device_name))
    all_events = run_requests(configure_engine(model, 4), *engine_requests)
    for engine_request, events in zip(engine_requests, all_events, strict=True):
        grammar, token_ids = IncreasingOddGrammar(), get_token_ids(events)
        assert len(token_ids) == 6
        for index, logits in enumerate(reference.compute_logits(prompt + token_ids)[4:-1]):
            event, biased_logits, logprobs = events[index], logits.copy(), logits - np.log(np.exp(logits).sum())
            seen_ids, penalty = prompt + token_ids[:index], engine_request.sampling_params.repeat_penalty
            biased_logits[seen_ids] = np.where(logits < 0, logits * penalty, logits / penalty)[seen_ids]
            for token_id, count in Counter(token_ids[:index]).items():
                biased_logits[token_id] -= engine_request.presence_penalty + engine_request.frequency_penalty * count
            biased_logits[list(engine_request.logit_bias)] += np.float32(list(engine_request.logit_bias.values()))
            if engine_request.grammar:
                bitmask = grammar.compute_token_bitmask().view(np.uint8)
                biased_logits[np.unpackbits(bitmask, count=VOCAB_SIZE, bitorder="little") == 0] = -np.inf
                grammar.accept_token(event.id)
            assert event.id == biased_logits.argmax()
            has_logprobs = engine_request.logprobs is not None
            assert event.logprob == (pytest.approx(logprobs[event.id], abs=1e-3) if has_logprobs else None)
            expected_top = -np.sort(-logprobs)[: engine_request.logprobs or 0]
            assert [logprob for _, logprob in event.top_logprobs] == pytest.approx(expected_top, abs=1e-3)
            for token_id, logprob in event.top_logprobs:
                assert logprob == pytest.approx(logprobs[token_id], abs=1e-3)


class LateGrammar(IncreasingOddGrammar):
    """Constrains only the tokens after the ninth, and up to the twelfth."""

    token_count = 0
    is_active = property(lambda self: 9 <= self.token_count < 12)

    def accept_token(self, token):
        self.token_count += 1


def test_tokens_queued_past_the_activation_of_a_grammar_are_discarded(tmp_path, mixer):
    reference, request = load_reference(tmp_path, mixer), Request(create_prompt(5), 16, GREEDY)
    engine = configure_engine(load_model(tmp_path, mixer), 2)
    events, other_events = run_requests(engine, replace(request, grammar=LateGrammar()), request)
    logits = reference.compute_logits(request.prompt_token_ids + get_token_ids(events))[4:-1]
    logits[9:12, 0::2] = logits[9:12, 64:] = -np.inf
    assert get_token_ids(events) == logits.argmax(axis=1).tolist() != get_token_ids(other_events)
    assert get_token_ids(other_events) == reference.generate_tokens(request)


@pytest.mark.parametrize(("prompt_length", "max_tokens"), [(1, 0), (2, 1), (20, 0), (20, 3)])
def test_prompt_logprobs_precede_the_tokens(tmp_path, prompt_length, max_tokens):
    reference, prompt = load_reference(tmp_path), create_prompt(prompt_length)
    engine, plain_request = configure_engine(load_model(tmp_path), 2), Request(prompt, 2, GREEDY)
    run_requests(engine, plain_request)
    request = Request(prompt, max_tokens, GREEDY, logprobs=2, prompt_logprobs=True, max_chunk_size=8)
    (prompt_event, *events), _ = run_requests(engine, request, plain_request)
    assert get_token_ids(events) == reference.generate_tokens(request)
    assert [event.id for event in prompt_event.tokens] == prompt[1:]
    for event, logits in zip(prompt_event.tokens, reference.compute_logits(prompt), strict=False):
        logprobs = logits - np.log(np.exp(logits).sum())
        assert event.logprob == pytest.approx(logprobs[event.id], abs=1e-3)
        assert [logprob for _, logprob in event.top_logprobs] == pytest.approx(np.sort(logprobs)[:-3:-1], abs=1e-3)


def test_grammar_error_fails_only_its_request(tmp_path):
    class FailingGrammar(IncreasingOddGrammar):
        def accept_token(self, token):
            raise UserError("the token is rejected")

    request, engine = Request(create_prompt(3), 4, GREEDY), configure_engine(load_model(tmp_path), 2)
    failed_events, valid_events = run_requests(engine, replace(request, grammar=FailingGrammar()), request)
    assert (type(failed_events[-1]), get_token_ids(valid_events)) == (
        FailedEvent,
        load_reference(tmp_path).generate_tokens(request),
    )


def test_lost_device_fails_every_request_and_ends_the_loop(tmp_path, monkeypatch):
    def raise_device_error(*_):
        raise DeviceError("the device was lost")

    engine, events = configure_engine(load_model(tmp_path)), []
    monkeypatch.setattr(ReferenceExecutable, "submit", raise_device_error)
    for _ in range(3):
        engine.add_request(Request([1]), events.append)
    (thread := threading.Thread(target=engine.run_loop)).start()
    thread.join(20)
    assert [str(event.error) for event in events] == ["the device was lost"] * 3
    assert (thread.is_alive(), engine.allocated_page_and_slot_count) == (False, 0)
    with pytest.raises(DeviceError):
        engine.add_request(Request([1]), events.append)


@pytest.mark.parametrize(
    ("invalid_request", "message"),
    [
        (Request([]), "empty"),
        (Request([70]), "out of range"),
        (Request([1] * 257), "257 tokens.* 256"),
        (Request([1], logit_bias={70: 1}), "70"),
    ],
)
def test_rejects_invalid_requests(tmp_path, invalid_request, message):
    with pytest.raises(UserError, match=message):
        load_model(tmp_path).engine.add_request(invalid_request, print)


def create_batch_invariant_request(prompt_length, max_tokens, seed):
    return Request(create_prompt(prompt_length, seed), max_tokens, SamplingParams(), seed, is_batch_invariant=True)


def test_alternating_generations_that_exceed_the_cache_are_recomputed_once(tmp_path, mixer):
    requests = [create_batch_invariant_request(50, 40, seed) for seed in range(3)]
    engine = load_model(tmp_path, mixer, context=128).engine
    streams = [stream_token_ids(engine, request) for request in requests]
    actual = np.transpose(list(zip(*streams, strict=True))).tolist()
    assert actual == list(map(load_reference(tmp_path, mixer).generate_tokens, requests))
    assert 3 * 50 < engine.prefilled_token_count <= 3 * 3 * 50


def test_paused_request_is_not_scheduled_while_another_has_priority(tmp_path, mixer):
    engine, events = load_model(tmp_path, mixer, context=64).engine, []
    handle = engine.add_request(create_batch_invariant_request(5, 50, 0), events.append)
    engine.step(handle)
    assert len(list(stream_token_ids(engine, create_batch_invariant_request(5, 9, 1)))) == 9
    assert len(events) == 1


@pytest.mark.parametrize("interrupted_submission", range(3))
def test_keyboard_interrupt_cancels_only_the_active_generation(tmp_path, mixer, monkeypatch, interrupted_submission):
    engine, request = load_model(tmp_path, mixer).engine, create_batch_invariant_request(5, 12, 0)
    paused_stream = stream_token_ids(engine, request)
    token_ids = [next(paused_stream), next(paused_stream)]
    submit, countdown = ReferenceExecutable.submit, iter(range(interrupted_submission, -99, -1))

    def submit_step_or_interrupt(*args):
        if next(countdown) == 0:
            raise KeyboardInterrupt
        return submit(*args)

    monkeypatch.setattr(ReferenceExecutable, "submit", submit_step_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(stream_token_ids(engine, create_batch_invariant_request(7, 12, 1)))
    assert token_ids + list(paused_stream) == load_reference(tmp_path, mixer).generate_tokens(request)


def test_paused_generation_resumes_after_context_growth(tmp_path, mixer, monkeypatch):
    monkeypatch.setattr(sizing, "UNSTATED_INITIAL_CONTEXT", 64)
    engine, request = load_model(tmp_path, mixer, context=None).engine, create_batch_invariant_request(5, 12, 0)
    paused_stream = stream_token_ids(engine, request)
    token_ids = [next(paused_stream), next(paused_stream)]
    assert len(list(stream_token_ids(engine, create_batch_invariant_request(70, 3, 1)))) == 3
    assert engine.runner.sizing.graph_context_length == 128
    assert token_ids + list(paused_stream) == load_reference(tmp_path, mixer).generate_tokens(request)
