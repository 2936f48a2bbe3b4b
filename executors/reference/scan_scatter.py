"""Scans, segmented reductions and scatters on NumPy, in float64: a long f32 sum is too inexact for an oracle."""

import numpy as np

from executors.interface import Array
from specs.ir import builders
from specs.ir.attributes import ReductionKind
from specs.ir.elementwise import COMBINERS
from specs.ir.graph import DType


def _widen_to_64_bits(x: Array) -> Array:
    return x.astype(np.float64 if x.dtype.kind == "f" else np.int64)


def compute_scan(reduction: ReductionKind, x: Array) -> Array:
    return np.asarray(getattr(np, str(COMBINERS[reduction])).accumulate(_widen_to_64_bits(x), axis=-1))


def reduce_segments(reduction: ReductionKind, offsets: Array, data: Array, dtype: DType) -> Array:
    """Reduce each segment of the last axis of `data`. An empty segment gives the identity for `dtype`."""
    values, bounds = _widen_to_64_bits(data), offsets.clip(0, data.shape[-1])
    result = np.full(
        (*data.shape[:-1], len(bounds) - 1), builders.get_reduction_identity(reduction, dtype), values.dtype
    )
    is_non_empty = bounds[1:] > bounds[:-1]
    result[..., is_non_empty] = getattr(np, str(COMBINERS[reduction])).reduceat(values, bounds[:-1][is_non_empty], -1)
    return result


def scatter_add(row_indices: Array, updates: Array, bin_count: int, wraps_negative_indices: bool) -> Array:
    """Sum `updates` into the bins that `row_indices` index, and ignore indices that are out of range."""
    row_indices = (
        np.where(row_indices < 0, row_indices.astype(np.int64) + bin_count, row_indices)
        if wraps_negative_indices
        else row_indices
    )
    is_in_range = (row_indices >= 0) & (row_indices < bin_count)
    valid_updates = _widen_to_64_bits(updates[is_in_range])
    sums = np.zeros((bin_count, updates.shape[1]), valid_updates.dtype)
    np.add.at(sums, row_indices[is_in_range], valid_updates)
    return sums
