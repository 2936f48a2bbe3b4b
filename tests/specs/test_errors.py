"""A spec error is reported with its file, line and cause."""

import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import gpuplan
from specs.support.errors import SpecError
from tests.support.spec_helpers import run_spec, write_spec

X = np.ones((2, 3), np.float32)


def assert_spec_error(action, path, line, cause):
    with pytest.raises(SpecError) as error_info:
        action()
    assert str(error_info.value).startswith(f"{path}:{line}: ")
    assert cause in error_info.value.message
    source_line = path.read_text().splitlines()[line - 1].strip().replace("\x07", "\\x07")
    assert str(error_info.value).splitlines()[1] == f"  {line} | {source_line}"


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("sqr(x)", "'sqr' is not defined. Did you mean 'sqrt'?"),
        ("np.exp(x)", "write exp with no 'np.'"),
        ("x * np.pi", "write pi with no 'np.'"),
        ("x +", "cannot parse the expression `x +`"),
        ("exp(x", "brackets do not match"),
        ("x) + (x", "brackets do not match"),
        ("exp(i for i in x)", "do not support comprehensions"),
        ("exp(**x)", "do not support argument unpacking"),
        ("__import__('os')", "'__import__' is not defined"),
        ("x.__class__", "no attribute '__class__'"),
        ("x.tolist()", "no method 'tolist'"),
        ("x(1)", "'x' is f32[2, 3], not a function"),
        ("exp", "not the function exp"),
        ("x + 'a'", "expected an array or a number, not 'a'"),
        ("b'a'", "invalid literal"),
        ("sort(x * 1j)", "expected real values, got c64[2, 3]"),
        ("x * 1j < 1", "less is not defined for complex values"),
        ("x << 1", "<< and >> require integer operands"),
        ("astype(x, u32) + arange(3)", "cannot combine u32 with i32[3]"),
        ("astype(x, u32) * -1", "does not fit in a u32"),
        ("fft(x[:, :0])", "the transform length must be from 1"),
        ("fft(x, norm='unit')", "norm must be 'backward', 'ortho' or 'forward'"),
        ("normal(size=3)", "missing a required argument: 'seed'"),
        ("normal(x, size=3, seed=0)", "exceed size=[3]"),
        ("integers(3, 3, seed=0)", "low must be less than high"),
        ("segment_reduce(x, [0.0, 2])", "offsets must be i32"),
        ("quantile(x, 50)", "q must be from 0 to 1"),
        ("1 // 0", "division by zero"),
        ("9 ** 99", "too large"),
        ("arange(3) + 2 ** 40", "does not fit in an i32"),
        ("2 ** arange(3)", "may overflow"),
        ("x + x.T", "shapes [2, 3] and [3, 2] do not broadcast"),
        ("x @ x", "the inner sizes 3 and 2 differ"),
        ("x @ 2", "use * for a scalar"),
        ("x > 0 & x < 1", "put comparisons in parentheses"),
        ("1 if x else 2", "on arrays use where"),
        ("x in [1]", "`in` requires a number"),
        ("sum(x, axes=1)", "sum(a, axis=null, keepdims=false): got an unexpected keyword argument 'axes'"),
        ("sum(x, axis=0, axis=1)", "twice"),
        ("sum(x, axis=2)", "axis 2 is out of range"),
        ("sum(x, axis=[0, -2])", "an axis is repeated"),
        ("sum(x, keepdims=1)", "keepdims must be true or false"),
        ("max(x, x)", "use maximum(a, b)"),
        ("max(x[:0])", "max of an empty axis"),
        ("reshape(x, [4, -1])", "cannot reshape f32[2, 3]"),
        ("reshape(x, [-1, -1])", "only one"),
        ("zeros(4 / 2)", "a dimension must be an integer"),
        ("transpose(x, [0])", "a permutation of all 2 axes"),
        ("concatenate([x, x.T])", "cannot concatenate f32[2, 3] and f32[3, 2]"),
        ("concatenate(x, x)", "expected a list"),
        ("stack([x, 1])", "cannot stack"),
        ("astype(x, 'f64')", "not an element type"),
        ("arange(0, 1, 0)", "step != 0, got 0, 1, 0"),
        ("arange(0, 2 ** 32, 2 ** 30)", "does not fit in an i32"),
        ("x[2]", "index 2 is out of range"),
        ("x[:, [[0], [3]]]", "index 3 is out of range"),
        ("x[0, 0, 0]", "3 indices are too many"),
        ("x[::0]", "step cannot be 0"),
        ("x[0.5]", "must be an integer"),
        ("x[x > 0]", "instead of a mask"),
        ("x[x]", "use astype"),
        ("einsum('ij,jk', x)", "requires 2 operands, got 1"),
        ("einsum('i', x)", "does not match the axes"),
        ("einsum('ij->k', x)", "each output subscript"),
        ("sort(x, kind='bubble')", "every sort is stable"),
        ("bincount(arange(3))", "requires minlength"),
        ("bincount(x, minlength=3)", "an i32 array with one axis"),
        ("bincount(arange(3), x, 3)", "weights must have the shape of x"),
        ("attention(x, x, x)", "requires [tokens, heads, size]"),
        ("attention(x[None], x[None], x[None], window=2)", "requires causal attention"),
        ("cache(x)", "needs a language model"),
        ("repeat(exp, 2, x)", "block must be a block name"),
        ("repeat(f, -1, x)", "0 or more"),
        ("f()", "f(a, b) is missing 'a'"),
        ("f(1, 2, 3)", "takes 2 arguments, not 3"),
        ("f(1, a=2)", "got 'a' twice"),
        ("f(1, c=2)", "no such parameter"),
        ("softmax(x)", "as in `import: [nn]`"),
        ("std(x)", "as in `import: [numpy]`"),
        ("x.var(0)", "Write var(x), with `import: [numpy]`"),
        ("x.exp()", "Write exp(x)."),
        ("x.size(0)", "Write x.size, with no parentheses"),
        ("x.flatten()", "Write reshape(x, -1)"),
        ("int(2.5)", "Write astype(x, i32)"),
        ("torch.exp(x)", "write exp with no 'torch.'"),
        ("X + 1", "Did you mean 'x'?"),
        ("x ^ 2", "a power is written **"),
        ("x if x.ndim == 3 else refuse('three axes, please')", "three axes, please"),
        ("y + 1", "circular definition of 'y'"),
    ],
)
def test_reports_expression_errors(tmp_path, expression, cause):
    text = f"inputs:\n  x: f32[2, 3]\nblocks:\n  f(a, b=1): a\ngraph:\n  y: {expression}\noutputs: [y]\n"
    path = write_spec(tmp_path, text)
    assert_spec_error(lambda: gpuplan.load(path, device="numpy")(x=X), path, 7, cause)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("grpah: {}", 2, "unknown key 'grpah' in a spec. Did you mean 'graph'?"),
        ("graph: [a]", 2, "'graph' must be a mapping"),
        ("graph:\n  y:", 3, "expected an expression"),
        ("graph:\n  my-name: 1", 3, "is not a valid identifier"),
        ("graph:\n  lambda: 1", 3, "is not a valid identifier"),
        ("params: {y: 1}\ngraph: {y: 2}", 3, "'y' is already defined on line 2"),
        ("graph:\n  y: a\n  a: b\n  b: y", 3, "y -> a -> b -> y"),
        ("graph: {z: 1}", 3, "the output 'y' is not defined"),
        ("inputs:\n  y: f64[3]", 3, "the element types are f32, i32, u32, c64 and bool"),
        ("params:\n  y: {}", 3, "a param needs a value"),
        ("params:\n  y: {hf: a}", 3, "param 'y' requires a checkpoint"),
        ("params:\n  y: {default: c, one_of: [a, b]}", 3, "the default must be one of a, b"),
        ("weights:\n  y: {hf: a}", 3, "needs a `shape`"),
        ("weights:\n  y: {shape: 1, hf: []}", 3, "a tensor name"),
        ("weights:\n  y: {shape: 1, hf: a.*, gguf: a}", 3, "the same number of *"),
        ("weights:\n  y: {shape: 1, hf: a, transposed: true}", 3, "must list file formats"),
        ("weights:\n  w: {shape: 1, hf: a.*}\ngraph: {y: w + 1}", 4, "needs an index: w[i]"),
        ("state:\n  y: {type: f32}", 3, "requires the keys `type` and `next`"),
        ("state:\n  y:\n    type: f32[2]\n    next: sum(y)", 5, "is f32[2], but next is f32[]"),
        ("blocks:\n  f: 1", 3, "invalid block signature 'f'"),
        ("blocks:\n  f(a, a): 1", 3, "duplicate parameter name"),
        ("blocks:\n  f(a): {b: a}", 3, "needs a `return:` line"),
        ("blocks:\n  f(a):\n    a: 1\n    return: a", 4, "'a' is a parameter"),
        ("blocks:\n  f(a): f(a)\ngraph: {y: f(1)}", 3, "circular definition of 'f'"),
        ("blocks:\n  f(a):\n    b: a[5]\n    return: b\ngraph: {y: f(ones(2))}", 4, "index 5 is out of range"),
        ("import: nn\ngraph:\n  y: softmax(ones(2), 3)", 4, "in softmax(...): axis 3 is out of range"),
        ("import: nn\ngraph:\n  y: rope(1, 2, 3)", 4, "in rope(...): 'context' is not defined"),
        ("import: nn, conv\ngraph: {y: 1}", 2, "Write multiple imports as a list"),
        ("graph:\n  y, z: top_k(ones(2), 1)", 3, "define one per line"),
        ("inputs:\n  y: f32[None, 3]", 3, "must be named, as in f32[N, 64]"),
        ("params:\n  y: {hf:key}", 3, "Put a space after the colon"),
        ("blocks:\n  def f(a): a", 3, "with no `def`"),
        ("blocks:\n  f(true): 1", 3, "is not a valid identifier"),
        ("graph:\n  y:\n    z: 1", 3, "check the indentation"),
        ("import: conv\ngraph:\n  y: conv2d(ones([1, 4, 4, 1]), ones([1, 1, 2, 2]), stride=-1)", 4, "at least 1"),
        ("import: conv\ngraph:\n  y: max_pool1d(ones([1, 4, 1]), 2, stride=0)", 4, "at least 1"),
        ("import: conv\ngraph:\n  y: avg_pool2d(ones([1, 4, 4, 1]), [2, 2, 2])", 4, "a list of two"),
        ("import: nnn\ngraph: {y: 1}", 2, "Did you mean 'nn'?"),
        ("import: spec.yaml\ngraph: {y: 1}", 2, "circular import of 'spec.yaml'"),
    ],
)
def test_reports_section_errors(tmp_path, text, line, cause):
    path = write_spec(tmp_path, f"{text}\noutputs: [y]\n")
    assert_spec_error(lambda: gpuplan.load(path, device="numpy")(), path, line, cause)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("inputs: {tokens: 'f32[T]'}\ngraph: {logits: tokens}", 2, "must declare `tokens: i32[T]`"),
        ("inputs: {tokens: 'i32[T]'}\ngraph: {logits: tokens}", 3, "logits must be f32[T, vocabulary]"),
        ("inputs: {tokens: 'i32[T]'}\ngraph: {logits: cache(ones(9))}", 3, "one row for each token"),
        ("inputs: {tokens: 'i32[T]'}\ngraph: {logits: cache(tokens) + 1}", 3, "only attention(...) and select_keys"),
        ("inputs: {tokens: 'i32[B, T]'}\ngraph: {logits: tokens}", 2, "packed along the axis T"),
    ],
)
def test_reports_language_model_errors(tmp_path, text, line, cause):
    path = write_spec(tmp_path, f"{text}\noutputs: [logits]\n")
    assert_spec_error(lambda: gpuplan.load(path, device="numpy").logits([0]), path, line, cause)


def test_error_in_import_names_imported_file(tmp_path):
    path = write_spec(tmp_path, "blocks:\n  f(a): a + missing", "mine.yaml")
    text = "import: mine.yaml\ngraph: {y: f(1)}\noutputs: [y]"
    assert_spec_error(lambda: run_spec(tmp_path, text), path, 3, "'missing' is not defined")


def test_error_in_block_shows_call_stack(tmp_path):
    write_spec(tmp_path, "blocks:\n  f(a): a[5]", "mine.yaml")
    with pytest.raises(SpecError) as error_info:
        run_spec(tmp_path, "import: mine.yaml\nblocks:\n  g(a): f(a) + 1\ngraph:\n  y: g(ones(2))\noutputs: [y]")
    path = tmp_path / "spec.yaml"
    callers = [f"  used by {path}:4 | g(a): f(a) + 1", f"  used by {path}:6 | y: g(ones(2))"]
    assert str(error_info.value).splitlines()[2:] == callers
    assert str(pickle.loads(pickle.dumps(error_info.value))) == str(error_info.value)


@pytest.mark.parametrize(
    ("module", "slow_modules"),
    [
        ("parser.spec_parser", "numpy|networkx|gguf"),
        ("binding.binder", "networkx|gguf"),
        ("binding.model_registry", "numpy|gguf"),
    ],
)
def test_validation_imports_no_slow_modules(module, slow_modules):
    program = f"import sys, specs.{module}; print(*sys.modules)"
    loaded_modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert f"specs.{module}" in loaded_modules
    assert not re.search(slow_modules, loaded_modules)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("graph:\n  y: 1\n  y: 2", 4, "duplicate key 'y'; first defined on line 3"),
        ("state:\n  y: {type: f32, next: maximum(y, 1)}", 3, "put quotes around a value that contains a comma"),
        ("graph: {y: maximum(1, 2)}", 2, "brackets do not match"),
        ("graph:\n  y: 010", 3, "leading zeros"),
        ("graph:\n  y: 1:4", 3, "cannot parse the expression `1:4`"),
        ("graph:\n  y: no", 3, "'no' is not defined"),
        ("graph:\n  y: ones(4)[1: 3]", 3, "put quotes around an expression that contains ': '"),
        ("graph:\n  y: [1, 2] * 3", 3, "or starts with ["),
        ("graph:\n  x: 1\n\ty: 1", 4, "indented with tabs, and others with spaces"),
        ("graph: {y: 1}\n```", 3, "Remove the lines of backticks"),
        ("graph:\n  x: 1\n  y = 2", 4, "Write `name: value`"),
        ("graph:\n  x = 1\n  y: 2", 4, "This line continues line 3"),
        ("graph:\n  x: 1\n   y: 2", 4, "This line continues line 3"),
        ("graph:\n  y: \u201cones(4)[1: 3]\u201d", 3, "Use straight quotes"),
        ("weights:\n  y: {shape: 1, hf: layers.{i}.w}", 3, "index is written *"),
        ("graph:\n  y: >\n    1 # one\n    + 2", 3, "cannot contain a # comment"),
        ("graph:\n  y: !!python/name:os.getcwd", 3, "YAML tags are not supported"),
        ("graph:\n  y: *missing", 3, "undefined YAML anchor 'missing'"),
        ("graph: &self\n  y: *self", 3, "undefined YAML anchor 'self'"),
        ("params: &base {a: 1}\ngraph:\n  <<: *base", 4, "merge keys (<<) are not supported"),
        ('graph:\n  y: "\\UFFFFFFFF"', 3, "an escape or a version is out of range"),
        ("graph:\n  y: \x07", 3, "U+0007"),
        ("graph: {y: 1}\n---\nspec: 1", 4, "a second one starts here"),
    ],
)
def test_reports_yaml_syntax_errors(tmp_path, text, line, cause):
    path = write_spec(tmp_path, f"{text}\noutputs: [y]\n")
    assert_spec_error(lambda: gpuplan.load(path, device="numpy")(), path, line, cause)


@pytest.mark.parametrize(
    ("text", "cause"), [("graph: {}", "starts with the line `spec: 1`"), ("spec: 2", "unsupported spec version 2")]
)
def test_rejects_missing_or_unsupported_version(tmp_path, text, cause):
    path = tmp_path / "spec.yaml"
    path.write_text(text)
    assert_spec_error(lambda: gpuplan.load(path), path, 1, cause)
