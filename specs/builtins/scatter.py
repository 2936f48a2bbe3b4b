"""The functions that add values into bins."""

from typing import Any

from specs.builtins.arguments import as_array, require_integer
from specs.builtins.indexing import as_index_array
from specs.ir import builders
from specs.ir.attributes import ScatterAttributes
from specs.ir.builders import elementwise
from specs.ir.graph import Node, create_node
from specs.ir.opcodes import Op
from specs.support.errors import UserError


def bincount(x: Any, weights: Any = None, minlength: Any = None) -> Node:
    """The occurrence count, or the sum of weights, of each integer below `minlength`."""
    values = as_array(x)
    if len(values.shape) != 1 or values.dtype == "f32":
        raise UserError(f"bincount: x must be an i32 array with one axis, got {values.type}")
    if minlength is None:
        raise UserError("bincount requires minlength=BINS, since the output size must be known at compile time")
    updates = builders.full(values.shape, 1, "i32") if weights is None else builders.cast(as_array(weights), "f32")
    if updates.shape != values.shape:
        raise UserError(f"bincount: weights must have the shape of x ({values.type}), got {updates.type}")
    shape = builders.validate_shape([require_integer(minlength, "minlength")])
    return scatter_add(builders.cast(values, "i32"), updates, shape, from_end=False)


def add_at(a: Any, indices: Any, b: Any) -> Node:
    """`a` after `numpy.add.at(a, indices, b)`: a scatter-add of b, which accumulates at repeated indices."""
    x, updates = as_array(a), as_array(b)
    if not x.shape:
        raise UserError(f"add_at: a must have rank 1 or more, got {x.type}")
    row_indices = as_index_array(indices, x.shape[0])
    updates = builders.cast(updates, builders.promote_dtypes(x, updates, min_dtype="i32"))
    updates = builders.broadcast(updates, builders.validate_shape((*row_indices.shape, *x.shape[1:])))
    return elementwise(Op.ADD, x, scatter_add(row_indices, updates, x.shape, from_end=True))


def scatter_add(row_indices: Node, updates: Node, shape: tuple[int, ...], from_end: bool) -> Node:
    """Return zeros of `shape` with `updates` added at `row_indices`. `from_end` allows negative indices."""
    if not (updates.size and shape[0]):
        return builders.full(shape, 0, updates.dtype)
    updates = builders.flatten(updates)
    width = updates.size // row_indices.size
    args = builders.reshape(row_indices, (row_indices.size,)), builders.reshape(updates, (row_indices.size, width))
    return builders.reshape(
        create_node(Op.SCATTER, args, (shape[0], width), updates.dtype, ScatterAttributes(from_end)), shape
    )
