"""Memory limits: weight offloading, context and chunk sizes, and the int8 KV cache."""

import gc
import pickle
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import wgpu

import gpuplan
from executors.reference import int8_cache
from executors.runtime.session import Session
from gpuplan.api.check_workloads import create_check_workload
from gpuplan.api.plan_check import check_plan
from gpuplan.engine import plan_policy
from gpuplan.engine.request import Request
from gpuplan.runtime import executable_cache
from gpuplan.tasks.generation import stream_token_ids
from specs.ir.opcodes import Op
from specs.support.errors import UserError
from tests.support.generation import configure_engine, generate_tokens, get_token_ids, run_requests

PROMPT = list(range(1, 41))
REQUEST = Request(PROMPT, 6, seed=1)


@pytest.fixture
def get_peak_bytes(device):
    """Return a function that returns the peak allocated device bytes since fixture setup."""
    gc.collect()
    initial_bytes = device.gpu.peak_bytes = device.gpu.allocated_bytes
    return lambda: device.gpu.peak_bytes - initial_bytes


@pytest.fixture(scope="module")
def model_path(get_model_file):
    return get_model_file("tiny", "f16")


@pytest.fixture(scope="module")
def expected_tokens(model_path, device):
    return generate_tokens(gpuplan.load(model_path, device=device, precision="exact", context=64), REQUEST)


@pytest.mark.slow
def test_weight_offloading_preserves_tokens_and_respects_memory_limit(
    model_path, device, get_peak_bytes, expected_tokens
):
    limit = model_path.stat().st_size // 2
    model = gpuplan.load(model_path, device=device, precision="exact", memory_limit=limit, context=64)
    assert generate_tokens(model, REQUEST) == expected_tokens
    assert get_token_ids(run_requests(configure_engine(model), REQUEST)[0]) == expected_tokens
    assert 0 < get_peak_bytes() <= limit
    assert model.runner.context_length == 64
    assert model.explain(analyze=True).as_dict()["memory"]["host"] > limit


@pytest.mark.slow
def test_weights_are_offloaded_for_a_long_request_without_replanning(
    model_path, device, get_peak_bytes, expected_tokens, monkeypatch
):
    model = gpuplan.load(model_path, device=device, precision="exact", memory_limit="9MB")
    assert generate_tokens(model, REQUEST) == expected_tokens
    monkeypatch.setattr(executable_cache, "load_or_compile_plan", None)
    monkeypatch.setattr(plan_policy, "PRECOMPILED_DECODE_TOKENS", 6)
    host_bytes = model.executable_cache.get_memory_usage()["host"]
    with pytest.raises(UserError, match="needs"):
        generate_tokens(model, replace(REQUEST, max_tokens=30_000))
    assert list(islice(stream_token_ids(model.engine, replace(REQUEST, max_tokens=3000)), 6)) == expected_tokens
    assert model.executable_cache.get_memory_usage()["host"] > host_bytes
    assert get_peak_bytes() <= 9e6


@pytest.mark.slow
def test_prefill_chunks_reuse_one_executable(model_path, device, monkeypatch):
    request, sessions, create_executable = Request([1, 2, 3] * 96, 1, max_chunk_size=32), [], Session.create_executable
    models = [gpuplan.load(model_path, device=device, precision="exact", memory_limit=limit) for limit in (None, "1GB")]
    engines = [configure_engine(model) for model in models]
    monkeypatch.setattr(
        Session, "create_executable", lambda session, plan: sessions.append(session) or create_executable(session, plan)
    )
    assert run_requests(engines[0], request) == run_requests(engines[1], request)
    assert [sessions.count(model.executable_cache.session) for model in models] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "min_reserved_bytes"), [(10**9, 128 << 20), (4 * 10**9, 200 << 20)])
def test_large_limit_reserves_memory_for_block_fragmentation(get_model_file, limit, min_reserved_bytes):
    model = gpuplan.load(get_model_file("llama-3.1-8b", "q4_k_m", sparse=True), memory_limit=limit)
    memory = model.explain(profile="h100", tokens=32).as_dict()["memory"]
    assert 0.7 * limit < sum(memory.values()) - memory["host"] <= limit - min_reserved_bytes


@pytest.mark.slow
def test_replans_with_a_limit_after_a_failed_allocation(model_path, device, expected_tokens, monkeypatch, capsys):
    gc.collect()
    gpu, create_buffer = device.gpu, device.gpu.device.create_buffer
    monkeypatch.setattr(gpu, "allocated_bytes", 0)

    def create_buffer_within_2_mb(size, usage):
        if gpu.allocated_bytes + size > 2_000_000 and not usage & wgpu.BufferUsage.MAP_READ:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left.")
        return create_buffer(size=size, usage=usage)

    monkeypatch.setattr(gpu.device, "create_buffer", create_buffer_within_2_mb)
    assert (
        generate_tokens(gpuplan.load(model_path, device=device, precision="exact", context=64), REQUEST)
        == expected_tokens
    )
    assert "could not allocate" in capsys.readouterr().err
    gc.collect()


def test_offloads_the_weights_of_an_array_spec(device, tmp_path, get_peak_bytes):
    (spec := tmp_path / "spec.yaml").write_text("""spec: 1
inputs:
  x: f32[N, 128]
blocks:
  table(n): cos(arange(128 * 128).reshape(128, 128) / n)
  step(a): tanh(a @ table(1))
graph:
  y: iterate(step, 3, x @ table(2) / 64 @ table(3) / 64)
outputs: [y]
""")
    x = np.random.default_rng(0).standard_normal((2, 128), np.float32) / 100
    model = gpuplan.load(spec, device=device, memory_limit=220_000)
    np.testing.assert_allclose(model(x=x)["y"], gpuplan.load(spec, device="numpy")(x=x)["y"], atol=1e-3)
    assert get_peak_bytes() <= 220_000
    assert model.executable_cache.get_memory_usage()["host"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "context", "expected_config"),
    [
        ("6GB", None, (4096, False)),
        ("4.95GB", None, (1024, True)),
        ("2.46GB", None, (1024, True)),
        ("4.95GB", 4096, (4096, True)),
    ],
)
def test_memory_limit_reduces_initial_cache_size_but_not_explicit_context(
    get_model_file, limit, context, expected_config
):
    model = gpuplan.load(get_model_file("llama-3.1-8b", "q4_k_m", sparse=True), memory_limit=limit, context=context)
    report = model.explain(profile="h100")
    assert report.plan.device_bytes <= float(limit[:-2]) * 1e9
    assert (model.runner.sizing.initial_cache_tokens, "Host " in str(report)) == expected_config


@pytest.mark.slow
def test_embedding_is_offloaded_first_and_read_in_place(get_model_file):
    path = get_model_file("llama-3.1-8b", "q4_k_m", sparse=True)
    plan = gpuplan.load(path, memory_limit="5.67GB", context=4096).explain(profile="h100").plan
    assert [
        buffer.value.tensor.name for buffer in plan.buffers if buffer.kind == "host" and buffer.value.op is Op.WEIGHT
    ] == ["token_embd.weight"]
    assert all(dispatch.kernel.variant != "fetch" for dispatch in plan.dispatches)


def test_memory_limit_error_reports_required_bytes_and_suggestion(model_path):
    with pytest.raises(
        UserError, match=r"needs 3\.\d+ MB on the device .*2\.1 MB of state.* has 1 MB.*--context"
    ) as error:
        gpuplan.load(model_path, memory_limit="1MB", context=2048).explain(profile="llvmpipe")
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


def test_int8_cache_error_is_within_one_quantization_step():
    values = np.random.default_rng(0).standard_normal((50, 64)) * np.logspace(-8, 4, 50)[:, None]
    errors = np.abs(int8_cache.dequantize_kv(int8_cache.quantize_kv(values)) - values)
    assert np.all(errors <= int8_cache.compute_max_quantization_error(values))
    assert errors[25:].max(axis=1).max() < 0.01 * np.abs(values).max()


@pytest.mark.slow
def test_int8_kv_cache_halves_memory_with_bounded_logit_error(model_path, device):
    default_model, int8_model = (
        gpuplan.load(model_path, device=device, context=64, cache_type=cache_type) for cache_type in ("auto", "int8")
    )
    assert (
        2 * int8_model.explain().plan.get_memory_usage()["state"]
        == default_model.explain().plan.get_memory_usage()["state"]
    )
    exact_logits = gpuplan.load(model_path, device="numpy").logits(PROMPT)
    emulated_logits = gpuplan.load(model_path, device="numpy", cache_type="int8").logits(PROMPT)
    errors = [
        np.abs(logits - exact_logits).max() for logits in (int8_model.logits(PROMPT, chunk_size=39), emulated_logits)
    ]
    assert 0 < errors[0] < 2 * errors[1] < 0.02 * np.abs(exact_logits).max()
    assert check_plan(int8_model, create_check_workload(int8_model, tokens=6)).mismatch is None
