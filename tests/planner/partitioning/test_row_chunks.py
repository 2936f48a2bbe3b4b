from dataclasses import replace

import numpy as np
import pytest

import gpuplan
from planner.partitioning.row_chunks import RowChunks, build_chunk_graph
from tests.support.generators.random_specs import RandomSpec
from tests.support.graphs import assert_close, build_graph, run_reference

ROW_COUNT = 11
SPEC_HEADER = "inputs:\n  x: f32[N, 6]\n  w: f32[6, 4]\n  ids: i32[N]\ngraph:\n"


def run_graph_in_chunks(graph, total_rows, chunk_rows, inputs):
    chunk_graph = build_chunk_graph(graph, total_rows, chunk_rows)
    return chunk_graph and RowChunks(graph, chunk_graph, total_rows, chunk_rows).run_chunks(
        inputs, lambda chunk_inputs: run_reference(chunk_graph, chunk_inputs)
    )


def build_graph_and_inputs(tmp_path, expression):
    graph = build_graph(tmp_path, f"{SPEC_HEADER}  y: {expression}\n  t: sum(w)\noutputs: [y, t]", N=ROW_COUNT)
    rng = np.random.default_rng(0)
    return graph, {"x": rng.normal(size=(ROW_COUNT, 6)), "w": rng.normal(size=(6, 4)), "ids": np.arange(ROW_COUNT) % 6}


@pytest.mark.parametrize("chunk_rows", [1, 4])
@pytest.mark.parametrize(
    "expression",
    [
        "softmax(x @ w)",
        "x / N",
        "x[ids]",
        "w[ids] + x[:, ::-1][:, :4]",
        "x[:, [5, 0]] * w[0, :2]",
        "concatenate([x, ones([N, 1])], axis=1)",
        "sum(reshape(x, [-1, 3]), axis=1)",
        "argmax(x[:, :, None] * w, axis=1)",
    ],
)
def test_chunked_results_match_full_graph(tmp_path, expression, chunk_rows):
    graph, inputs = build_graph_and_inputs(tmp_path, expression)
    assert_close(run_graph_in_chunks(graph, ROW_COUNT, chunk_rows, inputs), run_reference(graph, inputs), 1e-6)


@pytest.mark.parametrize(
    "expression",
    [
        "x - mean(x, axis=0)",
        "x + arange(N)[:, None]",
        "x[::-1]",
        "x[ids] + x",
        "x @ x.T",
        "sum(x)",
        "cumsum(x, axis=0)",
        "concatenate([x, x])",
        "attention(x[:, None], x[:, None], x[:, None])",
    ],
)
def test_rejects_graphs_with_cross_row_dependencies(tmp_path, expression):
    assert build_chunk_graph(build_graph_and_inputs(tmp_path, expression)[0], ROW_COUNT, 4) is None


@pytest.mark.slow
def test_chunking_preserves_results_of_random_graphs(tmp_path):
    chunked_count = 0
    for seed in range(300):
        spec = RandomSpec([seed, 0])
        full_graph = build_graph(tmp_path, spec.text, imports="numpy, sparse")
        for name, node in full_graph.named_values.items():
            graph = replace(full_graph, outputs={name: node})
            if (
                node.shape
                and node.shape[0] > 2
                and (actual := run_graph_in_chunks(graph, node.shape[0], 2, spec.inputs))
            ):
                chunked_count += 1
                assert_close(actual, run_reference(graph, spec.inputs), 1e-6, spec.text)
    assert chunked_count > 50


@pytest.mark.slow
def test_runs_input_larger_than_binding_limit(tmp_path, minimal_device):
    path = tmp_path / "spec.yaml"
    path.write_text("spec: 1\ninputs:\n  x: i32[N, 64]\ngraph:\n  y: sum(x, axis=1)\noutputs: [y]\n")
    row_count = minimal_device.profile.limits.binding_bytes // 256 + 1
    x = np.arange(row_count * 64, dtype=np.int32).reshape(row_count, 64) % 1001
    model = gpuplan.load(path, device=minimal_device)
    np.testing.assert_array_equal(model(x=x)["y"], x.sum(axis=1))
    assert "each of 2 batches" in str(model.explain(dims={"N": row_count}))


def test_chunks_scores_that_exceed_shader_index_range(tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text(
        "spec: 1\ninputs:\n  a: f32[N, 64]\n  b: f32[N, 64]\ngraph:\n  y: argmax(a @ b.T, axis=1)\noutputs: [y]\n"
    )
    assert "each of 19 batches" in str(gpuplan.load(path).explain(dims={"N": 100_003}, profile="h100"))


def test_error_names_oversized_value_that_cannot_be_chunked(tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text("spec: 1\ninputs:\n  x: f32[N, 64]\ngraph:\n  y: x - mean(x, axis=0)\noutputs: [y]\n")
    with pytest.raises(gpuplan.UserError, match="x needs 244 MiB"):
        gpuplan.load(path).explain(dims={"N": 1_000_000}, profile="llvmpipe")
