"""Weights that are stacks or parts of a checkpoint's tensors, and the blocks that route among them."""

from dataclasses import replace

import numpy as np
import pytest

import gpuplan
from specs.binding.binder import bind_spec, read_param
from specs.checkpoints.checkpoint import Checkpoint, CheckpointTensor
from specs.ir.opcodes import Op
from specs.parser.spec_parser import read_spec
from specs.support.errors import UserError
from tests.support.graphs import assert_close, build_graph, run_plan, run_reference, write_random_tensor
from tests.support.spec_helpers import write_spec

STACKED_WEIGHT_SPEC = """
    weights:
      w: {shape: [3, 4, 32], gguf: e.#.w}
    graph: {y: w}
    outputs: [y]
"""


def write_expert_tensors(directory, tensor_format="Q8_0"):
    return {
        f"e.{index}.w": write_random_tensor(directory, f"e.{index}.w", (4, 32), tensor_format) for index in range(3)
    }


def bind_spec_with_tensors(directory, text, tensors):
    return bind_spec(read_spec(write_spec(directory, text)), Checkpoint("gguf", directory, "test", {}, tensors), {})


@pytest.mark.parametrize("tensor_format", ["F16", "Q8_0"])
def test_per_index_tensors_stack_into_one_weight(device, tmp_path, tensor_format):
    tensors = write_expert_tensors(tmp_path, tensor_format)
    graph = bind_spec_with_tensors(tmp_path, STACKED_WEIGHT_SPEC, tensors)
    assert [node.op for node in graph.list_nodes()] == [Op.WEIGHT]
    assert_close(run_plan(device, graph, {}), {"y": np.stack([tensor.read_values() for tensor in tensors.values()])})


@pytest.mark.parametrize(
    ("name", "shape", "tensor_format", "message"),
    [
        ("e.1.w", None, None, "no tensor e.1.w, but has that name with other indices"),
        ("e.0.w", None, None, "no tensor e.0.w, but has that name with other indices"),
        ("e.2.w", (2, 64), "Q8_0", r"e.2.w has shape \[2, 64\]"),
        ("e.2.w", (4, 32), "F16", "e.2.w is F16, but e.0.w is Q8_0"),
        ("e.3.w", (4, 32), "Q8_0", "does not use the checkpoint's tensor e.3.w"),
    ],
)
def test_rejects_mismatched_tensor_stack(tmp_path, name, shape, tensor_format, message):
    tensors = write_expert_tensors(tmp_path) | {
        name: shape and write_random_tensor(tmp_path, name, shape, tensor_format)
    }
    with pytest.raises(UserError, match=message):
        bind_spec_with_tensors(
            tmp_path, STACKED_WEIGHT_SPEC, {name: tensor for name, tensor in tensors.items() if tensor}
        )


def test_offset_spans_stacked_tensors(tmp_path):
    stack = CheckpointTensor.stack("w", list(write_expert_tensors(tmp_path).values()))
    row_bytes = stack.nbytes // 12
    middle_rows = replace(stack, shape=(6, 32), offset=3 * row_bytes, nbytes=6 * row_bytes)
    np.testing.assert_array_equal(middle_rows.read_values(), stack.read_values().reshape(12, 32)[3:9])


@pytest.mark.parametrize(
    ("subscript", "is_weight"),
    [
        ("[1:]", True),
        ("[:, 2:5]", True),
        ("[1:, -3:][:1, 1:]", True),
        ("[:, ::2]", False),
        ("[:1, :1]", False),
        ("[1:, :, :32]", False),
    ],
)
def test_row_slice_of_weight_is_a_weight_node(device, tmp_path, subscript, is_weight):
    graph = build_graph(tmp_path, f"graph:\n  y: w{subscript}\noutputs: [y]", {"w": ((3, 6, 64), "Q4_0")})
    assert (graph.outputs["y"].op is Op.WEIGHT) == is_weight
    expected = eval(f"w{subscript}", {"w": write_random_tensor(tmp_path, "w", (3, 6, 64), "Q4_0").read_values()})
    assert_close(run_plan(device, graph, {}), {"y": expected})


def test_top_k_breaks_ties_toward_the_lower_index(device, tmp_path):
    text = """
        import: [experts]
        inputs: {x: "f32[5, 12]"}
        graph:
          values: top_k(x, 4)[0]
          indices: top_k(x, 4)[1]
        outputs: [values, indices]
    """
    x = np.random.default_rng(0).integers(-2, 2, (5, 12)).astype(np.float32)
    order = np.argsort(-x, kind="stable")[:, :4].astype(np.int32)
    expected = {"values": np.take_along_axis(x, order, 1), "indices": order}
    graph = bind_spec_with_tensors(tmp_path, text, {})
    assert_close(run_plan(device, graph, {"x": x}), expected)
    assert_close(run_reference(graph, {"x": x}), expected)


@pytest.mark.slow(ids="gemma|phi")
@pytest.mark.parametrize(
    ("model_shape", "spec_name"),
    [
        ("mistral-7b", "llama"),
        ("mixtral-8x7b", "mixtral"),
        ("tiny-moe", "qwen3moe"),
        ("gemma-3-4b", "gemma3"),
        ("phi-4-mini", "phi3"),
    ],
)
def test_bundled_spec_reads_gguf_weights_without_copies(get_model_file, model_shape, spec_name):
    model = gpuplan.load(get_model_file(model_shape, "q4_k_m", sparse=True))
    assert model.spec.path.stem == spec_name
    nodes = model.create_workload().graph.list_nodes()
    assert {node.args[1].op for node in nodes if node.op is Op.MATMUL} == {Op.WEIGHT}
    stored_bytes = sum(tensor.nbytes for tensor in model.checkpoint.tensors.values())
    assert sum(node.tensor.nbytes for node in nodes if node.op is Op.WEIGHT) == stored_bytes


def bind_weight(directory, declared_shape, stored_shape):
    text = f"weights:\n  w: {{shape: {list(declared_shape)}, gguf: w}}\ngraph: {{y: w}}\noutputs: [y]"
    return bind_spec_with_tensors(directory, text, {"w": write_random_tensor(directory, "w", stored_shape, "F32")})


@pytest.mark.parametrize(
    ("declared_shape", "stored_shape"),
    [((6, 4), (6, 1, 4)), ((6, 1, 4), (6, 4)), ((6,), (1, 1, 6)), ((6,), (6, 1)), ((6, 4, 1), (6, 4, 1))],
)
def test_shape_check_allows_omitted_unit_axes(tmp_path, declared_shape, stored_shape):
    assert bind_weight(tmp_path, declared_shape, stored_shape).outputs["y"].shape == declared_shape


@pytest.mark.parametrize(
    ("declared_shape", "stored_shape"),
    [
        ((6, 1, 4), (6, 4, 1)),
        ((6, 4, 1), (6, 1, 4)),
        ((6, 4), (6, 4, 1)),
        ((6, 1, 4), (1, 6, 4)),
        ((6, 1, 4), (1, 1, 6, 4)),
        ((1, 6), (6, 1)),
    ],
)
def test_shape_check_rejects_permuted_axes(tmp_path, declared_shape, stored_shape):
    with pytest.raises(UserError, match="the tensor w has shape"):
        bind_weight(tmp_path, declared_shape, stored_shape)


@pytest.mark.parametrize(("name", "expected"), [("e.*.w", [4, 32]), ("e.1.w", [4, 32]), ("e.*.b", [0])])
def test_param_reads_a_tensor_shape(tmp_path, name, expected):
    spec = read_spec(write_spec(tmp_path, f"params:\n  dims: {{gguf: {name}.shape, default: [0]}}"))
    assert (
        list(read_param(spec, Checkpoint("gguf", tmp_path, "test", {}, write_expert_tensors(tmp_path)), "dims"))
        == expected
    )


@pytest.mark.parametrize(
    ("metadata", "is_rejected"),
    [({"version": 2}, True), ({"version": 1}, False), ({"version": 2, "scale": 0}, False), ({}, False)],
)
def test_rejects_a_variant_only_if_all_conditions_match(tmp_path, metadata, is_rejected):
    text = """
        checkpoint:
          gguf:
            unsupported: [{when: {version: 2, scale: null}, reason: its scale is unknown}]
        params: {width: 3}
    """
    arguments = read_spec(write_spec(tmp_path, text)), Checkpoint("gguf", tmp_path, "test", metadata, {}), "width"
    if is_rejected:
        with pytest.raises(UserError, match="does not support this checkpoint: its scale is unknown"):
            read_param(*arguments)
    else:
        assert read_param(*arguments) == 3


def test_string_index_is_part_of_the_tensor_name(tmp_path):
    text = "weights:\n  table: {shape: [4, 32], gguf: e.*.*}\ngraph:\n  y: table[1]['w']\noutputs: [y]"
    tensors = {"e.1.w": write_expert_tensors(tmp_path)["e.1.w"]}
    assert bind_spec_with_tensors(tmp_path, text, tensors).outputs["y"].tensor == tensors["e.1.w"]
