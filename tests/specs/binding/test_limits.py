"""Exceeding a limit raises an error that names it, within the time limit."""

from dataclasses import replace

import pytest

import gpuplan
from benchmarks.synthetic import MODEL_SHAPES, write_synthetic_model
from specs.binding.binder import bind_spec
from specs.checkpoints.checkpoint import Checkpoint
from specs.parser.spec_parser import read_spec
from specs.support.errors import UserError
from tests.support.graphs import write_random_tensor
from tests.support.spec_helpers import run_spec, write_spec
from tests.support.time_limits import assert_within_time_limit


def format_definition_chain(first_expression, template, definition_count):
    """Return a graph section with the definitions a0 to y, each `template` applied to the previous one."""
    lines = "".join(
        f"  a{index + 1}: {template.format(f'a{index}', index=index + 1)}\n" for index in range(definition_count)
    )
    return f"graph:\n  a0: {first_expression}\n{lines}  y: a{definition_count}\n"


def format_repeat_spec(body, start="1"):
    return f"blocks:\n  f(a, i): {body}\ngraph:\n  y: repeat(f, 10 ** 9, {start})\n"


EXPANSION_ERROR = "more than 150,000 operations"
LIMITS = {
    "bytes": ("#" * 300_000, "exceeds the spec size limit"),
    "items": ("hints: [" + "a," * 30_000 + "]", "more than 20,000 items"),
    "aliases": (format_definition_chain("&a0 [1, 1]", "&a{index} [*{0}, *{0}]", 60), "more than 20,000 items"),
    "aliases of a long text": (format_definition_chain("&long " + "1" * 9000, "*long", 2000), "more than 20,000 items"),
    "YAML's depth": ("hints: " + "[" * 50_000, "nested more than 32 deep"),
    "an expression's length": ("graph:\n  y: " + "1+" * 6000 + "1", "at most 10,000 characters"),
    "an expression's depth": ("graph:\n  y: " + "1+" * 200 + "1", "depth exceeds the limit of 100"),
    "Python's depth": ("graph:\n  y: " + "-" * 9000 + "1", "nested too deeply"),
    "a name": ("graph:\n  " + "a" * 1001 + ": 1", "at most 1000 characters"),
    "string list length": ("checkpoint: {hf: {prefix: [" + "a," * 65 + "]}}\ngraph: {y: 1}", "at most 64 strings"),
    "nested powers": ("graph:\n  y: 10 ** 10 ** 10", "too large"),
    "a long cycle": (format_definition_chain("y", "{}", 3000), "circular definition"),
    "calls": ("blocks:\n  f(g): g(g)\ngraph: {y: f(f)}", "more than 32 deep"),
    "empty repeats": (format_repeat_spec("a"), EXPANSION_ERROR),
    "repeats on arrays": (format_repeat_spec("mean(a * a, axis=0) + a", "ones([2, 2])"), EXPANSION_ERROR),
    "repeats of a power": (format_repeat_spec("a ** 63", "ones(2)"), EXPANSION_ERROR),
    "repeats of a sort": (format_repeat_spec("sort(a)", "ones(2 ** 30)"), EXPANSION_ERROR),
    "repeats on many axes": (format_repeat_spec("pad(a, 0) + i", f"ones({[2] * 16})"), EXPANSION_ERROR),
    "repeats of a long list": (format_repeat_spec("a + big", "ones(2000)") + f"  big: {[1] * 2000}", EXPANSION_ERROR),
    "a list's length": (format_definition_chain("[1]", "{0} + {0}", 60), "at most 4,096 elements"),
    "a list's nested elements": (format_definition_chain("[1]", "[{0}, {0}]", 60), "at most 4,096 elements"),
    "a list's depth": (format_definition_chain("[1]", "[{}]", 60), "depth exceeds the limit of 16"),
    "integer magnitude": (format_definition_chain("3", "{0} * {0}", 60), "too large"),
    "axes": (f"graph:\n  y: zeros({[1] * 17})", "at most 16 axes"),
    "an axis": ("graph:\n  y: zeros(2 ** 31)", "from 0 to 2,147,483,647"),
    "a joined axis": (format_definition_chain("ones(2)", "concatenate([{0}, {0}])", 80), "from 0 to 2,147,483,647"),
    "arange": ("graph:\n  y: arange(0, 1e300, 1e-300)", "at most 2,147,483,647 elements"),
    "elements": ("graph:\n  y: sum(ones([2 ** 30, 1]) * ones(2 ** 30))", "too large"),
    "top_k": ("graph:\n  y: top_k(zeros([2 ** 16, 2 ** 16]), 2)[0]", "at most 2,147,483,647 elements"),
    "histogram": ("graph:\n  y: histogram(zeros([2 ** 16, 2 ** 16]))[0]", "at most 2,147,483,647 elements"),
    "an output": ("graph:\n  y: zeros([2 ** 20, 2 ** 20])", "at most 2,147,483,647 elements"),
    "einsum": ("graph:\n  y: einsum('" + "," * 32 + "'" + ", 1" * 33 + ")", "from 1 to 32 arrays"),
}


def assert_rejected_within_time_limit(directory, text, message):
    with assert_within_time_limit(), pytest.raises(UserError, match=message):
        run_spec(directory, f"outputs: [y]\n{text}")


@pytest.mark.parametrize("limit", LIMITS)
def test_rejects_spec_that_exceeds_limit(tmp_path, limit):
    assert_rejected_within_time_limit(tmp_path, *LIMITS[limit])


def test_rejects_too_many_imports(tmp_path):
    for index in range(70):
        write_spec(tmp_path, f"import: {index + 1}.yaml", f"{index}.yaml")
    assert_rejected_within_time_limit(tmp_path, "import: 0.yaml\ngraph: {y: 1}", "at most 64 files")


@pytest.mark.parametrize(
    ("text", "message"),
    [("#" * 100_000, "including imports"), (format_definition_chain("1", "{}", 4000), "more than 20,000 items")],
    ids=["bytes", "items"],
)
def test_imported_files_share_the_limits(tmp_path, text, message):
    for index in range(3):
        write_spec(tmp_path, text, f"{index}.yaml")
    assert_rejected_within_time_limit(tmp_path, "import: [0.yaml, 1.yaml, 2.yaml]\ngraph: {y: 1}", message)


@pytest.mark.slow
def test_llama_with_256_layers_binds_and_plans(tmp_path):
    path = tmp_path / "deep.gguf"
    write_synthetic_model(path, replace(MODEL_SHAPES["tiny"], layer_count=256), "q8_0", sparse=True)
    assert gpuplan.load(path).explain(profile="h100").as_dict()["dispatches"] > 256


@pytest.mark.parametrize(("tensor_count", "limit"), [(1, "150,100"), (2000, "300,000")])
def test_only_distinct_tensors_raise_the_expansion_limit(tmp_path, tensor_count, limit):
    tensor = write_random_tensor(tmp_path, "w", (1,), "F32")
    tensors = {f"w.{index}": tensor for index in range(tensor_count)}
    text = "weights: {w: {shape: 1, gguf: w.*}}\noutputs: [y]\n" + format_repeat_spec(f"w[i % {tensor_count}]")
    spec = read_spec(write_spec(tmp_path, text))
    with assert_within_time_limit(), pytest.raises(UserError, match=f"more than {limit} operations"):
        bind_spec(spec, Checkpoint("gguf", tmp_path, "test", {}, tensors), {})


def test_accepts_long_chain_of_calls(tmp_path):
    assert (
        run_spec(
            tmp_path, f"outputs: [y]\nblocks:\n  f(a): a + 1\n{format_definition_chain('zeros(1)', 'f({})', 4000)}"
        )["y"]
        == 4000
    )
