"""Drafts never change the output, and are verified only when that is faster."""

import random
import string
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import gpuplan
from benchmarks.support import synthetic_vocabulary
from benchmarks.synthetic import MODEL_SHAPES, write_synthetic_model
from gpuplan.diagnostics import bench
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.engine.request import Request
from gpuplan.engine.speculative import verification_plans
from gpuplan.engine.speculative.suffix_matching import SuffixProposer
from gpuplan.tasks.generation import stream_token_ids
from specs.ir.sampling import SamplingParams
from specs.support.errors import UserError
from tests.gpuplan.engine.test_core import IncreasingOddGrammar, LateGrammar
from tests.support.engine_models import GREEDY, MIXERS, SPEC, VOCAB_SIZE, create_prompt, load_model, load_reference
from tests.support.generation import ReferenceModel, configure_engine, generate_tokens, get_token_ids, run_requests

# Token i is followed by token i + 1, modulo the period.
SUCCESSOR_SPEC = """spec: 1
inputs: {tokens: "i32[T]"}
graph:
  ids: arange(300)
  logits: where((ids[tokens][:, None] + 1) % PERIOD == ids, 50.0, 0.0)
outputs: [logits]
"""


def load_successor_model(directory, period, device="numpy", context=512, **options):
    (path := directory / "successor.yaml").write_text(SUCCESSOR_SPEC.replace("PERIOD", str(period)))
    return gpuplan.load(path, device=device, context=context, **options)


def patch_draft_proposer(monkeypatch, texts, acceptance=(0.9, 0.8, 0.7, 0.6, 0.5)):
    """Draft the continuation of one of `texts`, in which a fifth of the tokens are wrong."""

    def propose_drafts(_, draft_lengths):
        drafts = {}
        for sequence, draft_length in draft_lengths.items():
            length = len(sequence.token_ids)
            text = next(text for text in texts if text[:length] == sequence.token_ids)
            rng = random.Random(length)
            draft = [token_id if rng.random() < 0.8 else rng.randrange(VOCAB_SIZE) for token_id in text[length:]]
            drafts[sequence] = draft[:draft_length]
        return drafts

    monkeypatch.setattr(SuffixProposer, "estimate_acceptance", lambda *_: list(acceptance))
    monkeypatch.setattr(SuffixProposer, "propose_drafts", propose_drafts)


def record_steps(monkeypatch):
    """Return a list that receives the plan key and the chunks of each step, by submission."""
    submissions, submit_forward = [], ModelRunner.submit_forward

    def record_submission(runner, plan, steps, *args):
        submissions.append([(plan.key, [chunk[:2] for chunk in chunks]) for chunks in steps])
        return submit_forward(runner, plan, steps, *args)

    monkeypatch.setattr(ModelRunner, "submit_forward", record_submission)
    return submissions


def create_requests():
    """Return requests that cross a page boundary, and between them use every feature of both samplers."""
    base_request = Request([], 24, SamplingParams(1.5), 3)
    features = [
        {"sampling_params": GREEDY},
        {"max_tokens": 17},
        {"stop_token_ids": range(4)},
        {"frequency_penalty": 0.7, "sampling_params": SamplingParams(1.5, repeat_penalty=1.5), "logit_bias": {3: 2}},
        {"grammar": IncreasingOddGrammar(), "logprobs": 2},
        {"grammar": LateGrammar()},
    ]
    return [
        replace(base_request, prompt_token_ids=create_prompt(55, seed), **fields)
        for seed, fields in enumerate(features)
    ]


@pytest.mark.parametrize("max_sequence_count", [1, 3])
def test_drafts_do_not_change_the_output(tmp_path, mixer, monkeypatch, max_sequence_count):
    model, requests = load_model(tmp_path, mixer, context=128), create_requests()
    expected = run_requests(configure_engine(model, enable_speculation=False), *create_requests())
    texts = [
        request.prompt_token_ids + get_token_ids(events) for request, events in zip(requests, expected, strict=True)
    ]
    patch_draft_proposer(monkeypatch, texts)
    engine = configure_engine(model, max_sequence_count, cache_tokens=320)
    actual = run_requests(engine, *requests)
    assert list(map(get_token_ids, actual)) == list(map(get_token_ids, expected))
    logprobs, expected_logprobs = ([event.logprob for event in events[4][:-1]] for events in (actual, expected))
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    assert all(0 < events[-1].accepted_token_count <= events[-1].drafted_token_count for events in actual)
    assert sum(events[-1].drafted_token_count - events[-1].accepted_token_count for events in actual) > 5

    # The prefix cache holds no rejected token.
    next_request = Request([*texts[0], 7], 4, GREEDY)
    texts.append(next_request.prompt_token_ids + load_reference(tmp_path, mixer).generate_tokens(next_request))
    run_requests(engine, requests[0])
    (events,) = run_requests(engine, next_request)
    assert (get_token_ids(events), events[-1].cached_token_count) == (texts[-1][-4:], len(texts[0]) - 1)


@pytest.mark.slow
def test_verification_matches_the_reference_on_the_device(tmp_path, device, monkeypatch):
    requests = [Request(create_prompt(3, seed), 14, SamplingParams(seed), seed) for seed in range(2)]
    expected = list(map(load_reference(tmp_path, "hybrid").generate_tokens, requests))
    patch_draft_proposer(monkeypatch, [request.prompt_token_ids + expected[request.seed] for request in requests])
    monkeypatch.setattr(verification_plans, "list_verification_sizes", lambda count, _: [6] * (count == 2))
    all_events = run_requests(configure_engine(load_model(tmp_path, "hybrid", device), 2), *requests)
    assert list(map(get_token_ids, all_events)) == expected
    assert all(events[-1].accepted_token_count > 0 for events in all_events)


def test_interleaving_and_preemption_do_not_change_the_steps_of_a_batch_invariant_request(tmp_path, monkeypatch):
    requests = [Request([*range(start, start + 40), start], 70, GREEDY, is_batch_invariant=True) for start in (0, 100)]
    model, submissions = load_successor_model(tmp_path, 300, context=128), record_steps(monkeypatch)
    configure_engine(model, enable_prefix_caching=False, cache_tokens=128)
    monkeypatch.setattr(verification_plans, "list_verification_sizes", lambda *_: [4])
    for request in requests:  # compiles the verification plan
        generate_tokens(model, request)

    def list_distinct_steps():
        steps = {(key, *chunks[0][:1]) for submission in submissions for key, chunks in submission}
        submissions.clear()
        return steps

    submissions.clear()
    expected = [generate_tokens(model, request) for request in requests]
    expected_steps = list_distinct_steps()
    streams = [stream_token_ids(model.engine, request) for request in requests]
    assert np.transpose(list(zip(*streams, strict=True))).tolist() == expected
    assert list_distinct_steps() == expected_steps
    assert model.engine.preemption_count > 0
    assert any(key.is_verification for key, _ in expected_steps)


@pytest.mark.slow
def test_unaccepted_drafts_keep_multi_step_submission(tmp_path, device, monkeypatch):
    """Every generated token occurs in the prompt, followed by a wrong one."""
    request, submissions = Request([*range(150, 0, -1), 0], 100, GREEDY), record_steps(monkeypatch)
    monkeypatch.setattr(verification_plans, "MIN_MISSED_STEPS", 4)
    submission_counts = []
    for speculate in ("off", "auto"):
        submissions.clear()
        run_requests(configure_engine(load_successor_model(tmp_path, 300, device, speculate=speculate)), request)
        submission_counts.append(len(submissions))
    assert submission_counts[1] <= submission_counts[0] + 2
    assert sum(map(len, submissions)) == 100
    assert [len(submission) for submission in submissions[-4:-1]] == [8] * 3


@pytest.mark.slow
def test_verification_plans_are_compiled_in_the_background(tmp_path, device, monkeypatch):
    model, request = load_successor_model(tmp_path, 10, device), Request([0], 60, GREEDY)
    engine, selector = configure_engine(model, require_ideal_plans=False), model.runner.plan_selector
    monkeypatch.setattr(verification_plans, "list_verification_sizes", lambda *_: [4])
    jobs = []
    with monkeypatch.context() as context:
        context.setattr(selector, "_submit_job", lambda key: (jobs.append(key), selector._pending_keys.add(key)))
        assert run_requests(engine, request)[0][-1].drafted_token_count == 0
    assert [key.is_verification for key in jobs] == [True]
    selector._submit_job(jobs[0])
    engine.wait_for_background_plans()
    (events,) = run_requests(engine, request)
    assert get_token_ids(events) == [index % 10 for index in range(1, 61)]
    assert events[-1].accepted_token_count == events[-1].drafted_token_count > 15


def test_drafts_never_use_another_request(tmp_path):
    engine = configure_engine(load_successor_model(tmp_path, 300), 2)
    repeating_events, new_events = run_requests(engine, Request([*range(60), 0], 50, GREEDY), Request([0], 50, GREEDY))
    assert repeating_events[-1].accepted_token_count > 25
    assert new_events[-1].drafted_token_count == 0


def test_bench_drafts_only_in_its_own_row(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "WARM_UP_SECONDS", 0)
    submissions, has_drafts = record_steps(monkeypatch), {}
    for row in bench.run_benchmark(load_successor_model(tmp_path, 5).engine, 0, 30, 0, 1, 1, speculate=True):
        has_drafts[row["test"]] = any(key.is_verification for submission in submissions for key, _ in submission)
    assert has_drafts == {"tg30": False, "sg30": True}


def test_draft_model_must_have_the_same_vocabulary(get_model_file, tmp_path):
    path = get_model_file("tiny", "q8_0", sparse=True)
    (other_path := tmp_path / "other.gguf").write_bytes(path.read_bytes())
    gpuplan.load(path, device="numpy", draft=other_path)
    with mock.patch.object(synthetic_vocabulary, "ascii_lowercase", string.ascii_uppercase):
        write_synthetic_model(other_path, MODEL_SHAPES["tiny"], "q8_0", sparse=True)
    with pytest.raises(UserError, match="another vocabulary"):
        gpuplan.load(path, device="numpy", draft=other_path)


def test_model_with_a_run_time_check_gets_no_drafts(tmp_path):
    (path := tmp_path / "checked.yaml").write_text(
        SUCCESSOR_SPEC.replace("PERIOD", "10").replace("ids[tokens]", "(ids[2 * tokens] // 2)")
    )
    (events,) = run_requests(configure_engine(gpuplan.load(path, device="numpy")), Request([0], 40, GREEDY))
    assert (len(set(get_token_ids(events))), events[-1].drafted_token_count) == (10, 0)


@pytest.mark.slow(except_ids="3-hybrid")
@pytest.mark.parametrize("draft_mixer", MIXERS)
@pytest.mark.parametrize("max_sequence_count", [1, 3])
def test_draft_model_keeps_its_caches_consistent(tmp_path, draft_mixer, max_sequence_count):
    """The draft model equals the model, except that it never drafts a multiple of 8."""
    path, draft_path = tmp_path / "model.yaml", tmp_path / "draft.yaml"
    path.write_text(spec := SPEC.replace("MIXER", MIXERS[draft_mixer]))
    draft_path.write_text(spec.replace("* 5)", f"* 5) - 99 * (arange({VOCAB_SIZE}) % 8 == 0)"))
    model = gpuplan.load(path, device="numpy", precision="exact", context=128, draft=draft_path)
    requests = [Request(create_prompt(50 + seed, seed), 30, GREEDY) for seed in range(4)]
    drafts, propose_drafts = [], model.engine._speculator._draft_model.propose_drafts

    def record_drafts(draft_lengths):
        proposed_drafts = propose_drafts(draft_lengths)
        drafts.extend((list(sequence.token_ids), list(draft)) for sequence, draft in proposed_drafts.items())
        return proposed_drafts

    model.engine._speculator._draft_model.propose_drafts = record_drafts
    all_events = run_requests(configure_engine(model, max_sequence_count), *requests)
    assert list(map(get_token_ids, all_events)) == list(
        map(load_reference(tmp_path, draft_mixer).generate_tokens, requests)
    )
    assert sum(events[-1].accepted_token_count for events in all_events) > 40
    reference = ReferenceModel(gpuplan.load(draft_path, device="numpy", precision="exact", context=128))
    for token_ids, draft in drafts[::3]:
        assert draft == reference.compute_logits(token_ids + draft)[len(token_ids) - 1 : -1].argmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "on"}, "auto or off"),
        ({"speculate": "off", "draft": "successor.yaml"}, "--speculate off"),
        ({"memory_limit": "1GB", "draft": "successor.yaml"}, "--memory-limit"),
    ],
)
def test_rejects_invalid_options(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        load_successor_model(tmp_path, 10, **options)
