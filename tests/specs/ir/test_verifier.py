"""The binder and the rewrite rules produce graphs that match the op definitions."""

from pathlib import Path

import pytest

import gpuplan
import specs
from gpuplan.runtime.devices import load_profile
from planner.compiler import CompileOptions, prepare_search
from specs.ir.attributes import (
    AxisAttributes,
    LoopResultAttributes,
    NameAttributes,
    SliceAttributes,
    TransposeAttributes,
)
from specs.ir.elementwise import ELEMENTWISE_FUNCTIONS
from specs.ir.graph import AttentionAttributes, ConstantAttributes, Graph, create_node
from specs.ir.op_definitions import ELEMENTWISE_OPS, OP_DEFINITIONS, get_operand_names
from specs.ir.opcodes import Op
from specs.ir.verifier import InvalidGraphError, verify_graph
from tests.support import recurrent_model
from tests.support.generators.random_specs import RandomSpec
from tests.support.graphs import build_graph

EXAMPLE_PATHS = sorted((Path(specs.__file__).parent / "examples").glob("*.yaml"))
X = create_node(Op.INPUT, (), (2, 3), "f32", NameAttributes("x"))


def verify_original_and_rewritten_graph(graph):
    verify_graph(graph)
    verify_graph(prepare_search(graph, load_profile("h100"), CompileOptions())[0].schedule.graph)


def test_every_op_is_defined():
    assert OP_DEFINITIONS.keys() == set(Op)
    assert ELEMENTWISE_FUNCTIONS.keys() == ELEMENTWISE_OPS


@pytest.mark.parametrize("seed", range(40))
def test_random_specs_are_valid(tmp_path, seed):
    verify_original_and_rewritten_graph(build_graph(tmp_path, RandomSpec([seed, 0]).text, imports="numpy, sparse"))


@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.stem)
def test_bundled_examples_are_valid(path):
    model = gpuplan.load(path)
    verify_original_and_rewritten_graph(model.create_workload(dims=dict.fromkeys(model.spec.size_names, 300)).graph)


@pytest.mark.slow(ids="gemma")
@pytest.mark.parametrize(
    ("shape", "token_count"), [("tiny", 1), ("tiny", 37), ("tiny-moe", 5), ("gemma-3-4b", 1), ("phi-4-mini", 1)]
)
def test_bundled_models_are_valid(get_model_file, shape, token_count):
    model = gpuplan.load(get_model_file(shape, "q4_k_m", sparse=True))
    verify_original_and_rewritten_graph(model.create_workload(token_count).graph)


def test_recurrent_model_is_valid(tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text(recurrent_model.RECURRENT_MODEL_SPEC)
    verify_original_and_rewritten_graph(gpuplan.load(path).create_workload(5).graph)


def test_batched_attention_is_valid(tmp_path):
    text = "inputs:\n  x: f32[2, 11, 2, 8]\n  n: i32[2]\ngraph:\n  y: attention(x, x, x, lengths=n)\noutputs: [y]"
    verify_original_and_rewritten_graph(build_graph(tmp_path, text))


@pytest.mark.parametrize(
    ("op", "args", "shape", "attributes", "message"),
    [
        (Op.ADD, (X,), (2, 3), None, r"takes the operands \(x, y\), got 1"),
        (Op.ATTENTION, (X,) * 4, (2, 3), AttentionAttributes(1, False, None), "takes the operands"),
        (Op.GATHER, (X, X), (2, 3, 3), LoopResultAttributes(0), "requires attributes"),
        (Op.EXP, (X,), (4, 2, 3), None, "invalid shape"),
        (Op.TRANSPOSE, (X,), (2, 3), TransposeAttributes((1, 0)), "invalid shape"),
        (Op.SLICE, (X,), (2, 2), SliceAttributes((0, 1), (1, 2)), "invalid shape"),
        (Op.MATMUL, (X, X), (2, 3), None, "invalid shape"),
        (Op.CONSTANT, (), (7,), ConstantAttributes(create_node(Op.RESHAPE, (X,), (7,), "f32")), "invalid shape"),
    ],
)
def test_rejects_invalid_node(op, args, shape, attributes, message):
    with pytest.raises(InvalidGraphError, match=message):
        verify_graph(Graph({"x": X}, {"y": create_node(op, args, shape, "f32", attributes)}))


def test_optional_operand_is_named_only_if_present():
    assert get_operand_names(Op.RECURRENCE, 6)[3:] == ("decay", "state", "state_indices")
    assert get_operand_names(Op.RECURRENCE, 7)[3:] == ("decay", "rate", "state", "state_indices")


def test_accessor_rejects_attributes_of_another_type():
    with pytest.raises(TypeError, match="expected AxisAttributes"):
        X.get_attributes(AxisAttributes)
