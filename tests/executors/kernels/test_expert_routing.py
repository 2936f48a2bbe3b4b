"""Routed matmuls, in which each row selects its expert matrices."""

import numpy as np
import pytest

from gpuplan.runtime.devices import load_profile
from planner.compiler import compile_graph
from tests.support.graphs import (
    assert_close,
    build_graph,
    make_compile_options,
    make_int8_exact_array,
    run_plan,
    run_reference,
)
from tests.support.tile_forcing import check_every_kernel_category

ROUTED_SPEC = """inputs:
  x: f32[M, {input_rows_per_token}, 256]
  expert_ids: i32[M, 3]
  routing_weights: f32[M, 3]
graph:
  y: sum(w[expert_ids] * x[:, :, None, :], axis=-1)
  weighted_sum: sum(y * routing_weights[:, :, None], axis=1)
outputs: [{outputs}]"""


def build_routed_case(directory, weight_format, row_count, input_rows_per_token, outputs):
    graph = build_graph(
        directory,
        ROUTED_SPEC.format(input_rows_per_token=input_rows_per_token, outputs=outputs),
        {"w": ((5, 22, 256), weight_format)},
        M=row_count,
    )
    rng = np.random.default_rng(row_count)
    inputs = {
        "x": make_int8_exact_array(rng, (row_count, input_rows_per_token, 256)),
        "expert_ids": rng.integers(-5, 5, (row_count, 3)),
        "routing_weights": 2.0 ** rng.integers(-3, 0, (row_count, 3)),
    }
    return graph, inputs


@pytest.mark.slow(except_ids="F16")
@pytest.mark.parametrize("weight_format", ["Q4_K", "Q8_0", "F16", "F32"])
@pytest.mark.parametrize(
    ("row_count", "input_rows_per_token", "outputs"), [(1, 1, "y"), (7, 3, "y"), (2, 3, "weighted_sum")]
)
def test_routed_matmul_kernels_match_reference(
    device, tmp_path, weight_format, row_count, input_rows_per_token, outputs
):
    graph, inputs = build_routed_case(tmp_path, weight_format, row_count, input_rows_per_token, outputs)
    forced_hints = check_every_kernel_category(device, graph, inputs, "y", seed=row_count)
    assert any("int8=1" in hint for hint in forced_hints) == weight_format.startswith("Q")


@pytest.mark.parametrize("hints", [(), ("skip(route_products)",)])
def test_routed_matmul_and_its_weighted_sum_can_both_be_outputs(minimal_device, tmp_path, hints):
    graph, inputs = build_routed_case(tmp_path, "Q6_K", 4, 3, "y, weighted_sum")
    assert_close(run_plan(minimal_device, graph, inputs, *hints), run_reference(graph, inputs))


def test_weighted_sum_is_one_matmul_that_reads_only_selected_experts(tmp_path):
    graph, _ = build_routed_case(tmp_path, "F16", 1, 3, "weighted_sum")
    index_check, matmul = compile_graph(graph, load_profile("h100"), make_compile_options()).dispatches
    assert index_check.kernel.checks
    selected_bytes = 3 * 22 * 256 * 2
    assert matmul.kernel.variant == "matvec"
    assert selected_bytes < matmul.kernel.stats.memory_bytes < 1.25 * selected_bytes


@pytest.mark.parametrize(
    ("weight_format", "input_rows_per_token", "output"), [("Q4_K", 1, "y"), ("F16", 3, "weighted_sum")]
)
def test_grouped_matmul_matches_reference_with_skewed_routing(
    device, tmp_path, weight_format, input_rows_per_token, output
):
    row_count = 101  # two workgroups of the sort
    graph, inputs = build_routed_case(tmp_path, weight_format, row_count, input_rows_per_token, output)
    # Expert 0 is unused, expert 1 has less than one panel, and expert -1 has many.
    inputs["expert_ids"] = np.random.default_rng(0).choice([1, 2, 3, -1], (row_count, 3), p=[0.01, 0.1, 0.19, 0.7])
    hint = "use(y, grouped, tokens=8)"
    plan = compile_graph(graph, device.profile, make_compile_options(hint))
    assert "grouped.matmul" in {dispatch.kernel.variant for dispatch in plan.dispatches}
    assert_close(run_plan(device, graph, inputs, hint), run_reference(graph, inputs))
