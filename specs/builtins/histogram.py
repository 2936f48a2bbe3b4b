"""`histogram`, lowered to a bin index for each value and a scatter."""

import math
from typing import Any

from specs.builtins.arguments import as_array, require_integer
from specs.builtins.arithmetic import apply_elementwise, clip, subtract_integers, wrapping_add, wrapping_multiply
from specs.builtins.scatter import scatter_add
from specs.ir import builders
from specs.ir.attributes import ReductionKind
from specs.ir.builders import elementwise
from specs.ir.graph import Node
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import cast_unchecked, require
from specs.support.errors import UserError

F32_EPSILON = 2.0**-24  # the minimum relative spacing of f32 values
_INVALID_RANGE = "the histogram's range is not finite, is reversed, or is too narrow for the bin count in f32"


def histogram(a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> tuple[Node, Node]:
    """`[counts, edges]`, for bins of equal width. By default they span the values."""
    x = as_array(a)
    if require_integer(bins, "bins") < 1:
        raise UserError(f"histogram: bins must be at least 1, got {bins}")
    if x.dtype == "u32":
        raise UserError(f"histogram: a must be f32, i32 or bool, got {x.type}; convert it with astype(...)")
    increments = builders.full(x.shape, 1, "i32") if weights is None else builders.cast(as_array(weights), "f32")
    if increments.shape != x.shape:
        raise UserError(f"histogram: weights must have the shape of a ({x.type}), got {as_array(weights).type}")
    x = builders.flatten(builders.cast(x, builders.promote_dtypes(x, min_dtype="i32")))
    increments = builders.flatten(increments)
    low, high = _resolve_range(x, range)
    if x.dtype == "f32":
        index, is_inside, edges = _bin_floats(x, low, high, bins)
    elif builders.promote_dtypes(low, high) == "i32" and (isinstance(low, Node) or isinstance(high, Node)):
        index, is_inside, edges = _bin_integers_in_integer_range(x, builders.as_node(low), builders.as_node(high), bins)
    else:
        index, is_inside, edges = _bin_integers(x, low, high, bins)
    increments = increments if range is None else elementwise(Op.WHERE, is_inside, increments, 0)
    return scatter_add(index, increments, (bins,), from_end=False), edges


def _resolve_range(x: Node, bounds: Any) -> tuple[Any, Any]:
    if bounds is None:
        return (builders.reduce(ReductionKind.MIN, x), builders.reduce(ReductionKind.MAX, x)) if x.size else (0, 1)
    if not isinstance(bounds, tuple) or len(bounds) != 2 or any(as_array(bound).shape for bound in bounds):
        raise UserError(f"histogram: range must be two scalars [low, high], got {builders.describe_value(bounds)}")
    low, high = bounds
    if not (isinstance(low, Node) or isinstance(high, Node) or -math.inf < low <= high < math.inf):
        raise UserError(f"histogram: range must be finite with low <= high, got [{float(low)}, {float(high)}]")
    return low, high


def _compute_edges(low: Any, high: Any, bins: int, resolution: float) -> tuple[Node, Node]:
    """Return the edges and the bin width, which must exceed `resolution` times the larger bound."""
    margin = apply_elementwise(
        Op.MULTIPLY, apply_elementwise(Op.EQUAL, low, high), 0.5
    )  # as NumPy widens an empty range
    low = builders.as_node(apply_elementwise(Op.SUBTRACT, low, margin))
    high = builders.as_node(apply_elementwise(Op.ADD, high, margin))
    width = elementwise(Op.DIVIDE, elementwise(Op.SUBTRACT, high, low), bins)
    magnitude = elementwise(Op.MAXIMUM, elementwise(Op.ABS, low), elementwise(Op.ABS, high))
    is_wide = elementwise(Op.GREATER_EQUAL, width, elementwise(Op.MULTIPLY, magnitude, resolution))
    is_finite = elementwise(Op.LESS, width, math.inf)
    width = require(width, elementwise(Op.BITWISE_AND, is_wide, is_finite), _INVALID_RANGE)
    edge_indices = builders.iota(bins + 1)
    edges = elementwise(Op.ADD, elementwise(Op.MULTIPLY, edge_indices, width), low)
    return elementwise(Op.WHERE, elementwise(Op.LESS, edge_indices, bins), edges, high), width


def _find_bin(x: Node, offset: Node, width: Node, thresholds: Node) -> Node:
    """Return the last bin whose threshold is at most `x`. `offset` approximates x minus the first edge."""
    bins = thresholds.size - 1
    fractional_index = elementwise(Op.MULTIPLY, offset, elementwise(Op.DIVIDE, 1, width))
    # Rounding can move a value across an edge, so it is compared with the nearest threshold.
    nearest_edge_index = clip(cast_unchecked(elementwise(Op.ADD, fractional_index, 0.5)), 0, bins)
    is_below = elementwise(Op.LESS, x, builders.gather(thresholds, nearest_edge_index, 0))
    return as_array(clip(elementwise(Op.SUBTRACT, nearest_edge_index, is_below), 0, bins - 1))


def _is_between(x: Node, low: Node, high: Node) -> Node:
    return elementwise(Op.BITWISE_AND, elementwise(Op.GREATER_EQUAL, x, low), elementwise(Op.LESS_EQUAL, x, high))


def _get_outer_edges(edges: Node) -> list[Node]:
    return [
        builders.reshape(builders.strided_slice(edges, [range(index, index + 1)]), ()) for index in (0, edges.size - 1)
    ]


def _bin_floats(x: Node, low: Any, high: Any, bins: int) -> tuple[Node, Node, Node]:
    """Return each value's bin, whether it is within the range, and the edges."""
    edges, width = _compute_edges(low, high, bins, F32_EPSILON)
    first_edge, last_edge = _get_outer_edges(edges)
    return (
        _find_bin(x, elementwise(Op.SUBTRACT, x, first_edge), width, edges),
        _is_between(x, first_edge, last_edge),
        edges,
    )


def _bin_integers(x: Node, low: Any, high: Any, bins: int) -> tuple[Node, Node, Node]:
    """As `_bin_floats`, with comparisons in i32. A constant range gives exact thresholds: it is folded in float64."""
    is_constant = not isinstance(low, Node) and not isinstance(high, Node)
    edges, width = _compute_edges(low, high, bins, 0 if is_constant else F32_EPSILON)
    first_edge, last_edge = _get_outer_edges(edges)
    min_integer, max_integer = (
        cast_unchecked(elementwise(Op.CEIL, first_edge)),
        cast_unchecked(elementwise(Op.FLOOR, last_edge)),
    )
    offset = elementwise(Op.ADD, subtract_integers(x, min_integer), elementwise(Op.SUBTRACT, min_integer, first_edge))
    thresholds = cast_unchecked(elementwise(Op.CEIL, edges))
    return _find_bin(x, offset, width, thresholds), _is_between(x, min_integer, max_integer), edges


def _bin_integers_in_integer_range(x: Node, low: Node, high: Node, bins: int) -> tuple[Node, Node, Node]:
    """As `_bin_floats`. Threshold k is ceil(low + k * (high - low) / bins), computed exactly in i32."""
    low = require(low, elementwise(Op.LESS_EQUAL, low, high), _INVALID_RANGE)
    edges, _ = _compute_edges(low, high, bins, 0)
    quotient = wrapping_add(
        apply_elementwise(Op.FLOOR_DIVIDE, high, bins),
        wrapping_multiply(apply_elementwise(Op.FLOOR_DIVIDE, low, bins), -1),
    )
    remainder = apply_elementwise(
        Op.SUBTRACT, apply_elementwise(Op.REMAINDER, high, bins), apply_elementwise(Op.REMAINDER, low, bins)
    )
    edge_indices = builders.iota(bins + 1)
    fraction = apply_elementwise(
        Op.FLOOR_DIVIDE,
        apply_elementwise(Op.ADD, apply_elementwise(Op.MULTIPLY, edge_indices, remainder), bins - 1),
        bins,
    )
    thresholds = wrapping_add(wrapping_add(low, wrapping_multiply(edge_indices, quotient)), fraction)
    width = elementwise(Op.DIVIDE, subtract_integers(high, low), bins)
    index = _find_bin(x, subtract_integers(x, low), width, thresholds)
    return elementwise(Op.WHERE, elementwise(Op.EQUAL, low, high), bins // 2, index), _is_between(x, low, high), edges
