"""Scans, sorts and scatters against NumPy, on both executors."""

import numpy as np
import pytest

from specs.support.errors import UserError
from tests.support.spec_helpers import assert_matches_numpy, evaluate_expression, evaluate_with_numpy

_rng = np.random.default_rng(0)
# Floats are multiples of 1/4, so that sums are exact in any order and sorts have ties.
ARRAYS = {
    "x": (_rng.integers(-20, 20, (3, 5, 19)) / 4).astype(np.float32),
    "long": (_rng.integers(-20, 20, 4100) / 4).astype(np.float32),
    "odd": np.array([np.nan, 1, np.inf, -0.0, np.nan, -np.inf, 0, np.inf, -0.0], np.float32),
    "n": np.array([5, 2**31 - 1, -(2**31), 2**24 + 1, 2**24, 5], np.int32),
    "p": _rng.random((4, 9)) < 0.5,
    "few": _rng.integers(0, 7, 4100, np.int32),
    "many": _rng.integers(0, 4200, 4100, np.int32),
    "empty": np.zeros((0, 3), np.float32),
}
BOTH_EXECUTOR_CASES = [
    *["cumsum(x, axis=1)", "cumsum(long)", "cumsum(p)", "cumsum(odd[1:4][::-1])"],
    *["sort(x)", "argsort(x, 1, 'stable')", "sort(odd)", "argsort(odd, stable=true)", "argsort(n, stable=true)"],
    *["bincount(few, minlength=9)", "bincount(few, long, 7)", "bincount(many, weights=long, minlength=4200)"],
    *["cumprod(few[:13] % 3 * 2 + 1, dtype=i32)", "cummin(x, 0) - x", "sort(n) // 2", "top_k(long, 5)[1]"],
    *["add_at(x[0], few[:50] - 4, x[1, 0])", "histogram(long, 7, [-3, 4.5])[0]"],
]
REFERENCE_ONLY_CASES = [
    *["cummax(x)", "cummax(p, 1)", "cumprod(x[0], 0)", "x[0].cumprod(0)", "cummin(empty, 0)"],
    *["top_k(x, 3, 1)[0]", "top_k(n, 6)[1]", "top_k(odd, 9)[1]", "top_k(p, 2)[0]", "top_k(x, 0)[1]"],
    *["top_k(stack([many, few]), 200)[1]", "top_k(long, 4100)[0]", "top_k(long * nan, 3)[1]"],
    *["add_at(few[:7], few[:12].reshape(3, 4), 2)", "add_at(x, [0, 0, -1], 0.5)", "add_at(x, few[:0], 1)"],
    *["histogram(x)[0]", "histogram(x)[1]", "histogram(empty, 3)[1]", "histogram(x * 0, 4)[0]"],
    *["histogram(astype(few / 10, f32), 10, [0, 1])[0]", "histogram(x, 5, weights=x * x)[0]"],
    *["cumsum(x)", "cumsum(x, -1)", "cumsum(x, 0, i32)", "cumsum(few)", "cumsum(p, 1, bool)", "cumsum(3)"],
    *["cumsum(empty, 0)", "cumsum(empty, 1)", "sort(empty)", "sort(empty, 0)", "argsort(empty)"],
    *["sort(x, axis=0)", "sort(x, axis=null)", "sort(n)", "sort(p)", "argsort(p, 0, stable=true)", "sort([3, 1, 2])"],
    *["bincount(many, minlength=4200)", "bincount(p[0], minlength=2)", "bincount(few[:0], minlength=3)"],
    "bincount(many, where(many == many[0], inf, long), 4200)",
]


@pytest.mark.parametrize("expression", BOTH_EXECUTOR_CASES + REFERENCE_ONLY_CASES)
def test_reference_executor_matches_numpy(tmp_path, expression):
    assert_matches_numpy(evaluate_expression(tmp_path, expression, ARRAYS), evaluate_with_numpy(expression, ARRAYS))


@pytest.mark.slow(ids="long")
@pytest.mark.parametrize("expression", BOTH_EXECUTOR_CASES)
def test_device_executor_matches_numpy(tmp_path, device, expression):
    assert_matches_numpy(
        evaluate_expression(tmp_path, expression, ARRAYS, device), evaluate_with_numpy(expression, ARRAYS)
    )


@pytest.mark.parametrize("bins", [0, 5, 4150])
@pytest.mark.parametrize("weights", ["null", "long"])
def test_bincount_counts_clipped_values_in_extra_bins(tmp_path, bins, weights):
    values = ARRAYS["many"] - 20
    is_in_range = (values >= 0) & (values < bins)
    expected = np.bincount(values[is_in_range], None if weights == "null" else ARRAYS["long"][is_in_range], bins)
    actual = evaluate_expression(
        tmp_path, f"bincount(clip(many - 19, 0, {bins + 1}), {weights}, {bins + 2})[1:-1]", ARRAYS
    )
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("add_at(x, few, 1)", "the input few holds the index 6, for an axis of length 3"),
        ("add_at(x, [3], 1)", "index 3 is out of range"),
        ("top_k(x, 20)", "k must be from 0 to the axis length 19"),
        ("histogram(x, 3, [1, 0])", "range must be finite with low <= high"),
        ("histogram(x, 0)", "bins must be at least 1"),
    ],
)
def test_rejects_invalid_arguments(tmp_path, expression, message):
    with pytest.raises(UserError, match=message):
        evaluate_expression(tmp_path, expression, ARRAYS)
