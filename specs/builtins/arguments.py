"""Validates and converts the arguments of the built-in functions."""

from typing import Any

from specs.ir import builders
from specs.ir.graph import NUMPY_DTYPES, DType, Node, Shape
from specs.support.errors import UserError, suggest_name


def as_array(value: Any) -> Node:
    """Convert an array, a number, or nested lists of them to a node."""
    if not isinstance(value, tuple):
        return builders.as_node(value)
    return builders.stack(as_arrays(value), 0) if value else builders.full((0,), 0, "f32")


def as_arrays(arrays: Any) -> list[Node]:
    if not isinstance(arrays, tuple) or not arrays:
        raise UserError(f"expected a list of one or more arrays, such as [a, b], got {builders.describe_value(arrays)}")
    return [as_array(array) for array in arrays]


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def as_shape(value: Any) -> Shape:
    return builders.validate_shape(as_tuple(value))


def as_dtype(name: Any) -> DType:
    for dtype, numpy_name in NUMPY_DTYPES.items():
        if name in (dtype, numpy_name):
            return dtype
    raise UserError(f"{builders.describe_value(name)} is not an element type.{suggest_name(str(name), NUMPY_DTYPES)}")


def require_integer(value: Any, description: str) -> int:
    if type(value) is not int:
        raise UserError(f"{description} must be an integer, got {builders.describe_value(value)}")
    return value


def normalize_index(index: Any, length: int, description: str = "index") -> int:
    """Validate `index` against `length`, and return its non-negative equivalent."""
    if not -length <= require_integer(index, description) < length:
        raise UserError(f"{description} {index} is out of range for length {length}")
    return int(index) % length


def as_axes(axis: Any, rank: int) -> list[int]:
    requested_axes = range(rank) if axis is None else as_tuple(axis)
    axes = [normalize_index(index, rank, "axis") for index in requested_axes]
    if len(set(axes)) < len(axes):
        raise UserError(f"an axis is repeated in {list(requested_axes)}")
    return axes


def as_array_and_axis(a: Any, axis: Any) -> tuple[Node, int]:
    """Return `a` as a node, and `axis` normalized. If `axis` is None, flatten the array as NumPy does."""
    x = as_array(a)
    if axis is None:
        return builders.flatten(x), 0
    return x, normalize_index(axis, len(x.shape), "axis")
