import numpy as np
import pytest

import gpuplan
from planner.compiler import compile_graph
from planner.kernels.runtime import tlb_prefetch
from tests.support.graphs import assert_close, build_graph, make_compile_options, run_plan, run_reference


@pytest.mark.slow
def test_prefetches_next_weights_only_in_large_models(get_model_file):
    def create_plan(model_name, *hints):
        return gpuplan.load(get_model_file(model_name, "q4_k_m", sparse=True)).explain(profile="h100", hints=hints).plan

    prefetch_plan, baseline_plan = create_plan("llama-3.1-8b"), create_plan("llama-3.1-8b", "skip(touch_next_weights)")
    for dispatch, baseline_dispatch, next_dispatch in zip(
        prefetch_plan.dispatches, baseline_plan.dispatches, baseline_plan.dispatches[1:], strict=False
    ):
        weight_indices = {
            index for index in next_dispatch.buffer_indices if baseline_plan.buffers[index].format.startswith("Q")
        }
        assert set(dispatch.buffer_indices[len(baseline_dispatch.buffer_indices) :]) == weight_indices
    assert "touch_next_weights" not in create_plan("llama-3.2-1b").rule_counts


def test_prefetch_preserves_results(device, tmp_path, monkeypatch):
    monkeypatch.setattr(tlb_prefetch, "TLB_REACH_BYTES", 0)
    monkeypatch.setattr(tlb_prefetch, "TLB_PAGE_BYTES", 1024)
    spec_text = "inputs:\n  x: f32[3, 64]\ngraph:\n  y: softmax(x @ a.T) @ b.T\noutputs: [y]"
    graph = build_graph(tmp_path, spec_text, {"a": ((96, 64), "F16"), "b": ((50, 96), "F16")})
    inputs = {"x": np.random.default_rng(0).standard_normal((3, 64))}
    assert compile_graph(graph, device.profile, make_compile_options()).rule_counts["touch_next_weights"] == 1
    assert_close(run_plan(device, graph, inputs), run_reference(graph, inputs))
