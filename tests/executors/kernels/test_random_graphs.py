import os

import numpy as np
import pytest

from tests.support.generators.random_specs import RandomSpec
from tests.support.graphs import assert_close, build_graph, run_plan, run_reference
from tests.support.tile_forcing import generate_variant_hints

GRAPH_COUNT = int(os.environ.get("GPUPLAN_TEST_GRAPHS", "24"))


@pytest.mark.slow(except_ids="-[0-5]$")
@pytest.mark.parametrize("seed", range(GRAPH_COUNT))
@pytest.mark.parametrize("device_fixture", ["device", "minimal_device"])
def test_device_and_reference_outputs_match_numpy(request, device_fixture, tmp_path, seed):
    spec = RandomSpec([seed, len(device_fixture)])
    graph = build_graph(tmp_path, spec.text, imports="numpy, sparse")
    assert_close(run_reference(graph, spec.inputs), spec.expected_outputs, 1e-6, spec.text)
    assert_close(
        run_plan(request.getfixturevalue(device_fixture), graph, spec.inputs), spec.expected_outputs, 1e-4, spec.text
    )


@pytest.mark.parametrize("reduction", ["sum", "max", "argmax"])
@pytest.mark.parametrize(("row_count", "row_length"), [(3, 1031), (130, 48)])
def test_reduction_kernels_match_reference(device, tmp_path, reduction, row_count, row_length):
    spec_body = f"inputs:\n  x: f32[{row_count}, {row_length}]\ngraph:\n  r: {reduction}(x, axis=1, keepdims=true)\n"
    spec_body += "  y: x - r\noutputs: [r, y]"
    graph = build_graph(tmp_path, spec_body)
    inputs = {"x": np.random.default_rng(0).integers(-40, 40, (row_count, row_length))}
    for hint in generate_variant_hints(device, graph, "r", "fuse(r, y)", seed=len(reduction)):
        assert_close(run_plan(device, graph, inputs, "fuse(r, y)", hint), run_reference(graph, inputs), 0, hint)


@pytest.mark.slow
def test_kernels_match_reference_above_grid_and_iteration_limits(device, tmp_path):
    spec_body = "inputs:\n  x: i32[N]\ngraph:\n  y: x * 2\n  total: sum(x)\n  max_index: argmax(x)\n"
    spec_body += "outputs: [y, total, max_index]"
    element_count = 64 * 65_536 + 77
    graph = build_graph(tmp_path, spec_body, N=element_count)
    inputs = {"x": np.random.default_rng(0).integers(-99, 99, element_count)}
    inputs["x"][[element_count - 3, element_count - 1]] = 100
    assert_close(run_plan(device, graph, inputs, "use(y, threads=64, rows=64)"), run_reference(graph, inputs))


def test_functions_with_unreliable_wgsl_builtins_match_reference(device, tmp_path):
    spec_body = """inputs:
  x: f32[6]
  n: f32[6]
graph:
  square: x ** 2
  powers: x ** n
  saturated: tanh(x * 100) + sigmoid(x * 1000)
  masked: max(where(x > 100, x, -inf))
  floor_div_and_mod: concatenate([x * 3 // 3, x % 2])
outputs: [square, powers, saturated, masked, floor_div_and_mod]"""
    graph = build_graph(tmp_path, spec_body)
    inputs = {"x": np.array([-2, -3, 0, 0, 7, 2.5]), "n": np.array([2, 3, 0, 2, -1, 0.5])}
    actual = run_plan(device, graph, inputs)
    for name, expected in run_reference(graph, inputs).items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-5, atol=1e-30, err_msg=name)
