"""The `score`, `mask`, `sinks` and `selected` arguments of attention, against its dense formula."""

import numpy as np
import pytest

from specs.support.errors import SpecError
from tests.support.language_models import compute_logits_in_steps
from tests.support.spec_helpers import assert_matches_numpy, run_spec, write_spec

RNG = np.random.default_rng(0)
ARRAYS = {
    name: RNG.standard_normal(shape, np.float32)
    for name, shape in {"q": (7, 4, 8), "k": (7, 2, 8), "v": (7, 2, 3), "slopes": (4,), "table": (4, 5)}.items()
} | {"ids": np.array([0, 0, 1, 1, 1, 2, 5], np.int32)}
HEAD, QUERY, KEY = np.ogrid[:4, :7, :7]

ARRAY_SPEC = """
    import: [attention]
    inputs:
      q: f32[7, 4, 8]
      k: f32[7, 2, 8]
      v: f32[7, 2, 3]
      slopes: f32[4]
      table: f32[4, 5]
      ids: i32[7]
    blocks:
      same_document(head, query, key): ids[query] == ids[key]
      earlier(head, query, key): key < query
      add_slope(score, head, query, key): score + slopes[key]
      add_indirect(score, head, query, key): score + slopes[ids[key]]
      add_row(score, head, query, key): score + table[head][0]
      add_vector(score, head, query, key): score + slopes
      add_overflow(score, head, query, key): score + key * 1000000000
      nested(score, head, query, key): score + sum(attention(q, k, v, score=soft_cap(1)))
    graph:
      y: attention(q, k, v, {})
    outputs: [y]
"""

LANGUAGE_MODEL_SPEC = """
    import: [nn, attention]
    inputs:
      tokens: i32[T]
      positions: i32[T]
    blocks:
      add_token(score, head, query, key): score + tokens[minimum(key, 0)]
      add_count(score, head, query, key): score + key / T
    graph:
      table: cos(reshape(arange(128), [8, 16]) ** 1.5)
      h: split_heads(table[tokens], 8)
      shared: cache(h[:, :1])
      logits: join_heads({})
    outputs: [logits]
"""
TOKEN_IDS = [3, 1, 4, 1, 5, 2, 6]


def compute_dense_attention(q, k, v, modify=lambda scores: scores, is_visible=True, sinks=-np.inf):
    k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    weights = np.exp(modify(np.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5)) * is_visible
    denominators = weights.sum(-1, keepdims=True) + np.exp(np.reshape(sinks, (-1, 1, 1)))
    return np.einsum("hqk,khd->qhd", weights / np.maximum(denominators, 1e-30), v)


@pytest.mark.parametrize(
    ("arguments", "formula"),
    [
        ("score=soft_cap(0.5)", {"modify": lambda scores: 0.5 * np.tanh(scores / 0.5)}),
        ("score=soft_cap(null)", {}),
        ("score=alibi(slopes)", {"modify": lambda scores: scores - ARRAYS["slopes"][HEAD] * abs(QUERY - KEY)}),
        (
            "score=relative_bias(table)",
            {"modify": lambda scores: scores + ARRAYS["table"][HEAD, (KEY - QUERY).clip(-2, 2) + 2]},
        ),
        ("mask=prefix_mask(ids[5] + 1)", {"is_visible": (KEY < 3) | (KEY <= QUERY)}),
        ("mask=same_document", {"is_visible": ARRAYS["ids"][QUERY] == ARRAYS["ids"][KEY]}),
        ("mask=earlier", {"is_visible": KEY < QUERY}),  # the first query has no key
        (
            "causal=true, window=2, sinks=slopes",
            {"is_visible": (KEY == QUERY) | (KEY == QUERY - 1), "sinks": ARRAYS["slopes"]},
        ),
    ],
)
def test_attention_matches_dense_formula(tmp_path, arguments, formula):
    actual = run_spec(tmp_path, ARRAY_SPEC.format(arguments), **ARRAYS)["y"]
    assert_matches_numpy(actual, compute_dense_attention(*map(ARRAYS.get, "qkv"), **formula))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("score=add_slope", "index must be provably from -4 to 3 for 7 query and 7 key positions"),
        ("score=add_indirect", "index must be provably"),
        ("score=add_overflow", "i32 result must be provably valid"),
        ("score=add_row", "index all axes of an array at once"),
        ("score=add_vector", "must return a scalar"),
        ("score=nested", "cannot call attention"),
        ("score=tanh", "must be blocks, got the function tanh"),
        ("score=partial(tanh, x=1)", "block must be a block name"),
        ("score=partial(add_slope, slope=1)", "no such parameter"),
        ("mask=partial(add_slope, key=0)", "mask block must return bool"),
        ("sinks=table", r"sinks must be f32\[4\]"),
        ("selected=ids[:, None]", "selected requires a KV cache"),
    ],
)
def test_rejects_invalid_score_function(tmp_path, arguments, message):
    with pytest.raises(SpecError, match=message):
        run_spec(tmp_path, ARRAY_SPEC.format(arguments), **ARRAYS)


def test_cache_serves_several_readers_as_keys_and_values(tmp_path):
    expression = (
        "attention(h, shared, shared[..., :5], score=alibi([0.5, 0.25]), window=4)"
        " + attention(h, shared, shared, selected=positions[:, None] - [2, 0, -1, 5])[..., 3:]"
    )
    actual = compute_logits_in_steps(write_spec(tmp_path, LANGUAGE_MODEL_SPEC.format(expression)), TOKEN_IDS, (7, 1))
    h, distance = np.cos(np.arange(128).reshape(8, 16) ** 1.5)[TOKEN_IDS].reshape(7, 2, 8), QUERY - KEY
    bias, in_window = np.array([0.5, 0.25])[:, None, None] * distance, (distance >= 0) & (distance < 4)
    expected = compute_dense_attention(h, h[:, :1], h[:, :1, :5], lambda scores: scores - bias, in_window)
    expected += compute_dense_attention(h, h[:, :1], h[:, :1, 3:], is_visible=np.isin(distance, [0, 2, 5]))
    np.testing.assert_allclose(actual, [expected.reshape(7, -1)] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("attention(h, shared, shared, score=add_token)", "cross-token dependency"),
        ("attention(h, shared, shared, score=add_count)", "depends on the token count"),
        ("attention(h, shared, shared, sinks=sum(h, axis=[0, 2]))", "cross-token dependency"),
        ("attention(h, shared, shared, selected=positions[::-1, None])", "cross-token dependency"),
        ("attention(h, shared, shared[..., 1:])", "non-empty prefix of its last axis"),
        ("select_keys(h, h, 2, 4)", "k must be a whole cache"),
        ("select_keys(h, cache(h), 2, 4)", r"k of \[tokens, 1, size\]"),
        ("select_keys(h, shared, 2, 5)", "positive multiple of block_size"),
        ("select_keys(h, shared, 1, 2000)", "supports 1,024 blocks"),
        ("attention(h, shared, shared[0])", "non-empty prefix of its last axis"),
        ("attention(h, shared[..., :4], shared)", "only v may be a prefix"),
    ],
)
def test_rejects_invalid_cached_attention(tmp_path, expression, message):
    with pytest.raises(SpecError, match=message):
        compute_logits_in_steps(write_spec(tmp_path, LANGUAGE_MODEL_SPEC.format(expression)), TOKEN_IDS, (7,))


def test_selection_within_its_budget_gives_dense_attention(tmp_path):
    difference = "attention(h, shared, shared, selected=select_keys(h, shared, 2, 4)) - attention(h, shared, shared)"
    spec_path = write_spec(tmp_path, LANGUAGE_MODEL_SPEC.format(difference))
    for logits in compute_logits_in_steps(spec_path, TOKEN_IDS, (7, 1)):
        assert (np.abs(logits).max(axis=1) > 1e-4).tolist() == [False] * 5 + [True] * 2
