"""A language model's spec is rejected if a token's logits would depend on the other tokens in its step."""

import shutil
from unittest import mock

import pytest

import gpuplan
from specs.binding import binder
from specs.ir.batch_metadata import BatchShape
from specs.parser.spec_parser import read_spec
from specs.support.errors import SpecError
from tests.support.language_models import compute_logits_in_steps
from tests.support.spec_helpers import assert_matches_numpy, write_spec

SPEC = """
    import: [nn, numpy]
    inputs:
      tokens: i32[T]
      positions: i32[T]
    blocks:
      project(a): tanh(a @ table)
      add_embedding(a): tanh(a + table[tokens][:, 0, None])
    graph:
      table: cos(reshape(arange(64), [8, 8]) ** 1.5)
      x: table[tokens]
      h: split_heads(x, 4)
      logits: {}
    outputs: [logits]
"""
TOKEN_IDS = [3, 1, 4, 1, 5]


def compute_logits(directory, expression, *step_sizes):
    return compute_logits_in_steps(write_spec(directory, SPEC.format(expression)), TOKEN_IDS, step_sizes)


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ("join_heads(attention(h, h, h))", "without a KV cache"),
        ("join_heads(attention(h, h, h, causal=true))", "without a KV cache"),
        ("softmax(x @ x.T) @ x", "cross-token dependency"),
        ("x - mean(x)", "cross-token dependency"),
        ("softmax(x, axis=0)", "cross-token dependency"),
        ("cumsum(x, axis=0)", "cross-token dependency"),
        ("x[::-1]", "cross-token dependency"),
        ("x[positions - 1]", "cross-token dependency"),
        ("pad(x, [[1, 0], [0, 0]])[:-1]", "cross-token dependency"),
        ("join_heads(rope(h, arange(T), [1, 0.1]))", "use the input `positions"),
        ("x + sin(arange(800).reshape(100, 8))[:T]", "use the input `positions"),
        ("x / T", "depends on the token count"),
        ("x * x.shape[0] ** -0.5", "depends on the token count"),
        ("x * (positions % T)[:, None]", "depends on the token count"),
        ("join_heads(attention(h, cache(h), cache(h), scale=1 / T))", "depends on the token count"),
        ("join_heads(attention(h, cache(h), cache(h), window=T))", "depends on the token count"),
        ("iterate(project, T, x)", "depends on the token count"),
        ("x if T < 10 else -x", "depends on the token count"),
        ("where(len(x) > 10, x, -x)", "depends on the token count"),
        ("x * (T // 10 and 2)", "depends on the token count"),
        ("x * minimum(T, 4)", "depends on the token count"),
        ("x * (1 + T // 100)", "depends on the token count"),
        ("x if T < 200 else -x", "depends on the token count"),
        ("x if T != 6 else -x", "depends on the token count"),
        ("4 * x * minimum(T, 4)", "depends on the token count"),
        ("x * 67 * T", "depends on the token count"),
        ("repeat(project, T, x)", "depends on the token count"),
        ("x + table[T % 8]", "depends on the token count"),
        ("x + sin(arange(8000).reshape(1000, 8))[T]", "depends on the token count"),
        ("x + sum(table[:T], 0)", "depends on the token count"),
        ("x * sum(x[:, :T], -1, keepdims=true)", "depends on the token count"),
        ("transpose(h, [1, 0, 2]).reshape(T, -1)", "move the axis T with transpose"),
        ("x.reshape(2, T, 4).sum(0)", "move the axis T with transpose"),
        ("concatenate([x, -x]).reshape(T, 16)", "move the axis T with transpose"),
        ("concatenate([x, -x])[::2]", "cross-token dependency"),
        ("(x.reshape(-1) + x.T.reshape(-1)).reshape(T, 8)", "cross-token dependency"),
        ("roll(x, 1)", "cross-token dependency"),
        ("x + add_at(zeros([T, 8]), tokens * 0, x)", "cross-token dependency"),
        ("x.reshape(-1)[arange(T * 8) - 1].reshape(T, 8)", "cross-token dependency"),
        ("x * x.reshape(-1)[arange(T)][:, None]", "cross-token dependency"),
        ("x * x.reshape(-1)[tokens][:, None]", "cross-token dependency"),
        ("top_k(x.T.reshape(T, 8, 1), 1)[0][..., 0]", "move the axis T with transpose"),
        ("abs(x) ** (T / 2)", "depends on the token count"),
        ("abs(x) ** T", "depends on the token count"),
        ("x if T != 67 else -x", "depends on the token count"),
        ("x if x.shape == [1, 8] else -x", "depends on the token count"),
        ("x * sum(ones(T))", "depends on the token count"),
        ("x[-1000:]", "cross-token dependency"),
        ("x / len(x[1:])", "cross-token dependency"),
    ],
)
def test_rejects_cross_token_dependencies_outside_the_state(tmp_path, logits, message):
    with pytest.raises(SpecError, match=f"spec.yaml:13: .*{message}"):
        compute_logits(tmp_path, logits, 1)


@pytest.mark.parametrize(
    "logits",
    [
        "x * x[arange(T), tokens][:, None] + zeros([T, 8])",
        "top_k(x, 3)[0] + cumsum(sort(x), -1)[:, ::-3]",
        "join_heads(attention(h, split_heads(table, 4), split_heads(table, 4)))",
        "join_heads(attention(h[:, :, None], h[:, :, None], h[:, :, None]))",
        "sum(einsum('ti,tj->tij', x, x), axis=1)",
        "iterate(project, 3, x)",
        "-x if x.shape[1] > 4 and len(x) == T else x",
        "sin(x[:, :1] * arange(67))",
        "x.reshape(T, 2, 4).reshape(T, -1) * 67 / x.shape[1]",
        "x * x.reshape(T * 8)[arange(T) * 8][:, None]",
        "x * x.reshape(-1)[3::8][:, None]",
        "concatenate([x, -x])[T:]",
        "sin(transpose(h, [1, 0, 2]).reshape(-1, 4)).reshape(2, T, 4).transpose(1, 0, 2).reshape(T, 8)",
        "top_k(transpose(h, [1, 2, 0]), 2, axis=1)[0].reshape(4, T).T",
        "iterate(add_embedding, 3, zeros([1, 8])) * 2",
    ],
)
def test_accepts_operations_within_each_token(tmp_path, logits):
    assert_matches_numpy(*compute_logits(tmp_path, logits, 1, len(TOKEN_IDS)))


def test_batch_binder_caches_graph_per_token_count(tmp_path):
    bind_step = binder.create_batch_binder(read_spec(write_spec(tmp_path, SPEC.format("x"))), None)
    bind_step(BatchShape(1, 1, 64, 1))
    with mock.patch.object(binder, "Binder", wraps=binder.Binder) as binder_class:
        for token_count in (2, 16, 16, 512):
            bind_step(BatchShape(token_count, 1, 64, 1))
    assert [call.args[2]["T"] for call in binder_class.call_args_list] == [2, 16, 512]


@pytest.mark.parametrize("shape", ["mistral-7b", "tiny-moe", "gemma-3-4b", "phi-4-mini", "mixtral-8x7b"])
@pytest.mark.slow(except_ids="tiny-moe")
def test_accepts_a_copy_of_a_bundled_spec(tmp_path, get_model_file, shape):
    bundled_model = gpuplan.load(path := get_model_file(shape, "q4_k_m", sparse=True))
    copy = gpuplan.load(path, shutil.copy(bundled_model.spec.path, tmp_path))
    assert bundled_model.spec.is_bundled and not copy.spec.is_bundled
    batch = BatchShape(1, 1, 64, 1)
    copy_graph, bundled_graph = (
        binder.bind_batch(model.spec, model.checkpoint, batch) for model in (copy, bundled_model)
    )
    assert copy_graph.outputs == bundled_graph.outputs
