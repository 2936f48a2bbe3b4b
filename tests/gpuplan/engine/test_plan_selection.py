"""Requests run on fallback plans, while the ideal ones are planned and compiled in the background."""

import subprocess
import sys
import threading
from dataclasses import replace

import pytest

import gpuplan
from gpuplan.engine import plan_policy
from gpuplan.engine.cache import sizing
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.engine.plans import background
from gpuplan.engine.plans.background import BackgroundCompiler
from gpuplan.engine.request import Request
from gpuplan.runtime import executable_cache
from gpuplan.runtime.pipeline_parallel import PipelineParallelCache
from planner.partitioning.pipeline_parallel import Placement, PlacementDecision
from specs.ir.sampling import SamplingParams
from tests.support.engine_models import GREEDY, create_prompt, load_model, load_reference
from tests.support.generation import ReferenceModel, configure_engine, generate_tokens, get_token_ids, run_requests


@pytest.fixture
def foreground_compilations(monkeypatch, device):
    """Return a list that receives the planner calls and pipeline compilations outside the background compiler."""
    recorded_calls = []

    def record_calls(owner, function_name):
        function = getattr(owner, function_name)

        def record_call(*args, **kwargs):
            if threading.current_thread().name != "background compiler":
                recorded_calls.append(function_name)
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, function_name, record_call)

    record_calls(executable_cache, "load_or_compile_plan")
    record_calls(device.gpu.device, "create_compute_pipeline")
    return recorded_calls


@pytest.fixture
def background_jobs(monkeypatch):
    """Return a list that receives the jobs for the background compiler, which never runs them."""
    jobs = []
    monkeypatch.setattr(BackgroundCompiler, "submit_job", lambda _, job: jobs.append(job))
    return jobs


@pytest.fixture
def submitted_keys(monkeypatch):
    """Return a list that receives the plan key of each submission."""
    keys, submit_forward = [], ModelRunner.submit_forward

    def record_key(runner, plan, *args):
        keys.append(plan.key)
        return submit_forward(runner, plan, *args)

    monkeypatch.setattr(ModelRunner, "submit_forward", record_key)
    return keys


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(sizing, "PREFILL_CHUNK_SIZE", 128)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mixer", "memory_limit"), [("attention", None), ("hybrid", None), ("attention_and_window", "1GB")]
)
def test_new_prompt_and_kv_lengths_cause_no_compilation_stall(
    tmp_path, mixer, memory_limit, device, foreground_compilations, background_jobs, monkeypatch
):
    """The KV cache grows, and greedy requests pass the position at which a first request changes plans."""
    monkeypatch.setattr(sizing, "DEFAULT_CACHE_TOKENS", 128)
    monkeypatch.setattr(plan_policy, "PRECOMPILED_DECODE_TOKENS", 4)
    model = load_model(tmp_path, mixer, device, context=None, memory_limit=memory_limit)
    reference = load_reference(tmp_path, mixer, 512)
    for length in (5, 100):
        generate_tokens(model, Request(create_prompt(length), 2, GREEDY))
    assert "load_or_compile_plan" in foreground_compilations
    foreground_compilations.clear()
    for length in (1, 2, 9, 17, 40, 129, 250, 400):
        request = Request(create_prompt(length, length), 10, GREEDY, is_batch_invariant=True, is_reproducible=True)
        assert generate_tokens(model, request) == reference.generate_tokens(request)
        model.executable_cache._entries.clear()  # as a memory limit evicts them
    assert not foreground_compilations
    assert 0 < len(background_jobs) == len({job.key for job in background_jobs})


@pytest.mark.slow
def test_new_batch_sizes_and_sampler_features_cause_no_stall_after_warm_up(
    tmp_path, device, foreground_compilations, background_jobs
):
    engine = configure_engine(load_model(tmp_path, device=device, context=512), 6, require_ideal_plans=False)
    engine.warm_up(for_server=True)
    foreground_compilations.clear()
    requests = [Request(create_prompt(3 + 60 * seed, seed), 4 + 2 * seed, GREEDY) for seed in range(6)]
    reference, penalty = load_reference(tmp_path, context=512), {"sampling_params": GREEDY.override(repeat_penalty=0.5)}
    expected = list(map(reference.generate_tokens, requests))
    for request_count, features in [(6, {}), (1, {"logprobs": 1}), (3, {"logit_bias": {0: 0}}), (2, penalty)]:
        first_request = replace(requests[0], **features)
        all_events = run_requests(engine, first_request, *requests[1:request_count])
        expected[0] = reference.generate_tokens(first_request)
        assert list(map(get_token_ids, all_events)) == expected[:request_count]
    assert not foreground_compilations


def test_prompt_on_a_small_fallback_requests_only_its_own_plan(tmp_path, device, background_jobs):
    model = load_model(tmp_path, device=device)
    for length in (8, 100):
        generate_tokens(model, Request(create_prompt(length, length), 1))
    assert [job.key.batch.token_count for job in background_jobs] == [128]


def test_batch_is_split_over_single_sequence_plans(tmp_path, mixer, device, foreground_compilations, background_jobs):
    engine = configure_engine(load_model(tmp_path, mixer, device), 3, False, require_ideal_plans=False)
    run_requests(engine, Request(create_prompt(16), 2, GREEDY))
    foreground_compilations.clear()
    requests = [Request(create_prompt(20 + seed, seed), 5, SamplingParams(), seed) for seed in range(3)]
    expected = list(map(load_reference(tmp_path, mixer).generate_tokens, requests))
    assert (list(map(get_token_ids, run_requests(engine, *requests))), foreground_compilations) == (expected, [])


@pytest.mark.slow
def test_background_plan_replaces_the_fallback_except_for_a_pinned_prompt(
    get_model_file, device, foreground_compilations, submitted_keys
):
    model = gpuplan.load(get_model_file("tiny", "f16"), device=device, precision="exact", context=64)
    request = Request(list(range(1, 15)), 1, GREEDY, is_batch_invariant=True)
    expected = ReferenceModel(model).generate_tokens(request)
    generate_tokens(model, Request([1, 2, 3], 1))
    foreground_compilations.clear()
    for is_reproducible, row_counts in [(True, [8, 8]), (False, [16]), (True, [8, 8])]:
        submitted_keys.clear()
        assert generate_tokens(model, replace(request, is_reproducible=is_reproducible)) == expected
        assert [key.batch.token_count for key in submitted_keys] == row_counts
        model.engine.wait_for_background_plans()
    assert not foreground_compilations


@pytest.mark.slow
def test_split_model_uses_fallbacks_and_background_plans(
    tmp_path, device, minimal_device, foreground_compilations, monkeypatch
):
    monkeypatch.setattr(sizing, "DEFAULT_CACHE_TOKENS", 64)
    decision = PlacementDecision(Placement((1, 0), ("heads",), 0), None)
    monkeypatch.setattr(PipelineParallelCache, "choose_placement", lambda *_: decision)
    model = load_model(tmp_path, device=[device, minimal_device], context=None, speculate="off")
    generate_tokens(model, Request([1, 2], 1))
    foreground_compilations.clear()
    request = Request(create_prompt(80), 2, GREEDY, max_chunk_size=16)
    for _ in range(2):
        assert generate_tokens(model, request) == load_reference(tmp_path).generate_tokens(request)
        model.engine.wait_for_background_plans()
    assert ({key.batch.token_count for key in model.runner.plan_selector.compiled_plans}, foreground_compilations) == (
        {1, 8, 16},
        [],
    )


def test_reproducible_request_switches_plans_at_a_fixed_position(tmp_path, device, monkeypatch, background_jobs):
    monkeypatch.setattr(plan_policy, "PRECOMPILED_DECODE_TOKENS", 30)
    model, kv_lengths, submit_forward = load_model(tmp_path, device=device, context=512), [], ModelRunner.submit_forward
    configure_engine(model, 1, False, require_ideal_plans=False, fix_pinned_plans=True)
    generate_tokens(model, Request(create_prompt(100), 2))

    def record_kv_lengths(runner, plan, steps, *args):
        kv_lengths.extend([plan.key.kv_length] * len(steps) * plan.key.is_decode)
        return submit_forward(runner, plan, steps, *args)

    monkeypatch.setattr(ModelRunner, "submit_forward", record_kv_lengths)
    generate_tokens(model, Request(create_prompt(250), 41, is_batch_invariant=True, is_reproducible=True))
    assert kv_lengths == [64] * 30 + [512] * 10
    assert [job.key.kv_length for job in background_jobs if job.key.is_decode] == [512]


def test_repeated_prompt_switches_plans_at_the_same_position(tmp_path, device, monkeypatch, background_jobs):
    model, kv_lengths, submit_forward = load_model(tmp_path, device=device, context=512), [], ModelRunner.submit_forward
    generate_tokens(model, Request(create_prompt(100), 2))

    def record_kv_lengths(runner, plan, steps, *args):
        kv_lengths.extend([plan.key.kv_length] * len(steps) * plan.key.is_decode)
        if len(kv_lengths) >= 20:  # as if the worker finished now
            runner.plan_selector.get_or_compile(runner.get_ideal_plan_key(1, 1, plan.key.output, 300))
        return submit_forward(runner, plan, steps, *args)

    monkeypatch.setattr(ModelRunner, "submit_forward", record_kv_lengths)
    for _ in range(2):
        generate_tokens(model, Request(create_prompt(300), 41, is_batch_invariant=True, is_reproducible=True))
    assert kv_lengths[:40] == kv_lengths[40:] and (kv_lengths[19], kv_lengths[39]) == (64, 512)


def test_pinned_prompt_leaves_a_small_fallback_during_its_prefill(tmp_path, device, monkeypatch, background_jobs):
    model, step_sizes, submit_forward = load_model(tmp_path, device=device, context=512), [], ModelRunner.submit_forward
    generate_tokens(model, Request(create_prompt(8), 1))

    def record_step_size(runner, plan, *args):
        step_sizes.append(plan.key.batch.token_count)
        if len(step_sizes) == 3:  # as if the worker finished now
            runner.plan_selector.get_or_compile(background_jobs[0].key)
        return submit_forward(runner, plan, *args)

    monkeypatch.setattr(ModelRunner, "submit_forward", record_step_size)
    for _ in range(2):
        generate_tokens(model, Request(create_prompt(280, 1), 1, is_batch_invariant=True, is_reproducible=True))
    assert step_sizes == [8, 8, 8, 128, 128] * 2


def test_engine_compiles_in_process_if_the_worker_fails(tmp_path, device, monkeypatch, submitted_keys):
    monkeypatch.setattr(background, "WORKER_SCRIPT", "raise SystemExit(1)")
    model = load_model(tmp_path, device=device)
    for length in (8, 16, 16):
        generate_tokens(model, Request(create_prompt(length), 1))
        model.engine.wait_for_background_plans()
    assert [key.batch.token_count for key in submitted_keys] == [8, 8, 8, 16]


EXITING_SCRIPT = """
import atexit, time, types
processes = []
atexit.register(lambda: print([process.poll() is not None for process in processes]))
from gpuplan.engine.plans import background
background.WORKER_SCRIPT = "import time; time.sleep(600)"
background.MAX_CONCURRENCY = 2
compiler = background.BackgroundCompiler(None)
for _ in range(3):
    compiler.submit_job(types.SimpleNamespace(key=None))
while not all(compiler._workers.values()):
    time.sleep(0.01)
processes += compiler._workers.values()
"""


def test_exit_kills_the_planning_workers():
    process = subprocess.run([sys.executable, "-c", EXITING_SCRIPT], capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stdout, process.stderr) == (0, "[True, True]\n", "")
