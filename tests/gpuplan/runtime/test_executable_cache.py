"""Eviction of executables, pipelines and constants, and the accounting of shared buffers."""

import gc

import numpy as np
import pytest

import gpuplan
from executors.webgpu import device as device_module
from gpuplan.runtime.executable_cache import ExecutableCache
from planner.memory.offloading import MIN_RESERVED_BYTES
from tests.support.graphs import build_graph, make_compile_options

CONSTANT_SPEC = "spec: 1\ninputs:\n  x: f32[N]\ngraph:\n  y: x + cos(arange(N))\noutputs: [y]"
SCRATCH_SPEC = "inputs:\n  x: f32[8]\ngraph:\n  a: x[:, None] * arange(N)\n  y: sum(a[::-1] * a, axis=1)\noutputs: [y]"


@pytest.fixture
def spec_path(tmp_path):
    (path := tmp_path / "spec.yaml").write_text(CONSTANT_SPEC)
    return path


def assert_output_matches_numpy(model, length):
    np.testing.assert_allclose(model(x=np.zeros(length))["y"], np.cos(np.arange(length)), atol=1e-6)


def test_new_sizes_do_not_leak_pipelines_or_buffers(device, spec_path, monkeypatch):
    monkeypatch.setattr(device_module, "MAX_RECENT_PIPELINES", 3)
    model, gpu, usages = gpuplan.load(spec_path, device=device), device.gpu, []
    model.executable_cache.max_entry_count = 2
    for lengths in (range(1012, 1008, -1), range(1008, 1000, -1)):
        for length in lengths:
            assert_output_matches_numpy(model, length)
        gc.collect()
        usages.append((len(gpu._pipelines), gpu.allocated_bytes, len(model.executable_cache.session.persistent_bytes)))
    assert all(later <= earlier for earlier, later in zip(*usages, strict=True))


def test_pipelines_of_a_live_executable_are_not_evicted(device, spec_path, monkeypatch):
    monkeypatch.setattr(device_module, "MAX_RECENT_PIPELINES", 0)
    model = gpuplan.load(spec_path, device=device)
    assert_output_matches_numpy(model, 77)
    assert_output_matches_numpy(model, 78)
    monkeypatch.setattr(device.gpu, "_create_pipeline", lambda _: pytest.fail("a live pipeline was recompiled"))
    assert_output_matches_numpy(model, 77)
    assert_output_matches_numpy(gpuplan.load(spec_path, device=device), 77)


def test_memory_limit_counts_shared_scratch_once(device, tmp_path):
    graph, options = build_graph(tmp_path, SCRATCH_SPEC, N=8192), make_compile_options("avoid(fusion)")
    plan = ExecutableCache(device, options, None).get_or_compile(0, lambda: graph).plan
    scratch_bytes = plan.get_memory_usage()["scratch"]
    assert scratch_bytes > 2 * MIN_RESERVED_BYTES
    cache = ExecutableCache(device, options, plan.device_bytes + MIN_RESERVED_BYTES + 1024)
    gc.collect()
    initial_bytes = device.gpu.allocated_bytes
    entries = [cache.get_or_compile(key, lambda: graph) for key in range(3)]
    assert all(cache.get_or_compile(key, None) is entry for key, entry in enumerate(entries))
    assert scratch_bytes <= cache.get_memory_usage()["scratch"] < scratch_bytes + 1024
    assert device.gpu.allocated_bytes - initial_bytes <= cache.memory_limit
