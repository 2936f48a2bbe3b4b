"""The functions that create arrays and rearrange them."""

import math
from typing import Any

from specs.builtins.arguments import (
    as_array,
    as_array_and_axis,
    as_arrays,
    as_axes,
    as_dtype,
    as_shape,
    as_tuple,
    normalize_index,
)
from specs.ir import builders
from specs.ir.complex_arrays import ComplexArray
from specs.ir.graph import Node
from specs.ir.opcodes import Op
from specs.support.errors import UserError


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Node:
    """Evenly spaced numbers, excluding `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in (start, stop, step)) or not step:
        raise UserError(
            "arange: start, stop and step must be finite compile-time constants with step != 0, "
            f"got {', '.join(map(builders.describe_value, (start, stop, step)))}"
        )
    step_count = max(0, (stop - start) / step)
    if step_count > builders.MAX_AXIS_LENGTH:
        raise UserError(f"arange produces at most {builders.MAX_AXIS_LENGTH:,} elements, got {step_count:,.0f}")
    inferred_dtype = builders.promote_dtypes(start, stop, step, min_dtype="i32")
    result_dtype = inferred_dtype if dtype is None else as_dtype(dtype)
    x = builders.cast(builders.iota(math.ceil(step_count)), "f32" if result_dtype == "f32" else inferred_dtype)
    if x.size:
        builders.literal(start + (x.size - 1) * step, x.dtype)  # rejects a last number that does not fit
    x = x if step == 1 else builders.elementwise(Op.MULTIPLY, x, step)
    return builders.cast(x if start == 0 else builders.elementwise(Op.ADD, x, start), result_dtype)


def zeros(shape: Any, dtype: Any = "f32") -> Node:
    """An array of zeros."""
    return builders.full(as_shape(shape), 0, as_dtype(dtype))


def ones(shape: Any, dtype: Any = "f32") -> Node:
    """An array of ones."""
    return builders.full(as_shape(shape), 1, as_dtype(dtype))


def reshape(a: Any, shape: Any) -> Node:
    """The same elements in another shape; one size may be -1."""
    x, lengths = as_array(a), list(as_tuple(shape))
    if lengths.count(-1) > 1:
        raise UserError(f"reshape: only one dimension of shape may be -1, got {lengths}")
    if -1 in lengths:
        known_size = math.prod(builders.validate_shape([length for length in lengths if length != -1]))
        if known_size == 0 or x.size % known_size:
            raise UserError(f"cannot reshape {x.type}, of {x.size} elements, to {lengths}")
        lengths[lengths.index(-1)] = x.size // known_size
    return builders.reshape(x, builders.validate_shape(lengths))


def transpose(a: Any, axes: Any = None) -> Node:
    """Reorder the axes, by default into reverse order. Also `a.T`."""
    x = as_array(a)
    if axes is None:
        return builders.transpose(x, range(len(x.shape))[::-1])
    order = as_axes(axes, len(x.shape))
    if len(order) != len(x.shape):
        raise UserError(f"transpose: axes must be a permutation of all {len(x.shape)} axes of {x.type}, got {order}")
    return builders.transpose(x, order)


def broadcast_to(array: Any, shape: Any) -> Node:
    """Repeat along axes of length 1."""
    return builders.broadcast(as_array(array), as_shape(shape))


def concatenate(arrays: Any, axis: Any = 0) -> Node:
    """Join arrays along an existing axis."""
    parts, axes = zip(*(as_array_and_axis(array, axis) for array in as_arrays(arrays)), strict=True)
    return builders.concatenate(parts, axes[0])


def stack(arrays: Any, axis: Any = 0) -> Node:
    """Join arrays along a new axis."""
    parts = as_arrays(arrays)
    return builders.stack(parts, normalize_index(axis, len(parts[0].shape) + 1, "axis"))


def len_(a: Any) -> int:
    """The length of a list, or of an array's first axis."""
    if isinstance(a, tuple):
        return len(a)
    if not (isinstance(a, Node | ComplexArray) and a.shape):
        raise UserError(f"{builders.describe_value(a)} has no length")
    return a.shape[0]
