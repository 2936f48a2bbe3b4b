"""Measures how two arrays differ."""

import numpy as np

from executors.interface import Array
from executors.verification.check_result import ElementMismatch

MAX_ROUNDING_ERROR = 2 / 127  # relative to the largest value: two steps of an int8 code


def _compute_absolute_errors(actual: Array, expected: Array) -> Array:
    """Return `abs(actual - expected)`, or 0 where `expected` is not finite, because WGSL leaves those undefined."""
    with np.errstate(all="ignore"):
        errors = np.abs(actual.astype(np.float64) - expected)
    return np.where(np.isfinite(expected), np.where(np.isnan(errors), np.inf, errors), 0)


def compute_max_abs(array: Array) -> float:
    """Return the largest magnitude among the finite elements of `array`, or 0 if there is none."""
    return float(np.max(np.abs(array.astype(np.float64)), where=np.isfinite(array), initial=0))


def compute_relative_error(actual: Array, expected: Array) -> float:
    """Return the largest absolute error, divided by the largest finite magnitude in `expected`."""
    return float(_compute_absolute_errors(actual, expected).max(initial=0)) / (compute_max_abs(expected) or 1)


def count_large_errors(actual: Array, expected: Array) -> int:
    """Count the differing integers, or the floats that differ by more than rounding to int8 explains."""
    threshold = MAX_ROUNDING_ERROR * compute_max_abs(expected) if expected.dtype.kind == "f" else 0
    return int((_compute_absolute_errors(actual, expected) > threshold).sum())


def find_worst_mismatch(
    actual: Array, expected: Array, error_bound: Array | float
) -> tuple[ElementMismatch, int] | None:
    """Return the element with the largest error above `error_bound`, and the number of such elements."""
    errors, error_bound = _compute_absolute_errors(actual, expected), np.broadcast_to(error_bound, expected.shape)
    mismatch_mask = errors > error_bound
    if not mismatch_mask.any():
        return None
    index = find_argmax_index(np.where(mismatch_mask, errors, 0))
    worst_element = ElementMismatch(index, float(actual[index]), float(expected[index]), float(error_bound[index]))
    return worst_element, int(mismatch_mask.sum())


def find_argmax_index(array: Array) -> tuple[int, ...]:
    """Return the multidimensional index of the first maximum of `array`."""
    return tuple(map(int, np.unravel_index(np.argmax(array), array.shape)))


def describe_mismatch(
    mismatch: tuple[ElementMismatch, int], element_count: int, actual_label: str, expected_label: str
) -> dict[str, str]:
    """Return the `Mismatch.details` entries for `mismatch`, a result of `find_worst_mismatch`."""
    worst_element, mismatch_count = mismatch
    return {
        "Worst": f"at {list(worst_element.element_index)}: {worst_element.actual:.9g} {actual_label}, "
        f"{worst_element.expected:.9g} {expected_label}; rounding explains {worst_element.error_bound:.2g}",
        "Mismatched": f"{mismatch_count:,} of {element_count:,} elements",
    }
