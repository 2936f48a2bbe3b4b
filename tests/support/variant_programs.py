"""Small programs that together cover every configuration of every variant, except those specific to language models."""

import re
from types import SimpleNamespace

import numpy as np

from planner.compiler import compile_graph
from tests.support.graphs import build_graph, make_compile_options, make_int8_exact_array
from tests.support.tile_forcing import generate_variant_hints

WEIGHT_SHAPES = {"w": (45, 256), "experts": (3, 22, 256)}
# (expression, input shapes, hints). Without hints, every category of kernel for y is forced.
VARIANT_CASES = {
    "matmul": ("x @ w.T", {"x": (9, 256)}, []),
    "grouped": (
        "sum(experts[astype(x[:, :2] > 0, i32)] * x[:, None, None, :], axis=-1)",
        {"x": (9, 256)},
        ["use(y, grouped, tokens=8, rows=2)"],
    ),
    "rows": ("x - max(x, axis=1, keepdims=true)", {"x": (3, 1040)}, []),
    "functions": (
        "tanh(x) + sigmoid(x) + x ** 3 + 2 ** x + max(where(x > 0, x, -inf))",
        {"x": (16,)},
        ["use(y, rows)"],
    ),
    "vectors": ("x * 2 + x[::-1]", {"x": (272, 257)}, ["use(y, vectors)"]),
    "attention": ("attention(q, k, k[::-1])", {"q": (3, 4, 16), "k": (131, 2, 16)}, []),
    "scan": ("cumsum(x, 1)", {"x": (2, 4112)}, ["use(y, scan, threads=128, quads=1)"]),
    "sort": ("argsort(x)", {"x": (1200,)}, ["use(y, sort, threads=64)"]),
    "segments": ("segment_reduce(x, minimum(arange(66) ** 2, 4112))", {"x": (4112,)}, ["use(y, segments, threads=64)"]),
    "fft": ("max(fft(x).real, axis=1)", {"x": (4, 60)}, ["use(y, fft)"]),
    "random": ("arctan2(normal(x, seed=1), x)", {"x": (16,)}, ["use(y, rows)"]),
    "few bins": ("bincount(astype(x > 0, i32), x, 5)", {"x": (4000,)}, ["use(y, scatter, private=1)"]),
    "many bins": ("bincount(astype(x > 0, i32), x, 49999)", {"x": (4000,)}, ["use(y, scatter, private=0)"]),
}


def build_forced_plans(directory, profile, case_name):
    """Return the graph, inputs and forced plans of `VARIANT_CASES[case_name]`."""
    expression, shapes, hints = VARIANT_CASES[case_name]
    declarations = "".join(f"  {name}: f32{list(shape)}\n" for name, shape in shapes.items())
    weights = {name: (shape, "Q4_K") for name, shape in WEIGHT_SHAPES.items() if re.search(rf"\b{name}\b", expression)}
    graph = build_graph(directory, f"inputs:\n{declarations}graph:\n  y: {expression}\noutputs: [y]", weights or None)
    hints = hints or generate_variant_hints(SimpleNamespace(profile=profile), graph, "y")
    plans = [compile_graph(graph, profile, make_compile_options(hint)) for hint in hints]
    rejected_hints = [report for plan in plans for report in plan.hint_reports if report.rejection_reason]
    assert not rejected_hints, rejected_hints
    rng = np.random.default_rng(0)
    return graph, {name: make_int8_exact_array(rng, shape) for name, shape in shapes.items()}, plans
