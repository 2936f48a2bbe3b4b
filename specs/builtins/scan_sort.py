"""Scans, sorts, `top_k` and `quantile`."""

import math
from typing import Any

from specs.builtins.arguments import as_array, as_array_and_axis, as_axes, as_dtype, require_integer
from specs.builtins.arithmetic import clip
from specs.ir import builders
from specs.ir.attributes import ReductionAttributes, ReductionKind
from specs.ir.builders import elementwise
from specs.ir.graph import Node, create_node
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import cast_unchecked, require
from specs.support.errors import UserError
from specs.support.integers import round_up

MAX_SORT_LENGTH = 1 << 30  # the sum of two indices must fit in an i32
TOP_K_BLOCK_SIZE = 1024  # values that `top_k` sorts together, which one workgroup can do
_SORT_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


def cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Node:
    """Running sums along an axis."""
    return _build_scan(ReductionKind.SUM, a, axis, dtype)


def cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Node:
    """Running products along an axis."""
    return _build_scan(ReductionKind.PRODUCT, a, axis, dtype)


def cummax(a: Any, axis: Any = None) -> Node:
    """The cumulative maximum along an axis, as `numpy.maximum.accumulate`."""
    return _build_scan(ReductionKind.MAX, a, axis, as_array_and_axis(a, axis)[0].dtype)


def cummin(a: Any, axis: Any = None) -> Node:
    """The cumulative minimum along an axis."""
    return _build_scan(ReductionKind.MIN, a, axis, as_array_and_axis(a, axis)[0].dtype)


def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Node:
    """Ascending order along an axis, with NaN last."""
    x, axis = _validate_sort_arguments(a, axis, kind, stable)
    if x.shape[axis] < 2 or not x.size:
        return x
    rows = _move_axis_to_last(x, axis)
    return builders.cast(_move_last_axis_to(create_node(Op.SORT, (rows,), rows.shape, rows.dtype), axis), x.dtype)


def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Node:
    """The indices that sort an axis. The sort is stable for every `kind`."""
    x, axis = _validate_sort_arguments(a, axis, kind, stable)
    return _move_last_axis_to(_argsort_rows(_move_axis_to_last(x, axis)), axis)


def top_k(a: Any, k: Any, axis: Any = -1) -> tuple[Node, Node]:
    """The k largest values along an axis, largest first, as `[values, indices]`. Ties go to the lower index."""
    x, axis = _validate_sort_arguments(a, axis)
    if not 0 <= require_integer(k, "k") <= x.shape[axis]:
        raise UserError(f"k must be from 0 to the axis length {x.shape[axis]}, got {k}")
    rows = _move_axis_to_last(x, axis)
    if not (k and x.size):
        shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
        return builders.full(shape, 0, x.dtype), builders.full(shape, 0, "i32")
    top_indices = _argsort_first_k(elementwise(Op.NEGATIVE if rows.dtype == "f32" else Op.INVERT, rows), k)
    top_values = builders.cast(_gather_along_last_axis(rows, top_indices), x.dtype)
    return _move_last_axis_to(top_values, axis), _move_last_axis_to(top_indices, axis)


def quantile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    """The quantiles `q`, from 0 to 1, along axes. It interpolates linearly, and the axes of `q` come first."""
    x, fractions = builders.cast(as_array(a), "f32"), builders.cast(as_array(q), "f32")
    axes = as_axes(axis, len(x.shape))
    other_axes = [index for index in range(len(x.shape)) if index not in axes]
    length, row_shape = math.prod(x.shape[index] for index in axes), [x.shape[index] for index in other_axes]
    shape = builders.validate_shape((*fractions.shape, *row_shape))
    message = "quantile: q must be from 0 to 1"
    if fractions.op is not Op.LITERAL:
        bounds = elementwise(Op.GREATER_EQUAL, fractions, 0), elementwise(Op.LESS_EQUAL, fractions, 1)
        fractions = require(fractions, elementwise(Op.BITWISE_AND, *bounds), message)
    elif not 0 <= fractions.literal_value <= 1:
        raise UserError(f"{message}, got {fractions.literal_value}")
    if length:
        rows = sort(builders.reshape(builders.transpose(x, other_axes + axes), (*row_shape, length)))
        result = _interpolate_order_statistics(builders.move_axis(rows, -1, 0), fractions)
    else:
        result = builders.full(shape, math.nan, "f32")
    kept_shape = [1 if index in axes else length for index, length in enumerate(x.shape)]
    return builders.reshape(result, builders.validate_shape((*fractions.shape, *kept_shape)) if keepdims else shape)


def _interpolate_order_statistics(sorted_values: Node, fractions: Node) -> Node:
    """Return the quantiles `fractions` along the first axis of `sorted_values`, or NaN if that axis has a NaN."""
    last_index = sorted_values.shape[0] - 1
    positions = elementwise(Op.MULTIPLY, fractions, last_index)
    low, high = (
        builders.gather(sorted_values, clip(cast_unchecked(elementwise(op, positions)), 0, last_index), 0)
        for op in (Op.FLOOR, Op.CEIL)
    )
    weights = elementwise(Op.SUBTRACT, positions, elementwise(Op.FLOOR, positions))
    weights = builders.reshape(weights, (*weights.shape, *[1] * (len(sorted_values.shape) - 1)))
    # Unlike `low + weight * (high - low)`, a weighted sum keeps an infinite neighbour.
    low_term = elementwise(Op.MULTIPLY, low, elementwise(Op.SUBTRACT, 1, weights))
    weighted_sum = elementwise(Op.ADD, low_term, elementwise(Op.MULTIPLY, high, weights))
    result = elementwise(Op.WHERE, elementwise(Op.EQUAL, low, high), low, weighted_sum)
    maximum = builders.reshape(
        builders.slice_axis(sorted_values, 0, range(last_index, last_index + 1)), sorted_values.shape[1:]
    )
    return elementwise(Op.WHERE, elementwise(Op.NOT_EQUAL, maximum, maximum), maximum, result)


def _build_scan(kind: ReductionKind, a: Any, axis: Any, dtype: Any) -> Node:
    x, axis = as_array_and_axis(a, axis)
    x = x if dtype is None else builders.cast(x, as_dtype(dtype))
    rows = _move_axis_to_last(x, axis)
    if rows.size and rows.shape[-1] > 1:
        rows = create_node(Op.SCAN, (rows,), rows.shape, rows.dtype, ReductionAttributes(kind))
    result = _move_last_axis_to(rows, axis)
    return result if dtype is None else builders.cast(result, x.dtype)


def _validate_sort_arguments(a: Any, axis: Any, kind: Any = None, stable: Any = None) -> tuple[Node, int]:
    if kind not in _SORT_KINDS or stable not in (None, True, False):
        raise UserError(
            f"invalid sort options kind={builders.describe_value(kind)}, stable={builders.describe_value(stable)}; "
            "every sort is stable, so omit them or use NumPy's values"
        )
    x, axis_index = as_array_and_axis(a, axis)
    if x.shape[axis_index] > MAX_SORT_LENGTH:
        raise UserError(f"the sort axis may have at most {MAX_SORT_LENGTH:,} elements, got {x.shape[axis_index]:,}")
    return x, axis_index


def _move_axis_to_last(x: Node, axis: int) -> Node:
    """Move `axis` of `x` to the last position, and convert bool to i32."""
    numeric = builders.cast(x, builders.promote_dtypes(x, min_dtype="i32"))
    return builders.move_axis(numeric, axis, -1)


def _move_last_axis_to(x: Node, axis: int) -> Node:
    return builders.move_axis(x, -1, axis)


def _argsort_rows(rows: Node) -> Node:
    if rows.shape[-1] < 2 or not rows.size:
        return builders.full(rows.shape, 0, "i32")
    return create_node(Op.ARGSORT, (rows,), rows.shape, "i32")


def _gather_along_last_axis(rows: Node, indices: Node) -> Node:
    """Return `numpy.take_along_axis(rows, indices, -1)`."""
    *leading_shape, length = rows.shape
    if math.prod(leading_shape) > 1:
        offsets = elementwise(Op.MULTIPLY, builders.iota(math.prod(leading_shape)), length)
        indices = elementwise(Op.ADD, builders.reshape(offsets, (*leading_shape, 1)), indices)
    return builders.gather(builders.flatten(rows), indices, 0)


def _argsort_first_k(keys: Node, k: int) -> Node:
    """Return the first `k` indices of `argsort(keys)`. Sort each block, then recurse on the first `k` of each."""
    *leading_shape, length = keys.shape
    if length <= 2 * TOP_K_BLOCK_SIZE or 4 * k > TOP_K_BLOCK_SIZE:
        return builders.slice_axis(_argsort_rows(keys), len(leading_shape), range(k))
    # The padding sorts last and loses every tie, so it comes after all real values at each recursion level.
    fill_value = math.nan if keys.dtype == "f32" else builders.INTEGER_RANGES[keys.dtype][-1]
    padded_keys = builders.pad_last_axis(keys, round_up(length, TOP_K_BLOCK_SIZE), fill_value)
    block_count = padded_keys.shape[-1] // TOP_K_BLOCK_SIZE
    block_top_indices = builders.slice_axis(
        _argsort_rows(builders.reshape(padded_keys, (*leading_shape, block_count, TOP_K_BLOCK_SIZE))),
        len(leading_shape) + 1,
        range(k),
    )
    offsets = builders.reshape(elementwise(Op.MULTIPLY, builders.iota(block_count), TOP_K_BLOCK_SIZE), (block_count, 1))
    indices = builders.reshape(elementwise(Op.ADD, offsets, block_top_indices), (*leading_shape, block_count * k))
    return _gather_along_last_axis(indices, _argsort_first_k(_gather_along_last_axis(padded_keys, indices), k))
