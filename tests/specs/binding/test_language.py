"""The sections of a spec: params, inputs, weights, blocks, imports, state and language models."""

from pathlib import Path

import numpy as np
import pytest

import gpuplan
import specs
from specs.binding.binder import bind_spec
from specs.parser.spec_parser import read_spec
from specs.support.errors import UserError
from tests.support.spec_helpers import assert_matches_numpy, run_spec, write_checkpoint, write_spec

X = np.array([1, 2, 4], np.float32)


def evaluate_graph(directory, text):
    return run_spec(directory, f"inputs: {{x: 'f32[N]'}}\noutputs: [y]\n{text}", x=X)["y"].tolist()


def test_bundled_example_runs_at_any_size():
    model = gpuplan.load(Path(specs.__file__).parent / "examples" / "scores.yaml", device="numpy")
    for row_count in (5, 1, 0):
        x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(row_count, 64), (64, 10)])
        centred = x - x.mean(1, keepdims=True)
        scores = centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5) @ w
        outputs = model(x=x, w=w)
        assert_matches_numpy(outputs["scores"], scores)
        assert_matches_numpy(outputs["best"], scores.argmax(1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("graph: {y: b + 1, b: a * 2, a: x}", [3, 5, 9]),
        ("params: {half: whole // 2, whole: 5}\ngraph: {y: x * half}", [2, 4, 8]),
        ("graph: {y: x * N}", [3, 6, 12]),
        ("params: {picked: [2, 0]}\ngraph:\n  y: x[picked]", [4, 1]),
        ("graph: {y: sum * 2, sum: sum(x)}", 14),
        ("graph: {y: max(x) - max, max: max(-x)}", 5),
        ("import: nn\ngraph: {y: relu, relu: relu(x - 2)}", [0, 0, 2]),
        ("blocks:\n  f(a): {sum: sum(a), return: sum + 1}\ngraph: {y: sum, sum: f(x)}", 8),
        ("blocks:\n  f(a, max): max(a) + max\ngraph:\n  y: f(x, 1)", 5),
        ("blocks:\n  f(a, by=k): a * by\nparams: {k: 3}\ngraph:\n  y: f(x) + f(by=1, a=x)", [4, 8, 16]),
        ("blocks:\n  f(a): {return: c, c: b * b, b: a + 1}\ngraph: {y: f(x)}", [4, 9, 25]),
        ("blocks:\n  f(x): g(x + 1)\n  g(a): a * x\ngraph: {y: f(x)}", [2, 6, 20]),
        ("blocks:\n  twice(f, a): f(f(a))\n  g(a): a * a\ngraph:\n  y: twice(g, x)", [1, 16, 256]),
        ("blocks:\n  f(a): a + 1\ngraph: {y: chosen(x), chosen: f if N > 2 else exp}", [2, 3, 5]),
        ("blocks:\n  f(a, i): a * 2 + i\ngraph:\n  y: repeat(f, 3, x)", [12, 20, 36]),
        ("blocks:\n  f(a): a * 2\ngraph:\n  y: repeat(f, 0, x)", [1, 2, 4]),
        ("blocks:\n  f(a, by=3): a * by\ngraph:\n  y: repeat(f, 2, x)", [9, 18, 36]),
        ("params: {by: [2, 5]}\nblocks:\n  f(a, i): a * by[i]\ngraph:\n  y: repeat(f, 2, x)", [10, 20, 40]),
        ("blocks:\n  f(s): (s[1], s[0] + s[1])\ngraph:\n  y: repeat(f, 5, (0, x))[1]", [8, 16, 32]),
        ("import: nn\nblocks:\n  sigmoid(a): 7\ngraph: {y: sigmoid(x) + silu(0)}", 7),
        ("graph: {größe: x + 1, y: größe}", [2, 3, 5]),
    ],
)
def test_definitions_and_blocks_evaluate_to_expected_values(tmp_path, text, expected):
    assert evaluate_graph(tmp_path, text) == expected


def test_inputs_are_validated_against_declared_types_and_shapes(tmp_path):
    text = """
        params: {width: 2}
        inputs:
          a: float32[N, width * 2]
          b: i32[N + 1]
          c: bool
          d: f32[]
        graph:
          y: where(c, sum(a) + sum(b), d)
        outputs: [y, b, width]
    """
    outputs = run_spec(tmp_path, text, a=np.ones((1, 4)), b=[2, 3], c=True, d=0)
    assert {name: value.tolist() for name, value in outputs.items()} == {"y": 9, "b": [2, 3], "width": 2}
    with pytest.raises(UserError, match=r"b has shape \[3\], but the spec expects \[2\]"):
        run_spec(tmp_path, text, a=np.ones((1, 4)), b=[2, 3, 4], c=True, d=0)


def test_rejects_inputs_with_inconsistent_sizes(tmp_path):
    with pytest.raises(UserError, match="N is 2 in the input a, but 1 in b"):
        run_spec(tmp_path, "inputs:\n  a: f32[N]\n  b: f32[N]\noutputs: [a]", a=[1, 2], b=[1])


def test_import_is_relative_to_importer_and_has_separate_scope(tmp_path):
    (tmp_path / "lib").mkdir()
    write_spec(tmp_path / "lib", "params: {step: 10}", "inner.yaml")
    write_spec(tmp_path / "lib", "import: inner.yaml\nblocks:\n  shifted(a): a + step", "outer.yaml")
    assert evaluate_graph(tmp_path, "import: lib/outer.yaml\ngraph: {step: 2, y: shifted(x) * step}") == [22, 24, 28]


def test_included_expressions_use_overriding_definitions(tmp_path):
    write_spec(tmp_path, "import: nn\nparams: {step: 10, gain: 2}\ngraph: {y: relu(x - step) * gain}", "base.yaml")
    write_spec(tmp_path, "params: {step: 5, gain: 3}", "later.yaml")
    assert evaluate_graph(tmp_path, "include: [base.yaml, later.yaml]\ngraph: {step: 1}") == [0, 3, 9]


@pytest.mark.parametrize(
    ("name", "message"),
    [("spec.yaml", "circular include of 'spec.yaml'"), ("transfromer", "Did you mean 'transformer'")],
)
def test_rejects_circular_or_unknown_include(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        read_spec(write_spec(tmp_path, f"include: {name}"))


def test_imported_param_is_not_a_run_time_size(tmp_path):
    write_spec(tmp_path, "params: {width: 3}", "sizes.yaml")
    assert read_spec(write_spec(tmp_path, "import: sizes.yaml\ninputs:\n  x: f32[N, width]")).size_names == ("N",)


def test_states_start_as_zeros_and_update_simultaneously(tmp_path):
    text = """
        inputs: {x: f32}
        state:
          a: {type: f32, next: b}
          b: {type: f32, next: a + b + x}
        outputs: [b]
    """
    model = gpuplan.load(write_spec(tmp_path, text), device="numpy")
    assert [model(x=x)["b"].item() for x in (1, 0, 0, 0, 0, 0)] == [0, 1, 1, 2, 3, 5]


def test_debug_info_names_the_user_definitions(tmp_path):
    text = """
        import: nn
        inputs: {x: f32}
        blocks:
          layer(a, i):
            inner: silu(a)
            return: inner + i
        graph:
          y: repeat(layer, 2, x)
        outputs: [y]
    """
    graph = bind_spec(read_spec(write_spec(tmp_path, text)), None, {})
    origins = {(graph.debug_info[node].name, graph.debug_info[node].location.line) for node in graph.list_nodes()}
    assert origins == {("x", 3), ("layer[0].inner", 6), ("layer[0]", 7), ("layer[1].inner", 6), ("layer[1]", 7)}


TOY_SPEC = """
    checkpoint:
      hf: {architecture: toy, prefix: net., ignore: junk.*}
    params:
      width: {hf: [n_embd, sizes.width], gguf: toy.width}
      layers: {hf: kinds.length}
      gain: {hf: gain, default: 2 * width}
      mode: {hf: mode, default: plain, one_of: [plain, negated]}
    weights:
      w: {shape: [1, width], hf: layer.*.w}
      bias: {shape: width, hf: layer.*.bias, default: 0}
      grid: {shape: [width, 3], hf: grid.*.*, transposed: hf}
    blocks:
      layer(x, i): x * w[i][0] + bias[i]
    graph:
      y: repeat(layer, layers, gain) * (-1 if mode == 'negated' else 1) + grid[0][1][:, 2]
    outputs: [y]
"""
CONFIG = {"sizes": {"width": 2}, "kinds": ["a", "b"], "gain": None}
TENSORS = {
    "net.layer.0.w": [1, 2],
    "layer.1.w": [3, 4],
    "layer.1.bias": [10, 20],
    "grid.0.1": [[0, 0], [0, 0], [100, 200]],
    "net.junk.mask": [0],
}


def run_toy_model(directory, config, tensors):
    present_tensors = {name: value for name, value in (TENSORS | tensors).items() if value is not None}
    return gpuplan.load(
        write_checkpoint(directory, CONFIG | config, present_tensors), write_spec(directory, TOY_SPEC), "numpy"
    )()["y"].tolist()


@pytest.mark.parametrize(
    ("config", "expected"), [({}, [122, 252]), ({"gain": 0}, [110, 220]), ({"mode": "Negated"}, [78, 148])]
)
def test_params_and_weights_come_from_the_checkpoint(tmp_path, config, expected):
    assert run_toy_model(tmp_path, config, {}) == expected


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"sizes": {}}, {}, "spec.yaml:5: the checkpoint has no metadata key n_embd or sizes.width"),
        (
            {"mode": "odd"},
            {},
            "spec.yaml:8: metadata key mode is 'odd'; expected one of plain, negated",
        ),
        ({"gain": {"a": 1}}, {}, "spec.yaml:7: metadata key gain must be a number"),
        ({"n_embd": 2.5}, {}, "spec.yaml:10: a dimension must be an integer"),
        ({}, {"layer.1.w": None}, "spec.yaml:10: the checkpoint has no tensor net.layer.1.w"),
        ({}, {"layer.1.w": [1, 2, 3]}, r"spec.yaml:10: the tensor layer.1.w has shape \[3\]"),
        ({}, {"layer.2.w": [1, 2]}, "does not use the checkpoint's tensor layer.2.w"),
    ],
)
def test_rejects_mismatched_checkpoint(tmp_path, config, tensors, message):
    with pytest.raises(UserError, match=message):
        run_toy_model(tmp_path, config, tensors)


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("sizes.width]", "size.width]", "Did you mean 'sizes.width'"),
        ("hf: grid.*.*", "hf: gird.*.*", r"Did you mean 'grid\.\*\.\*'"),
        ("prefix: net., ", "", "has net.layer.0.w; add `prefix: net.`"),
        (", transposed: hf", "", "add or remove `transposed: hf`"),
        (" + bias[i]", "", "spec.yaml:11: .*layer.1.bias: it matches weight 'bias', but no expression reads it"),
        (", ignore: junk.*", "", "spec.yaml:9: .*net.junk.mask. Declare it under `weights`"),
    ],
)
def test_mismatched_spec_error_suggests_a_fix(tmp_path, original, replacement, message):
    spec = write_spec(tmp_path, TOY_SPEC.replace(original, replacement))
    with pytest.raises(UserError, match=message):
        gpuplan.load(write_checkpoint(tmp_path, CONFIG, TENSORS), spec, "numpy")()


def test_shadowed_library_param_is_not_read_from_checkpoint(tmp_path):
    sizes = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size", "num_attention_heads")
    write_checkpoint(tmp_path, dict.fromkeys(sizes, 2) | {"layer_norm_eps": 0.5}, {"w": [1]})
    text = "import: decoder\nweights: {w: {shape: 1, hf: w}}\ngraph: {y: eps * width}\noutputs: [y]\n"
    with pytest.raises(UserError, match=r"Did you mean 'layer_norm_eps'\? Define a param 'eps' in .*spec\.yaml"):
        gpuplan.load(tmp_path, write_spec(tmp_path, text), "numpy")()
    assert (
        gpuplan.load(tmp_path, write_spec(tmp_path, text + "params: {eps: {hf: layer_norm_eps}}"), "numpy")()["y"] == 1
    )


def test_rejects_longrope_without_factors(tmp_path):
    config = {"max_position_embeddings": 8, "rope_scaling": {"type": "longrope", "long_factor": [1, 2]}}
    text = "import: rotary\ngraph: {y: scaled_frequencies(4)}\noutputs: [y]"
    with pytest.raises(UserError, match="LongRoPE needs short_factor and long_factor"):
        gpuplan.load(write_checkpoint(tmp_path, config, {"w": [1]}), write_spec(tmp_path, text), "numpy")()


def test_error_names_unknown_architecture(tmp_path):
    with pytest.raises(UserError, match=r"architecture 'toy' .*llama.*--spec"):
        gpuplan.load(write_checkpoint(tmp_path, CONFIG, TENSORS), device="numpy")


@pytest.mark.parametrize("chunk_size", [1, 3, 512])
def test_kv_cache_retains_earlier_tokens(tmp_path, chunk_size):
    text = """
        params: {max_context: 128}
        inputs:
          tokens: i32[T]
          positions: i32[T]
        graph:
          rows: stack([tokens, positions, tokens * 0 + context], axis=1)[:, None]
          logits: attention(rows * 0, cache(rows), cache(rows), window=2)[:, 0]
        outputs: [logits]
    """
    token_ids = np.random.default_rng(0).integers(3, size=70)
    rows = np.stack([token_ids, np.arange(70), np.full(70, 128)], axis=1)
    pair_means = (rows + np.concatenate([rows[:1], rows[:-1]])) / 2
    assert_matches_numpy(
        gpuplan.load(write_spec(tmp_path, text), device="numpy").logits(token_ids, chunk_size), pair_means
    )
