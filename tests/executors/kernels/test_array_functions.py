"""NumPy's functions on the device: at edge sizes, on a folded grid, and at special values."""

import json
from statistics import NormalDist

import numpy as np
import pytest

import gpuplan
from gpuplan.api import check_workloads, plan_check
from specs.support.errors import SpecError
from tests.support.spec_helpers import assert_matches_numpy, evaluate_expression, evaluate_with_numpy, write_spec

# Expressions of x: f32[N, 3], its column v, and u: u32[N]. Each is defined for every N.
EXPRESSIONS = [
    "stack([tan(x), arcsin(x), arccos(x), arctan(x), arctan2(x, x[::-1]), log1p(x), expm1(x)])",
    "stack([isnan(log(x)), isfinite(log(x))])",
    "stack([nansum(log(x), 0), nanmean(log(x), 0), prod(1 + x / 64, 0), norm(x, axis=0)])",
    "concatenate([diff(v), diag(x), diag(v[:5], 1)[0], tile(v, 2)])",
    "median(x, 1) + quantile(x, [0.2, 0.9], 1)",
    "searchsorted(sort(v), x, 'right')",
    "interp(x, [-0.5, 0, 0.7], [3, -1, 2])",
    "convolve(pad(v, [0, 1]), [1, -2, 0.5])",
    "take_along_axis(x, argsort(-x), 1)",
    "ifft(fft(x) * 1j) + irfft(rfft(x), 4)[:, 1:]",
    "segment_reduce(x, [0, len(x) // 3, len(x) // 3, len(x)])",
    "csr_matvec(v, argsort(v), minimum(arange(len(v) + 1) * 3, len(v)), v)",
    "fft(v, maximum(len(v), 1), norm='ortho')",
    "uniform(x, 2, size=x.shape, seed=1) + normal(size=x.shape, seed=2) * integers(-3, 9, size=x.shape, seed=3)",
    "((u << 13 ^ u >> 7) * 2654435761 - u // 3 + u % 10) >> (u & 63)",
]


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 1, 401])
def test_functions_match_numpy_and_pass_check_on_a_folded_grid(device, tmp_path, monkeypatch, size):
    """The grid limit is lowered, since 65,535 workgroups of each kernel take minutes on a software device."""
    monkeypatch.setattr("planner.codegen.templating.MAX_WORKGROUPS_PER_DIMENSION", 2)
    monkeypatch.setattr("gpuplan.runtime.plan_cache.MIN_CACHED_PLANNING_MS", np.inf)
    rng, names = np.random.default_rng(size), [f"y{index}" for index in range(len(EXPRESSIONS))]
    inputs = {"x": rng.uniform(-1, 1, (size, 3)).astype(np.float32), "u": rng.integers(0, 2**32, size, np.uint32)}
    lines = "".join(f"  {name}: {json.dumps(text)}\n" for name, text in zip(names, EXPRESSIONS, strict=True))
    text = f"inputs:\n  x: f32[N, 3]\n  u: u32[N]\ngraph:\n  v: x[:, 0]\n{lines}outputs: {names}"
    model = gpuplan.load(write_spec(tmp_path, f"import: [numpy, sparse]\n{text}"), device=device)
    outputs = model(**inputs)
    for name, expression in zip(names, EXPRESSIONS, strict=True):
        assert_matches_numpy(outputs[name], evaluate_with_numpy(expression, {**inputs, "v": inputs["x"][:, 0]}))
    if size > 1:  # otherwise `nanmean` gives NaN, which `check` reports
        workload = check_workloads.create_check_workload(model, inputs=inputs)
        assert plan_check.check_plan(model, workload).mismatch is None


@pytest.mark.parametrize(
    "expression",
    [
        "irfft(rfft(x) * 1j) + normal(x, seed=1) + median(x, 1)[:, None] + take_along_axis(x, argsort(x), 1)",
        "iterate(halve, 99, x, until=is_small) + segment_reduce(x, [0, 1, 1, 3, 4], axis=1) + prod(cos(x / 9), 0)",
        "abs(fft(x, axis=0)) + uniform(x[:, :1], seed=1)",
    ],
)
def test_calls_with_different_row_counts_match_reference(device, tmp_path, expression):
    """The row counts share a padded plan if padding provably leaves the outputs unchanged."""
    blocks = "blocks:\n  halve(a): a / 2\n  is_small(a): max(abs(a)) < 1\n"
    path = write_spec(
        tmp_path, f"import: [numpy]\ninputs:\n  x: f32[N, 4]\n{blocks}graph:\n  y: {expression}\noutputs: [y]"
    )
    model, reference = gpuplan.load(path, device=device), gpuplan.load(path, device="numpy")
    for row_count in (2, 6, 5):
        x = np.random.default_rng(row_count).standard_normal((row_count, 4), np.float32) * row_count
        assert_matches_numpy(model(x=x)["y"], reference(x=x)["y"])


def test_split_column_reduction_ignores_padding_rows(device, tmp_path, monkeypatch):
    monkeypatch.setattr("planner.rules.reductions.MIN_SPLIT_COLUMN_ELEMENTS", 64)
    text = "inputs:\n  x: f32[N, 3]\ngraph:\n  y: x * max(x, 0) + sum(x * x, 0)\noutputs: [y]"
    model = gpuplan.load(write_spec(tmp_path, text), device=device)
    for row_count in (307, 512, 263):
        x = -np.arange(3 * row_count, dtype=np.float32).reshape(-1, 3) % row_count - row_count
        assert_matches_numpy(model(x=x)["y"], x * x.max(0) + (x * x).sum(0))


def test_check_generates_valid_offsets_and_reports_no_mismatch_for_invalid_ones(device, tmp_path):
    text = "inputs:\n  x: f32[9]\n  offsets: i32[4]\ngraph:\n  y: segment_reduce(x, offsets)\noutputs: [y]"
    model = gpuplan.load(write_spec(tmp_path, text), device=device)
    workload = check_workloads.create_check_workload(model)
    expected = workload.generate_inputs()["x"].reshape(3, 3).sum(1)
    assert_matches_numpy(check_workloads.dump_values(model, workload, ["y"])["y"], expected)
    workload = check_workloads.create_check_workload(model, inputs={"x": np.arange(9), "offsets": [5, 9, 2, 7]})
    assert plan_check.check_plan(model, workload).mismatch is None


def test_decreasing_offsets_that_no_tile_reduces_are_a_run_time_error(device, tmp_path):
    """The search reads entry 2,048 first, so no tile reduces the segment that decreases."""
    offsets = np.where(np.arange(3001) % 2048, 9000, 0)
    with pytest.raises(SpecError, match="never decrease"):
        evaluate_expression(tmp_path, "segment_reduce(x, offsets)", {"x": np.ones(9000), "offsets": offsets}, device)


def test_math_functions_are_accurate_from_tiny_to_infinite_values(device, tmp_path):
    magnitudes = np.array([0, *np.geomspace(1e-15, 1e15, 61), *np.linspace(0.05, 0.999, 40), 1, np.inf, np.nan])
    arrays = {"x": np.concatenate([magnitudes, -magnitudes]).astype(np.float32)}
    expression = (
        "concatenate([arctan2(x[:, None], x), stack([arcsin(x), arccos(x), log1p(x), expm1(minimum(x, 5)), tan(x)])])"
    )
    actual = evaluate_expression(tmp_path, expression, arrays, device, import_libraries=True)
    np.testing.assert_allclose(actual, evaluate_with_numpy(expression, {"x": arrays["x"].astype(float)}), rtol=1e-6)


def test_erfinv_inverts_the_normal_distribution(device, tmp_path):
    x = np.array([*np.linspace(-0.99, 0.99, 50), *(1 - np.geomspace(2**-24, 0.01, 30)), 1, -1, 2], np.float32)
    expected = [NormalDist().inv_cdf((1 + value) / 2) / 2**0.5 for value in x[:-3].tolist()] + [np.inf, -np.inf, np.nan]
    for target in ("numpy", device):
        np.testing.assert_allclose(evaluate_expression(tmp_path, "erfinv(x)", {"x": x}, target), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("n << 30", "overflows i32"),
        ("prod(n * 1000)", "overflows i32"),
        ("sum(-astype(n, u32))", "overflows u32"),
        ("astype(n - 2.5, u32)", "outside the range of u32"),
        ("n[-astype(n, u32)]", "the index 2147483647"),
        ("quantile(n, n / 2)", "q must be from 0 to 1"),
        *((f"segment_reduce(n, {offsets})", "offsets must start at 0") for offsets in ("n + 1", "n // 2", "n * 4 % 7")),
    ],
)
def test_invalid_value_is_a_run_time_error(device, tmp_path, expression, message):
    n = np.array([1, 2, 3, 4] if "prod" in expression else [0, 1, 2, 3, 6], np.int32)
    for target in ("numpy", device):
        with pytest.raises(SpecError, match=message):
            evaluate_expression(tmp_path, expression, {"n": n}, target)
