"""Saved plans and the keys of stored timings serialize as in the first release, which produced these values."""

import pytest

import gpuplan
from gpuplan.runtime.devices import load_profile
from planner.compiler import CompileOptions, prepare_search
from planner.search.serialization import serialize_op, serialize_structural_key
from tests.support.graphs import build_graph

LANGUAGE_MODEL_SPEC = """spec: 1
import: [nn]
inputs: {tokens: 'i32[T]'}
graph:
  x: split_heads(sum(recent(cos(tokens[:, None] * arange(16.0)), 3), axis=-1), 8)
  logits: join_heads(attention(recurrence(x, x, x, 0.9, 0.3), cache(x), cache(x)))
outputs: [logits]
"""


def serialize_schedule(graph):
    """Return the fingerprint of the whole schedule of `graph`, and the stored names of its ops."""
    schedule = prepare_search(graph, load_profile("h100"), CompileOptions())[0].schedule
    op_names = " ".join(serialize_op(fusion_node.node.op) for fusion_node in schedule.fusion_nodes)
    return schedule.compute_fingerprint(0, len(schedule.fusion_nodes), 100), op_names


@pytest.mark.parametrize(
    ("expression", "fingerprint", "op_names"),
    [
        ("pad(x, 1, 'edge')[::2].T * -0.0", "617744a9d92cc1fa", "multiply"),
        ("sliding_window_view(x, 3, 1).max(-1)", "18d01cbc34446788", "reduce"),
        ("concatenate([x, x + 1], 1)[[0, 2]]", "5d4bc01512465500", "concatenate take"),
        ("argsort(cumsum(x, 2))", "f27fb8e3f1988a86", "scan argsort"),
        ("add_at(x, [0, 0], x[0])", "e5d6c18a94d31e75", "scatter add"),
        ("x @ x", "5aa1d8d6ffae08dc", "product"),
        ("attention(x, x, x, causal=true, window=2)", "22b9e9beb95f9c3d", "attention"),
        ("attention(x[None], x[None], x[None])", "d4a3e3c0a7561503", "attention"),
        ("iterate(silu, 5, x)", "db996cf3ab10f085", "orbit"),
        ("iterate(softmax, 5, x)", "829b5b01916f8663", "copy reduce exp reduce copy copy"),
    ],
)
def test_array_op_serialization_is_stable(tmp_path, expression, fingerprint, op_names):
    graph = build_graph(tmp_path, f"inputs:\n  x: f32[4, 8, 8]\ngraph:\n  y: {expression}\noutputs: [y]")
    assert serialize_schedule(graph) == (fingerprint, op_names)


def test_language_model_op_serialization_is_stable(tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text(LANGUAGE_MODEL_SPEC)
    graph = gpuplan.load(path).create_workload().graph
    assert serialize_schedule(graph)[1] == "to_f32 cos recent reduce recurrence cache cache attention reduce sample"
    # The fingerprint also covers the batch metadata's layout, which is no stored format.
    schedule = prepare_search(graph, load_profile("h100"), CompileOptions())[0].schedule
    serialized_keys = " ".join(serialize_structural_key(node.structural_key) for node in schedule.fusion_nodes)
    for entry in (
        "('recent', (1, 16, 3), 'f32', True, -1, -2, 1)",
        "('recurrence', (1, 2, 8), 'f32', True, 0, 0, 0, 2, 4, -2, 6)",
        "('cache', (1, 2, 8), 'f32', 'F16', 0, 1)",
        "('attention', (1, 2, 8), 'f32', Attention(scale=0.3535533905932738, causal=True, window=None), -1, -2, -3, 0",
        "('sample', (1,), 'i32', None, 0, -2, -3, 2)",
    ):
        assert entry in serialized_keys
