"""Scan, sort, scatter, segment and vectorized elementwise kernels, in each of their configurations."""

import math

import numpy as np
import pytest

from tests.support.graphs import assert_close, build_graph, run_plan, run_reference
from tests.support.spec_helpers import evaluate_expression

RNG = np.random.default_rng(0)


def assert_matches_reference(device, directory, expression, *hints, **inputs):
    """Compare with zero tolerance: `inputs` are small integers, so the order of operations does not matter."""
    declarations = "".join(f"  {name}: {x.dtype.kind}32{list(x.shape)}\n" for name, x in inputs.items())
    graph = build_graph(directory, f"inputs:\n{declarations}graph:\n  y: {expression}\n  z: y > 3\noutputs: [y, z]")
    assert_close(run_plan(device, graph, inputs, *hints), run_reference(graph, inputs), 0)


@pytest.mark.parametrize("shape", [(3,), (67, 5), (5, 64), (3, 1031), (2, 4096), (263_171,)])
@pytest.mark.parametrize(("device_fixture", "vec4_count"), [("device", 4), ("minimal_device", 1)])
def test_scan_matches_reference(request, tmp_path, device_fixture, vec4_count, shape):
    device = request.getfixturevalue(device_fixture)
    hint = f"use(y, scan, threads=128, quads={vec4_count}, subgroup={device.profile.subgroup})"
    assert_matches_reference(device, tmp_path, "cumsum(x * 2, -1)", hint, x=RNG.integers(-9, 10, shape).astype(float))


@pytest.mark.parametrize("expression", ["sort(x)", "argsort(x)"])
@pytest.mark.parametrize("shape", [(2,), (67, 15), (3, 448), (2, 449), (2243,)])
def test_sort_matches_reference(minimal_device, tmp_path, expression, shape):
    x = RNG.choice([*range(-30, 30), 2**31 - 1, -(2**31)], shape)
    assert_matches_reference(minimal_device, tmp_path, expression, "use(y, sort, threads=64)", x=x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "values"),
    [("sort(x)", [*np.arange(-30, 30) * 1.1e-3, np.nan, np.inf, -0.0]), ("argsort(x)", np.arange(-30, 30) * 71582788)],
)
def test_radix_sort_matches_reference(device, tmp_path, expression, values):
    if not 1 < device.profile.subgroup <= 32:
        pytest.skip("the variant requires subgroups of at most 32 lanes")
    x = RNG.choice(values, (2, 1301))
    x = x.astype(np.float32) if x.dtype.kind == "f" else x
    graph = build_graph(tmp_path, f"inputs:\n  x: {x.dtype.kind}32[2, 1301]\ngraph:\n  y: {expression}\noutputs: [y]")
    actual = run_plan(device, graph, {"x": x}, "use(y, radix_sort, threads=128, items=4)")["y"]
    assert actual.tobytes() == run_reference(graph, {"x": x})["y"].tobytes()  # zeros keep their signs and their order


@pytest.mark.parametrize(
    ("reduction", "shape", "dtype", "hint"),
    [("sum", (), float, "threads=64, items=4"), ("max", (2,), int, "threads=128, items=8")],
)
def test_segment_reduction_matches_reference_on_skewed_segments(
    minimal_device, tmp_path, reduction, shape, dtype, hint
):
    lengths = [*[0] * 300, *RNG.permutation([20_000, 9000, 127, 128, 129, *RNG.integers(0, 9, 500)]), *[0] * 200]
    offsets, x = np.cumsum([0, *lengths]), RNG.integers(-99, 99, (sum(lengths), *shape)).astype(dtype)
    expression = f"segment_reduce(x * 2, offsets, '{reduction}')"
    assert_matches_reference(minimal_device, tmp_path, expression, f"use(y, segments, {hint})", x=x, offsets=offsets)


@pytest.mark.parametrize(("bin_count", "is_private"), [(5, 1), (4999, 0)])
@pytest.mark.parametrize("dtype", [int, float])
def test_scatter_matches_reference(minimal_device, tmp_path, bin_count, is_private, dtype):
    rows, x = RNG.integers(-bin_count, bin_count, 7001), RNG.integers(-99, 99, (7001, 3)).astype(dtype)
    hint = f"use(y, scatter, private={is_private}, rounds=4, quads={1 + 3 * is_private})"
    assert_matches_reference(
        minimal_device, tmp_path, f"add_at(zeros([{bin_count}, 3], i32), rows + 0, x)", hint, rows=rows, x=x
    )


def test_float_bincount_is_exact_and_order_independent(device, tmp_path):
    bins = RNG.integers(0, 60, 5000, np.int32)
    weights = (RNG.standard_normal(5000) * 10.0 ** (bins + RNG.integers(-2, 2, 5000) - 30)).astype(np.float32)
    for bin_index, terms in enumerate([[np.inf], [-np.inf], [np.inf, -np.inf], [np.nan]]):
        weights[np.flatnonzero(bins == bin_index)[: len(terms)]] = terms
    sums = [
        evaluate_expression(tmp_path, "bincount(b, w, 61)", {"b": bins[order], "w": weights[order]}, device)
        for order in (slice(None), RNG.permutation(5000))
    ]
    np.testing.assert_array_equal(*sums)
    np.testing.assert_array_equal(sums[0][:4], [np.inf, -np.inf, np.nan, np.nan])
    np.testing.assert_allclose(
        sums[0][4:], [math.fsum(weights[bins == bin_index]) for bin_index in range(4, 61)], rtol=2e-7
    )


@pytest.mark.parametrize(("shape", "vec4_count"), [((257, 257), 4), ((260, 256), 1)])
def test_vectors_variant_matches_reference(device, tmp_path, shape, vec4_count):
    x, w = RNG.integers(-9, 9, shape), RNG.integers(-9, 9, shape[1]).astype(float)
    assert_matches_reference(device, tmp_path, "x * w + x[::-1]", f"use(y, vectors, quads={vec4_count})", x=x, w=w)


@pytest.mark.parametrize("shape", [(1, 260, 256), (3, 131, 173)])
def test_transpose_variant_matches_reference(device, tmp_path, shape):
    x, w = RNG.integers(-9, 9, shape), RNG.integers(-9, 9, shape[1]).astype(float)
    assert_matches_reference(device, tmp_path, "transpose(x, [0, 2, 1]) * w", "use(y, transpose)", x=x, w=w)


@pytest.mark.slow
def test_scan_matches_reference_above_grid_dimension_limit(device, tmp_path):
    x = RNG.integers(-9, 10, (65_537, 260), np.int32)
    assert_matches_reference(device, tmp_path, "cummax(x, 1)", "use(y, scan, threads=128, quads=1)", x=x)
