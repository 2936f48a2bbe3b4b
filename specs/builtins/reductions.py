"""The reduction functions."""

import math
from typing import Any

from specs.builtins.arguments import as_array, as_array_and_axis, as_axes, require_integer
from specs.builtins.windows import pad_axis
from specs.ir import builders
from specs.ir.attributes import ReductionAttributes, ReductionKind
from specs.ir.elementwise import COMBINERS
from specs.ir.graph import Node, create_node
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import require
from specs.support.errors import UserError

MAX_MERGED_AXIS_LENGTH = 1 << 30  # elements of several axes that are reduced as one; the planner still pads that axis


def sum_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    """The sum over one axis, several, or all."""
    return _reduce_axes(ReductionKind.SUM, a, axis, keepdims)


def prod(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    """The product over one axis, several, or all."""
    return _reduce_axes(ReductionKind.PRODUCT, a, axis, keepdims)


def mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    """The mean over one axis, several, or all."""
    x = builders.cast(as_array(a), "f32")
    element_count = math.prod(x.shape[index] for index in as_axes(axis, len(x.shape)))
    return builders.elementwise(Op.DIVIDE, _reduce_axes(ReductionKind.SUM, x, axis, keepdims), float(element_count))


def max_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    """The largest value along axes. For the larger of two values, see `maximum`."""
    return _reduce_axes(ReductionKind.MAX, a, axis, keepdims)


def min_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    """The smallest value along axes."""
    return _reduce_axes(ReductionKind.MIN, a, axis, keepdims)


def argmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    """The index of the first largest value."""
    return _reduce_axes(ReductionKind.ARGMAX, a, axis if axis is None else require_integer(axis, "axis"), keepdims)


def argmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    """The index of the first smallest value."""
    x = as_array(a)
    return argmax(builders.elementwise(Op.NEGATIVE if x.dtype == "f32" else Op.INVERT, x), axis, keepdims=keepdims)


def segment_reduce(data: Any, offsets: Any, reduce: Any = "sum", axis: Any = 0) -> Node:
    """The `sum`, `prod`, `max` or `min` of each `data[offsets[i] : offsets[i + 1]]`. If empty, the identity."""
    kind = next((kind for kind in COMBINERS if kind.value == reduce), None)
    if kind is None:
        raise UserError(
            f"segment_reduce: reduce must be 'sum', 'prod', 'max' or 'min', got {builders.describe_value(reduce)}"
        )
    (x, axis), bounds = as_array_and_axis(data, axis), as_array(offsets)
    if bounds.dtype != "i32" or len(bounds.shape) != 1 or not bounds.size:
        raise UserError(f"segment_reduce: offsets must be i32 with one axis and a first entry 0, got {bounds.type}")
    rows = builders.move_axis(builders.cast(x, builders.promote_dtypes(x, min_dtype="i32")), axis, -1)
    shape = builders.validate_shape((*rows.shape[:-1], bounds.size - 1))
    if rows.size and bounds.size > 1:
        operands = _require_offsets(bounds, rows.shape[-1]), rows
        result = create_node(Op.SEGMENT_REDUCE, operands, shape, rows.dtype, ReductionAttributes(kind))
    else:
        result = builders.full(shape, builders.get_reduction_identity(kind, rows.dtype), rows.dtype)
    return builders.move_axis(result, -1, axis)


def _require_offsets(offsets: Node, length: int) -> Node:
    """Return `offsets`, checked to start at 0, never decrease, and end at `length`."""
    positions, last = builders.iota(offsets.size), offsets.size - 1
    next_offsets = pad_axis(builders.slice_axis(offsets, 0, range(1, last + 1)), 0, 0, 1, mode="edge")
    is_first, is_last = (builders.elementwise(Op.EQUAL, positions, index) for index in (0, last))
    low = builders.elementwise(Op.WHERE, is_last, length, 0)
    high = builders.elementwise(Op.WHERE, is_first, 0, builders.elementwise(Op.MINIMUM, next_offsets, length))
    bounds = builders.elementwise(Op.LESS_EQUAL, low, offsets), builders.elementwise(Op.LESS_EQUAL, offsets, high)
    message = f"segment_reduce: offsets must start at 0, never decrease, and end at the length of data, {length}"
    return require(offsets, builders.elementwise(Op.BITWISE_AND, *bounds), message)


def _reduce_axes(kind: ReductionKind, a: Any, axis: Any, keepdims: Any) -> Node:
    x = as_array(a)
    if (
        kind in (ReductionKind.MAX, ReductionKind.MIN)
        and axis is not None
        and (isinstance(axis, Node | float) or not x.shape)
    ):
        raise UserError(f"the second argument of {kind} is an axis; to compare two values, use {kind}imum(a, b)")
    if not isinstance(keepdims, bool):
        raise UserError(f"keepdims must be true or false, got {builders.describe_value(keepdims)}")
    axes = sorted(as_axes(axis, len(x.shape)))
    remaining_axes = [index for index in range(len(x.shape)) if index not in axes]
    merged_shape = [*(x.shape[index] for index in remaining_axes), math.prod(x.shape[index] for index in axes)]
    result = builders.transpose(x, remaining_axes + axes)
    if kind is ReductionKind.ARGMAX and merged_shape[-1] > builders.MAX_AXIS_LENGTH:
        raise UserError(f"an i32 cannot index the {merged_shape[-1]:,} elements of {x.type}; specify axis")
    if kind is ReductionKind.ARGMAX or merged_shape[-1] <= MAX_MERGED_AXIS_LENGTH:
        result = builders.reshape(result, merged_shape)
    while len(result.shape) > len(remaining_axes):
        result = builders.reduce(kind, result)
    if keepdims:
        return builders.reshape(result, [1 if index in axes else length for index, length in enumerate(x.shape)])
    return result
