"""A language model returns correct logits or raises an error when values overflow their storage format."""

import numpy as np
import pytest

import gpuplan
from gpuplan.engine.request import Request
from specs.ir.runtime_checks import get_check
from tests.support.generation import generate_tokens
from tests.support.graphs import build_graph, run_plan

SPEC = """spec: 1
import: [nn]
inputs:
  tokens: i32[T]
graph:
  table: cos(arange(32)[:, None] * arange(16) + 1)
  x: split_heads(table[tokens], 8)
  logits: {logits}
outputs: [logits]"""


def load_model(tmp_path, logits_expression, **options):
    (path := tmp_path / "model.yaml").write_text(SPEC.format(logits=logits_expression))
    return gpuplan.load(path, context=64, **options)


@pytest.mark.slow
@pytest.mark.parametrize("cache_type", ["auto", "int8"])
@pytest.mark.parametrize("operands", ["x, cache(x), cache(x * 1e6)", "x / 1e6, cache(x * 1e6), cache(x)"])
def test_cache_overflow_is_an_error(tmp_path, device, operands, cache_type):
    logits_expression = f"join_heads(attention({operands}))"
    model = load_model(tmp_path, logits_expression, device=device, cache_type=cache_type)
    for run in (lambda: model.logits([1, 2, 3]), lambda: generate_tokens(model, Request([1, 2, 3], 2))):
        with pytest.raises(gpuplan.UserError, match="--precision exact"):
            run()
    expected = load_model(tmp_path, logits_expression, device="numpy").logits([1, 2, 3])
    actual = load_model(tmp_path, logits_expression, device=device, precision="exact").logits([1, 2, 3])
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_int8_activations_propagate_non_finite_values(tmp_path, device, value):
    graph = build_graph(
        tmp_path, "inputs:\n  x: f32[2, 64]\ngraph:\n  y: x @ w.T\noutputs: [y]", {"w": ((32, 64), "Q8_0")}
    )
    x = np.ones((2, 64), np.float32)
    x[0, 21] = value
    y = run_plan(device, graph, {"x": x}, "use(y, int8=1)")["y"]
    assert np.isfinite(y).sum(axis=1).tolist() == [0, 32]


def test_computed_token_index_is_checked(tmp_path, device):
    model = load_model(tmp_path, "join_heads(x) + table[tokens + 1]", device=device)
    assert np.isfinite(model.logits([30])).all()
    with pytest.raises(gpuplan.UserError, match=r"model.yaml:8: the expression computes the index 32"):
        model.logits([31])


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["llama-3.2-1b", "gemma-3-4b", "qwen3-30b-a3b"])
def test_bundled_models_need_no_run_time_checks(get_model_file, shape):
    graph = gpuplan.load(get_model_file(shape, "q4_k_m", sparse=True), device="numpy").create_workload(tokens=8).graph
    assert not any(map(get_check, graph.list_nodes()))
