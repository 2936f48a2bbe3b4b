"""A step that cannot be planned or allocated fails only the requests that need it."""

from dataclasses import replace

import pytest

import gpuplan
from executors.reference.interpreter import ReferenceExecutable
from gpuplan.engine.request import FailedEvent, Request
from gpuplan.engine.sampling.sampler import SamplerConfig
from planner.plan.errors import BufferTooLargeError
from specs.support.errors import DeviceError, OutOfMemoryError
from tests.support.engine_models import GREEDY, create_prompt, inject_planning_error, load_model, load_reference
from tests.support.generation import configure_engine, get_token_ids, run_requests

ERRORS = [BufferTooLargeError("too large", 2), OutOfMemoryError("out of memory"), KeyError("a planner bug")]


def create_engine(directory, mixer="attention", context=256):
    return configure_engine(load_model(directory, mixer, context=context), 4)


@pytest.mark.parametrize("error", ERRORS)
def test_sampling_plan_error_fails_only_requests_that_need_the_plan(tmp_path, monkeypatch, error):
    base_request, engine = Request(create_prompt(5), 6, GREEDY), create_engine(tmp_path)
    logprobs_request = replace(base_request, logit_bias={3: 100}, logprobs=1)
    with monkeypatch.context() as patch:
        inject_planning_error(patch, error, lambda key, _: isinstance(key, SamplerConfig) and key.has_logprobs)
        events = run_requests(
            engine, base_request, logprobs_request, replace(base_request, logit_bias={3: 0}), logprobs_request
        )
    assert events[1] == events[3] == [FailedEvent(error)]
    assert (
        get_token_ids(events[0]) == get_token_ids(events[2]) == load_reference(tmp_path).generate_tokens(base_request)
    )
    assert get_token_ids(run_requests(engine, logprobs_request)[0]) == [3] * 6


def test_steps_are_split_until_they_can_be_planned(tmp_path, monkeypatch, mixer):
    def should_fail(key, _):
        return not isinstance(key, SamplerConfig) and (key[0].token_count > 16 or key[0].sequence_count > 2)

    requests = [Request(create_prompt(40, seed), 12, GREEDY, logprobs=seed % 2 or None) for seed in range(4)]
    requests[0] = replace(requests[0], presence_penalty=1)
    expected = list(map(get_token_ids, run_requests(create_engine(tmp_path, mixer), *requests)))
    failed_keys = inject_planning_error(monkeypatch, ERRORS[0], should_fail)
    assert list(map(get_token_ids, run_requests(create_engine(tmp_path, mixer), *requests))) == expected
    assert 0 < len(failed_keys) < 12  # not planned again in every step


def test_decode_plan_error_fails_only_the_long_sequence(tmp_path, monkeypatch, mixer):
    short_request, long_request = Request(create_prompt(3), 12, GREEDY), Request(create_prompt(250), 12, GREEDY)
    reference, engine = load_reference(tmp_path, mixer, 512), create_engine(tmp_path, mixer, 512)
    inject_planning_error(monkeypatch, ERRORS[0], lambda _, kv_length: kv_length > 64)
    (events,) = run_requests(engine, long_request)
    assert (get_token_ids(events), events[-1]) == (reference.generate_tokens(long_request)[:7], FailedEvent(ERRORS[0]))
    assert get_token_ids(run_requests(engine, short_request)[0]) == reference.generate_tokens(short_request)


@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize("failing_submission", range(6))
def test_allocation_error_in_a_submission_leaves_the_cache_valid(tmp_path, monkeypatch, failing_submission, logprobs):
    request, engine = Request(create_prompt(70), 6, GREEDY, logprobs=logprobs), create_engine(tmp_path, "hybrid")
    expected = load_reference(tmp_path, "hybrid").generate_tokens(request)
    submit, countdown = ReferenceExecutable.submit, iter(range(failing_submission, -99, -1))

    def submit_step_or_fail(*args):
        if next(countdown) == 0:
            raise ERRORS[1]
        return submit(*args)

    monkeypatch.setattr(ReferenceExecutable, "submit", submit_step_or_fail)
    (events,) = run_requests(engine, request)
    assert get_token_ids(events) == expected[: len(events) - 1]
    assert get_token_ids(run_requests(engine, request)[0]) == expected


@pytest.mark.parametrize(("error", "isolate_step_errors"), [(DeviceError("lost"), True), (ERRORS[0], False)])
def test_lost_device_and_unisolated_errors_stop_the_engine(tmp_path, monkeypatch, error, isolate_step_errors):
    engine = configure_engine(load_model(tmp_path), 2, isolate_step_errors=isolate_step_errors)
    inject_planning_error(monkeypatch, error, lambda *_: True)
    assert run_requests(engine, Request([1]), Request([2])) == [[FailedEvent(error)]] * 2
    assert engine.failure is error


@pytest.mark.slow(except_ids="numpy")
@pytest.mark.parametrize("device_name", ["numpy", "device"])
def test_failed_runtime_check_fails_only_its_request(request, tmp_path, device_name):
    """Token t is followed by t + 1, and the gather's index is out of range from token 20 on."""
    path = tmp_path / "counter.yaml"
    path.write_text(
        "spec: 1\ninputs:\n  tokens: i32[T]\n  positions: i32[T]\ngraph:\n"
        "  following: (arange(40) + 1)[tokens * 2] // 2 + 1 + positions * 0\n"
        "  logits: -abs(arange(32) * 1.0 - following[:, None])\noutputs: [logits]\n"
    )
    device = "numpy" if device_name == "numpy" else request.getfixturevalue("device")
    engine = configure_engine(gpuplan.load(path, device=device, context=64), 2)
    valid_events, invalid_events = run_requests(engine, Request([1], 8, GREEDY), Request([17], 8, GREEDY))
    assert (get_token_ids(valid_events), valid_events[-1].reason) == (list(range(2, 10)), "length")
    assert get_token_ids(invalid_events) == [18, 19, 20][: len(invalid_events) - 1] and "index 40" in str(
        invalid_events[-1].error
    )
    assert (engine.failure, get_token_ids(run_requests(engine, Request([3], 2, GREEDY))[0])) == (None, [4, 5])
