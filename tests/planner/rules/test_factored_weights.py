"""A factored weight gives the results of its F32 values, while its base stays quantized."""

import gguf
import numpy as np
import pytest

from cost_models.profile import DeviceLimits
from planner.rules.registry import rewrite_graph
from specs.binding.binder import bind_spec
from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.factored import FactoredTensor
from specs.checkpoints.loader import open_checkpoint
from specs.checkpoints.transcoders import SortingOrder
from specs.ir.opcodes import Op
from specs.ir.verifier import verify_graph
from specs.parser.spec_parser import read_spec
from tests.support.files.gguf_files import open_gguf_writer
from tests.support.graphs import assert_close, run_plan, run_reference, write_random_tensor

SPEC = """spec: 1
import: [experts]
weights:
  w: {{shape: [64, 64], gguf: w, default: null}}
  stack: {{shape: [3, 64, 64], gguf: "matrix.#", default: null}}
inputs:
  x: f32[4, 64]
  ids: i32[4, 2]
graph:
  y: {expression}
outputs: [y]"""
RNG = np.random.default_rng(0)
INPUTS = {"x": RNG.standard_normal((4, 64)), "ids": RNG.integers(3, size=(4, 2))}


def build_factored_graph(directory, expression, is_permuted):
    def create_tensor(name):
        shapes = {"scale": (1, 1), "up": (64, 5), "down": (5, 64)}
        factors = {role: write_random_tensor(directory, name + role, shape, "F16") for role, shape in shapes.items()}
        if is_permuted:
            keys = write_random_tensor(directory, f"{name}keys", (64,), "F32")
            factors["column_order"] = SortingOrder(keys).create_tensor(name, (1, 64), keys.path)
        return FactoredTensor.from_factors(write_random_tensor(directory, name, (64, 64), "Q4_0"), **factors)

    (directory / "spec.yaml").write_text(SPEC.format(expression=expression))
    names = [f"matrix.{index}" for index in range(3)] if "stack" in expression else ["w"]
    checkpoint = Checkpoint("gguf", directory, "test", {}, {name: create_tensor(name) for name in names})
    return bind_spec(read_spec(directory / "spec.yaml"), checkpoint, {})


@pytest.mark.parametrize(
    ("expression", "is_permuted", "is_expanded"),
    [
        ("x @ w.T", True, True),
        ("x @ w[16:40].T", True, True),
        ("(x[:, None] * arange(60)[:, None]).reshape(-1, 64) @ w.T", False, True),
        ("x @ w", False, True),
        ("w[ids]", False, True),
        ("routed(x[:, None], stack, ids)", True, True),
        ("routed(x[:, None] * (ids[..., None] + 1), stack[1:, 8:], ids % 2)", True, True),
        ("x @ w + w[ids[:, 0]]", True, False),
        ("x * w[3] + sum(w * w)", False, False),
    ],
)
def test_expansion_preserves_results(tmp_path, expression, is_permuted, is_expanded):
    graph = build_factored_graph(tmp_path, expression, is_permuted)
    rewritten_graph, rule_counts = rewrite_graph(graph, DeviceLimits(), "exact")
    verify_graph(rewritten_graph)
    assert_close(run_reference(rewritten_graph, INPUTS), run_reference(graph, INPUTS), 1e-6)
    formats = {node.tensor.format for node in rewritten_graph.list_nodes() if node.op is Op.WEIGHT}
    assert ("Q4_0" in formats) == ("expand_factored_weights" in rule_counts) == is_expanded


def test_weight_is_uploaded_as_f32_without_the_rule(device, tmp_path):
    graph = build_factored_graph(tmp_path, "x @ w.T", is_permuted=True)
    assert_close(run_plan(device, graph, INPUTS, "skip(expand_factored_weights)"), run_reference(graph, INPUTS))


def test_nvfp4_tensor_is_multiplied_by_its_second_level_scale(tmp_path):
    stack, scales = write_random_tensor(tmp_path, "w", (2, 3, 64), "NVFP4"), np.array([0.5, 3], np.float32)
    with open_gguf_writer(tmp_path / "model.gguf", "llama") as writer:
        writer.add_tensor(
            "w.weight", stack.read_raw_bytes().reshape(2, 3, -1), raw_dtype=gguf.GGMLQuantizationType.NVFP4
        )
        writer.add_tensor("w.scale", scales)
        writer.add_tensor("w.input_scale", scales)
    (tensor,) = open_checkpoint(tmp_path / "model.gguf").tensors.values()
    assert tensor.factors.base.format == "NVFP4"
    np.testing.assert_array_equal(tensor.read_values(), stack.read_values() * scales[:, None, None])
