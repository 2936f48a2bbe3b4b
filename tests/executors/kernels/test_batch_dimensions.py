"""Matmuls and attention over batches of any size, against NumPy."""

import numpy as np
import pytest

from planner.partitioning.row_chunks import build_chunk_graph
from specs.ir.opcodes import Op
from tests.support.graphs import assert_close, build_graph, run_plan, run_reference
from tests.support.tile_forcing import generate_variant_hints


def build_graph_and_inputs(directory, expression, input_types):
    declarations = "".join(f"  {name}: {input_type}\n" for name, input_type in input_types.items())
    graph = build_graph(directory, f"inputs:\n{declarations}graph:\n  y: {expression}\noutputs: [y]")
    rng = np.random.default_rng(0)
    return graph, {name: rng.standard_normal(node.shape, np.float32) for name, node in graph.inputs.items()}


@pytest.mark.parametrize(
    ("expression", "a_shape", "b_shape", "uses_matmul"),
    [
        ("a @ b", [2, 3, 11, 13], [2, 1, 13, 17], True),
        ("a @ b", [2, 1, 8, 8], [3, 8, 9], True),
        ("a @ b", [11, 16], [3, 16, 9], True),
        ("a @ b", [11, 13], [1, 13, 1], True),
        ("a @ b", [5, 1, 13], [5, 13, 11], False),
        ("a @ b", [0, 8, 8], [0, 8, 8], False),
        ("a @ b", [2, 8, 0], [2, 0, 8], False),
        ("einsum('qhd,khd->hqk', a, b)[[2, 0]]", [13, 3, 16], [11, 3, 16], True),
    ],
)
def test_batched_matmul_matches_numpy(device, tmp_path, expression, a_shape, b_shape, uses_matmul):
    graph, inputs = build_graph_and_inputs(tmp_path, expression, {"a": f"f32{a_shape}", "b": f"f32{b_shape}"})
    assert any(node.op is Op.MATMUL for node in graph.list_nodes()) == uses_matmul
    assert_close(run_plan(device, graph, inputs), {"y": eval(expression, {"einsum": np.einsum}, inputs)})


@pytest.mark.slow
@pytest.mark.parametrize("device_fixture", ["device", "minimal_device"])
def test_matmul_tiles_do_not_cross_batch_boundaries(request, device_fixture, tmp_path):
    device = request.getfixturevalue(device_fixture)
    graph, inputs = build_graph_and_inputs(tmp_path, "a @ b", {"a": "f32[3, 29, 24]", "b": "f32[3, 24, 19]"})
    hints = generate_variant_hints(device, graph, "y")
    assert {hint.split(", ")[1] for hint in hints} == {"matvec", "panel", "tiled"}
    for hint in hints:
        assert_close(run_plan(device, graph, inputs, hint), {"y": inputs["a"] @ inputs["b"]}, message=hint)


def compute_reference_attention(q, k, v, lengths, causal):
    scores = np.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, axis=2)) / np.sqrt(q.shape[-1])
    mask = np.arange(k.shape[1]) < np.reshape(lengths, (-1, 1, 1, 1))
    weights = np.exp(scores) * (mask & np.tri(*scores.shape[2:], dtype=bool) if causal else mask)
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v.repeat(2, axis=2)).astype("f4")


@pytest.mark.slow(ids="^device-lengths0")
@pytest.mark.parametrize(
    ("device_fixture", "lengths", "query_count", "key_count", "causal"),
    [
        ("device", [131, 1, 67], 3, 131, False),
        ("minimal_device", [5, 13], 13, 13, True),
        ("device", [1], 1, 1, False),
        ("device", [], 2, 3, False),
    ],
)
def test_attention_ignores_padding(request, tmp_path, device_fixture, lengths, query_count, key_count, causal):
    device, sequence_count = request.getfixturevalue(device_fixture), len(lengths)
    input_types = {
        "q": f"f32[{sequence_count}, {query_count}, 4, 12]",
        **dict.fromkeys("kv", f"f32[{sequence_count}, {key_count}, 2, 12]"),
    }
    expression = f"attention(q, k, v, causal={str(causal).lower()}, lengths=lengths)"
    graph, inputs = build_graph_and_inputs(tmp_path, expression, input_types | {"lengths": f"i32[{sequence_count}]"})
    inputs["lengths"] = np.array(lengths, np.int32)
    expected = {"y": compute_reference_attention(**inputs, causal=causal)}
    for index, length in enumerate(lengths):
        inputs["k"][index, length:] = inputs["v"][index, length:] = np.nan
    assert_close(run_reference(graph, inputs), expected)
    for hints in [[hint] for hint in generate_variant_hints(device, graph, "y")] if sequence_count > 1 else [[]]:
        assert_close(run_plan(device, graph, inputs, *hints), expected, message=hints)


def test_row_chunk_graph_matches_slice_of_full_batch(tmp_path):
    expression = "attention(x, x, x) + reshape(reshape(x, [6, 9, 16]) @ w, x.shape)"
    graph, inputs = build_graph_and_inputs(tmp_path, expression, {"x": "f32[6, 9, 2, 8]", "w": "f32[6, 16, 16]"})
    chunk_outputs = run_reference(build_chunk_graph(graph, 6, 2), {name: array[2:4] for name, array in inputs.items()})
    assert_close(chunk_outputs, {"y": run_reference(graph, inputs)["y"][2:4]})
