"""Mutated specs either run or raise UserError, and a mutated expression that NumPy accepts gives NumPy's result.

GPUPLAN_TEST_MUTATIONS=10000 sets the number of mutations of each kind.
"""

import json
import os
import random
import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from executors.reference.interpreter import ReferenceExecutable, ReferenceInterpreter
from gpuplan.inputs.arrays import convert_inputs, join_complex_values
from specs.binding.binder import bind_batch, bind_spec
from specs.binding.model_registry import MODEL_SPECS_DIRECTORY
from specs.builtins.registry import BUILTIN_FUNCTIONS
from specs.checkpoints.checkpoint import Checkpoint, CheckpointTensor
from specs.ir.attributes import LoopAttributes
from specs.ir.batch_metadata import BatchShape
from specs.ir.graph import NUMPY_DTYPES
from specs.ir.opcodes import Op
from specs.parser.spec_parser import read_spec
from specs.support.errors import SpecError
from tests.specs.builtins import test_functions, test_scan_sort
from tests.support.spec_helpers import SPEC_DTYPES, evaluate_with_numpy

MUTATION_COUNT = int(os.environ.get("GPUPLAN_TEST_MUTATIONS", "400"))
ARRAYS = test_scan_sort.ARRAYS | test_functions.ARRAYS
EXPRESSIONS = [
    *test_functions.OPERATORS[::4],
    *test_functions.FUNCTION_CALLS,
    *test_functions.MATMULS,
    *test_functions.SUBSCRIPTS,
    *test_scan_sort.REFERENCE_ONLY_CASES,
    "attention(t, t, t, 0.5, 2, true)",
]
VALUES = [
    *["0", "1", "-1", "2", "0.5", "2 ** 31", "1e308", "inf", "nan", "null", "true", "'a'", "[]", "[0]", "[[1], 2]"],
    *["...", "f32", "exp", "repeat", "x", "t", "n", "p", "ids", "empty", "scalar"],
]
PUNCTUATION = [*"[](){},:*&!#'\"|>-@%.=\\\t\n ", ": ", "\n  ", "\n- ", "é", "\0", "\u2028", ""]
PUNCTUATION += ["\r", "\ufeff", "\u201c", "\u2019", "? ", "&a ", "*a", "---\n", "\x1b", "\\ud800", "**", "\n\t"]
FEATURE_SPEC = """spec: 1
import: [nn]
checkpoint:
  hf: {prefix: model., ignore: [a.*]}
params:
  k: {hf: k, default: 2}
  mode: {default: a, one_of: [a, b]}
inputs:
  x: f32[N, k]
weights:
  w: {shape: [k], hf: w.*, default: 1, transposed: hf}
state:
  s: {type: "f32[N, k]", next: y}
blocks:
  f(a, i, by=2):
    b: a * w[i] * by
    return: b if mode == 'a' else -b
graph:
  y: repeat(f, k, x) + iterate(silu, 3, s)
outputs: [y]
"""
LLAMA_SPEC = (MODEL_SPECS_DIRECTORY / "llama.yaml").read_text(encoding="utf-8")
EXAMPLES = [
    path.read_text(encoding="utf-8") for path in sorted((MODEL_SPECS_DIRECTORY.parent / "examples").glob("*.yaml"))
]
# Numbers past the range of f32 or i32, a comparison with null or a string, and NumPy's f16 for a function of a bool.
# NumPy's quantile of infinite values is NaN.
DIFFERS_FROM_NUMPY = re.compile(r"1e308|2 \*\* 31|[=!]= *(null|'a')|(null|'a') *[=!]=|\(true\)|quantile.*inf")


def create_tiny_llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "max_position_embeddings": 64}
    config = sizes | {"num_hidden_layers": 1, "num_attention_heads": 2, "rms_norm_eps": 1e-5}
    matrices = ["embed_tokens", *(f"layers.0.self_attn.{projection}_proj" for projection in "qkvo")]
    matrices += [f"layers.0.mlp.{projection}_proj" for projection in ("gate", "up", "down")]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    shapes = dict.fromkeys(matrices, (8, 8)) | dict.fromkeys(norms, (8,))
    tensors = {f"{name}.weight": CheckpointTensor(name, shape, "F32", Path(), 0, 0) for name, shape in shapes.items()}
    return Checkpoint("hf", Path(), "llama", config, tensors)


def mutate_tokens(text, rng):
    tokens = re.findall(r"\w+|\s+|.", text)
    for _ in range(rng.choice([1, 1, 2, 3])):
        index = rng.randrange(len(tokens))
        if not tokens[index][:1].isalnum():
            tokens[index] = rng.choice([rng.choice(PUNCTUATION), rng.choice(tokens), tokens[index] * 2, tokens[index]])
        elif tokens[index] in BUILTIN_FUNCTIONS:
            tokens[index] = rng.choice(list(BUILTIN_FUNCTIONS))
        else:
            tokens[index] = rng.choice(rng.choice([VALUES, VALUES, tokens]))
    return "".join(tokens)


def mutate_lines(text, rng):
    """Return `text` with one line deleted, duplicated, moved, truncated or reindented."""
    lines = text.splitlines()
    line = lines.pop(index := rng.randrange(len(lines)))
    replacement = rng.choice([[], [line, line], [line], [line[: len(line) // 2]], [f" {line}"], [line[2:]]])
    index = rng.randrange(len(lines)) if replacement == [line] else index
    return "\n".join(lines[:index] + replacement + lines[index:])


def compute_outputs(graph, create_inputs):
    """Run `graph` on the reference interpreter. Return None if it is too large to run quickly."""
    nodes = graph.list_nodes()
    if max(node.size for node in nodes) > 1 << 16 or any(
        node.op is Op.LOOP and node.get_attributes(LoopAttributes).trip_count > 20 for node in nodes
    ):
        return None
    outputs = ReferenceExecutable(ReferenceInterpreter(), graph).submit(create_inputs()).result()
    assert {name: array.shape for name, array in outputs.items()} == {
        name: node.shape for name, node in graph.outputs.items()
    }
    return outputs


def run_mutated_spec(path, rng):
    text = rng.choices([LLAMA_SPEC, FEATURE_SPEC, rng.choice(EXAMPLES)], [1, 6, 3])[0]
    path.write_text(rng.choice([mutate_tokens, mutate_tokens, mutate_lines])(text, rng), encoding="utf-8")
    spec = read_spec(path)
    if spec.is_language_model:
        bind_batch(spec, create_tiny_llama(), BatchShape(2, 1, 64, 1))
        return "bound"
    graph = bind_spec(spec, None, dict.fromkeys(spec.size_names, 3))

    def create_inputs():
        return {name: np.ones(node.shape, NUMPY_DTYPES[node.dtype]) for name, node in graph.inputs.items()}

    return "ran" if compute_outputs(graph, create_inputs) else "bound"


def run_mutated_expression(path, rng):
    expression = mutate_tokens(rng.choice(EXPRESSIONS), rng)
    input_arrays = {name: ARRAYS[name] for name in sorted(set(re.findall(r"\w+", expression)) & ARRAYS.keys())}
    inputs = "".join(
        f"  {name}: {SPEC_DTYPES[array.dtype.kind]}{list(array.shape)}\n" for name, array in input_arrays.items()
    )
    path.write_text(f"spec: 1\ninputs:\n{inputs}graph:\n  result: {json.dumps(expression)}\noutputs: [result]\n")
    graph = bind_spec(spec := read_spec(path), None, {})
    if not (outputs := compute_outputs(graph, lambda: convert_inputs(spec, input_arrays))):
        return "bound"
    result = join_complex_values(outputs["result"]) if graph.complex_outputs else outputs["result"]
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = evaluate_with_numpy(expression, input_arrays).astype(np.complex128)
    except Exception:  # the spec language accepts more than NumPy does
        return "bound"
    if DIFFERS_FROM_NUMPY.search(expression):
        return "bound"
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
    return "ran"


@pytest.mark.slow(except_ids="expression")
@pytest.mark.parametrize("run_mutation", [run_mutated_spec, run_mutated_expression])
def test_mutation_runs_or_raises_spec_error(tmp_path, run_mutation):
    outcomes, path = Counter(), tmp_path / "spec.yaml"
    for seed in range(MUTATION_COUNT):
        try:
            outcomes[run_mutation(path, random.Random(seed))] += 1
        except SpecError as error:
            assert str(error).replace("\n", "").isprintable()
            outcomes["rejected"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}:\n{path.read_text(encoding='utf-8')}")
            raise
    assert min(outcomes["ran"], outcomes["rejected"]) > MUTATION_COUNT // 20
