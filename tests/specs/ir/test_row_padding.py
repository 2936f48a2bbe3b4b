"""A padded graph gives the results of the graph for the exact row count, for any padding values."""

import os
import random

import numpy as np
import pytest

from specs.binding.binder import bind_spec, bind_symbolic
from specs.ir.row_padding import ROW_COUNT_INPUT, pad_rows
from specs.parser.spec_parser import read_spec
from specs.support.errors import SpecError
from tests.support.generators.random_chains import generate_chain
from tests.support.graphs import assert_close, run_reference
from tests.support.spec_helpers import write_spec

CAPACITY = 8
SPEC_COUNT = 10 * int(os.environ.get("GPUPLAN_TEST_GRAPHS", "24"))


def load_padded_graph(directory, lines, output):
    text = "import: [nn, numpy, attention]\ninputs:\n  x0: f32[T, 12]\n  ids: i32[T]\n"
    text += "blocks:\n  center(a): a - mean(a, 0) / 2\n"
    text += "  add_key_bias(score, head, query, key): score + sin(arange(1000))[key]\n"
    spec = read_spec(write_spec(directory, text + "\n".join(["graph:", *lines, f"outputs: [{output}]"])))
    try:
        return spec, pad_rows(*bind_symbolic(spec, None, {}, "T"), CAPACITY)
    except SpecError:
        return spec, None


def assert_padding_is_unread(spec, padded_graph):
    rng = np.random.default_rng(0)
    for row_count in (1, 5, 6, CAPACITY):
        inputs = {"x0": rng.normal(size=(CAPACITY, 12)), "ids": rng.integers(0, 3, CAPACITY)}
        inputs["x0"][row_count:], inputs["ids"][row_count:] = np.nan, 2**31 - 1
        exact_inputs = {name: array[:row_count] for name, array in inputs.items()}
        expected = run_reference(bind_spec(spec, None, {"T": row_count}), exact_inputs)
        actual = run_reference(padded_graph, {**inputs, ROW_COUNT_INPUT: row_count})
        for name in padded_graph.dynamic_rows.outputs:
            actual[name] = actual[name][: len(actual[name]) * row_count // CAPACITY]
        assert_close(actual, expected, 1e-6, spec.path.read_text())


@pytest.mark.parametrize(
    "expression",
    [
        "softmax(x0 @ ones([12, 3]))",
        "x0 - mean(x0, axis=0)",
        "std(x0) + max(x0) + argmin(x0) + sum(ids * 1000)",
        "x0.T @ x0 / T",
        "cumsum(x0, 0) * arange(T)[:, None]",
        "x0[:, 0] * arange(3)[ids] + (ids + 1)",
        "add_at(zeros([3, 12]), ids, x0) / maximum(bincount(ids, minlength=3), 1)[:, None]",
        "histogram(x0[:, 0], 4)[0]",
        "top_k(x0, 2)[0] + x0[arange(T), ids][:, None]",
        "astype(x0 * 10, i32)",
        "iterate(center, 3, x0)",
        "attention(x0.reshape(-1, 2, 3), x0.reshape(-1, 2, 3), -x0.reshape(-1, 2, 3), causal=true, window=3)",
        "attention(ones([3, 1, 12]), x0[:, None], x0[:, None])",
        "attention(x0[:, None], x0[:, None], x0[:, None], score=relative_bias([[1, 2, -3]]))",
    ],
)
def test_padded_graph_matches_exact_graph(tmp_path, expression):
    spec, padded_graph = load_padded_graph(tmp_path, [f"  y: {expression}"], "y")
    assert_padding_is_unread(spec, padded_graph)


@pytest.mark.parametrize(
    "expression",
    [
        "x0[::-1]",
        "x0[1:] - x0[:-1]",
        "sort(x0, 0)",
        "x0.T",
        "x0[ids]",
        "x0 @ x0.T",
        "x0 / sqrt(T)",
        "x0[:100]",
        "x0[-1]",
        "attention(x0[:, None], x0[:, None], x0[:, None], score=add_key_bias)",
    ],
)
def test_rejects_graphs_that_padding_would_change(tmp_path, expression):
    assert load_padded_graph(tmp_path, [f"  y: {expression}"], "y")[1] is None


@pytest.mark.slow
def test_random_padded_graphs_match_exact_graphs(tmp_path):
    padded_count = 0
    for seed in range(SPEC_COUNT):
        lines, _ = generate_chain(random.Random(seed), keeps_symbol=False)
        spec, padded_graph = load_padded_graph(tmp_path, lines, f"x{len(lines)}")
        if padded_graph:
            padded_count += 1
            assert_padding_is_unread(spec, padded_graph)
    assert padded_count > SPEC_COUNT // 5
