"""Models on several devices."""

from dataclasses import replace
from functools import partial
from itertools import combinations, permutations

import numpy as np
import pytest

import gpuplan
from benchmarks import synthetic
from cost_models.profile import HostLink
from executors.webgpu.adapters import list_adapters
from gpuplan.engine.request import Request
from gpuplan.runtime.devices import Device, load_profile
from planner import compiler
from planner.partitioning.pipeline_parallel import DeviceBudget, choose_placement, estimate_placement, find_split_points
from specs.support.errors import UserError
from tests.support.devices import open_test_device
from tests.support.generation import configure_engine, generate_tokens, get_token_ids, run_requests

H100 = load_profile("h100")
SLOW_LINK = HostLink(bandwidth=100, round_trip=20)
FAST_PROFILE = replace(H100, link=SLOW_LINK)
SLOW_PROFILE = replace(
    H100, name="Slow", costs=H100.costs._replace(byte=H100.costs.byte * 400, launch=90), link=SLOW_LINK
)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("split") / "model.gguf"
    synthetic.write_synthetic_model(
        path, replace(synthetic.MODEL_SHAPES["tiny"], layer_count=5, vocab_size=2048, has_tied_embeddings=False), "q8_0"
    )
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budgets", "used_device_count"),
    [
        ([DeviceBudget(FAST_PROFILE, 1_700_000), DeviceBudget(SLOW_PROFILE, None)], 2),
        ([DeviceBudget(SLOW_PROFILE, None), DeviceBudget(FAST_PROFILE, 3_000_000)], 2),
        (
            [
                DeviceBudget(FAST_PROFILE, 1_700_000),
                DeviceBudget(SLOW_PROFILE, None),
                DeviceBudget(FAST_PROFILE, 1_000_000),
            ],
            3,
        ),
        ([DeviceBudget(FAST_PROFILE, None), DeviceBudget(SLOW_PROFILE, None)], 1),
    ],
)
def test_placement_matches_brute_force_search(model_path, budgets, used_device_count):
    graph, plans = gpuplan.load(model_path, context=64).create_workload().graph, {}

    def compile_stage(stage, profile):
        key = (*stage.roots, profile.name)
        return plans.get(key) or plans.setdefault(key, compiler.compile_graph(stage, profile))

    split_points = find_split_points(graph)
    assert split_points[:5] == [f"layer[{index}]" for index in range(5)]
    estimate = partial(estimate_placement, graph, budgets, compile_stage=compile_stage)
    best_us = min(
        estimate(order, selected_points).estimated_us
        for split_count in range(len(budgets))
        for order in permutations(range(len(budgets)), split_count + 1)
        for selected_points in combinations(split_points, split_count)
    )
    placement = choose_placement(
        graph, budgets, [compile_stage(graph, budget.profile) for budget in budgets], compile_stage
    ).placement
    assert (placement.estimated_us, len(placement.device_indices)) == (pytest.approx(best_us), used_device_count)


@pytest.fixture(scope="module")
def device_pair(device, adapter):
    """Return two devices: on a second adapter, as llvmpipe is under OpenGL, or else on the same one."""
    second_device = open_test_device(
        next((candidate for candidate in list_adapters() if candidate != adapter), adapter), minimal=True
    )
    devices = [Device(adapter), second_device]
    # Use a slow link, because offloading would otherwise cost nothing.
    for target, calibrated_device in zip(devices, (device, second_device), strict=True):
        target.profile = replace(calibrated_device.profile, link=HostLink(1, 20))
    return devices


@pytest.mark.slow
def test_pipeline_parallel_outputs_match_single_device(model_path, device, device_pair):
    load_model, request = partial(gpuplan.load, model_path, precision="exact", context=64), Request([5], 5, seed=3)
    single_model, split_model = load_model(device=device), load_model(device=device_pair, memory_limit="3.3MB")
    np.testing.assert_allclose(split_model.logits([1, 2, 3]), single_model.logits([1, 2, 3]), atol=2e-5)
    expected = generate_tokens(single_model, request)
    assert generate_tokens(split_model, request) == expected
    assert get_token_ids(run_requests(configure_engine(split_model), request)[0]) == expected
    assert all(cache.get_memory_usage()["weights"] > 1e6 for cache in split_model.executable_cache.device_caches)
    (transfer,) = split_model.explain().as_dict()["transfers"]
    assert transfer["bytes"] == 4 * 256


@pytest.mark.slow
def test_explain_reports_stage_transfer_or_single_device_placement(run_cli, get_model_file):
    path = get_model_file("llama-3.2-1b", "q4_k_m", sparse=True)
    _, output, _ = run_cli("explain", path, "--profile", "h100,h100", "--memory-limit", "700MB")
    assert "Stage 2 of 2" in output and "Transfer: layer[" in output
    assert max(map(len, output.splitlines())) <= 100
    assert "H100 80GB HBM3 is faster alone" in run_cli("explain", path, "--profile", "llvmpipe,h100")[1]


def test_rejects_invalid_device_lists(model_path, device):
    with pytest.raises(UserError, match="duplicate device"):
        gpuplan.load(model_path, device=[device, device]).logits([1])
    with pytest.raises(UserError, match="one for each of the 2 devices"):
        gpuplan.load(model_path, device="0,1", memory_limit="1GB,1GB,1GB")
    with pytest.raises(UserError, match="one device at a time"):
        gpuplan.load(model_path, device="0,1").tune()
