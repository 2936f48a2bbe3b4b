"""NumPy's subscripts, such as `x[1:, ..., None]` and `x[rows, columns]`, `take` and `take_along_axis`."""

import math
from typing import Any

from specs.builtins.arguments import as_array, as_array_and_axis, as_tuple, normalize_index, require_integer
from specs.builtins.arithmetic import clip
from specs.ir import builders
from specs.ir.graph import Node, strip_reshapes
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import require_indices
from specs.support.errors import UserError


def take(a: Any, indices: Any, axis: Any = None, *, mode: Any = "raise") -> Node:
    """Gather along an axis. Also `a[indices]`. The modes `clip` and `wrap` accept indices that are out of range."""
    x, axis = as_array_and_axis(a, axis)
    length = x.shape[axis]
    match mode:
        case "raise":
            gather_indices = as_index_array(indices, length)
        case "clip":
            gather_indices = clip(_as_indices(indices), 0, length - 1)
        case "wrap":
            unsigned_or_signed = as_array(indices) if as_array(indices).dtype == "u32" else _as_indices(indices)
            gather_indices = _as_indices(builders.elementwise(Op.REMAINDER, unsigned_or_signed, length))
        case _:
            raise UserError(f"take: mode must be 'raise', 'clip' or 'wrap', got {builders.describe_value(mode)}")
    return builders.gather(x, gather_indices, axis)


def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Node:
    """Gather with separate indices for each position of the other axes, such as those that `argsort` gives."""
    x, axis = as_array_and_axis(arr, axis)
    axis_indices, rank = as_index_array(indices, x.shape[axis]), len(x.shape)
    if len(axis_indices.shape) != rank:
        raise UserError(f"take_along_axis: indices must have the rank of arr ({x.type}), got {axis_indices.type}")
    coordinates = [
        builders.reshape(builders.iota(length), (length, *[1] * (rank - index - 1)))
        for index, length in enumerate(x.shape)
    ]
    return _gather_adjacent_axes(x, [*coordinates[:axis], axis_indices, *coordinates[axis + 1 :]], 0)


def slice_to_range(subscript: slice, length: int) -> range:
    for bound in (subscript.start, subscript.stop, subscript.step):
        if bound is not None:
            require_integer(bound, "slice bound")
    if subscript.step == 0:
        raise UserError("slice step cannot be 0")
    return range(*subscript.indices(length))


def apply_subscript(x: Node, parts: tuple[Any, ...]) -> Node:
    ranges: list[range] = []
    shape: list[int] = []
    index_arrays: dict[int, Node] = {}  # by the axis that each indexes, once the other parts are applied
    for part in expand_ellipsis(parts, x):
        if part is None:
            shape.append(1)
            continue
        length = x.shape[len(ranges)]
        if isinstance(part, Node | tuple):
            index_arrays[len(shape)], part = as_index_array(part, length), slice(None)
        if isinstance(part, slice):
            ranges.append(slice_to_range(part, length))
            shape.append(len(ranges[-1]))
        else:
            start = normalize_index(part, length)
            ranges.append(range(start, start + 1))
    result = builders.reshape(builders.strided_slice(x, ranges), builders.validate_shape(shape))
    if not index_arrays:
        return result
    axis = min(index_arrays)
    advanced_positions = [position for position, part in enumerate(parts) if isinstance(part, Node | tuple | int)]
    if advanced_positions[-1] - advanced_positions[0] >= len(advanced_positions):
        # NumPy puts the gathered axes first when the advanced indices are not adjacent.
        other_axes = [other_axis for other_axis in range(len(shape)) if other_axis not in index_arrays]
        result, axis = builders.transpose(result, [*index_arrays, *other_axes]), 0
    return _gather_adjacent_axes(result, list(index_arrays.values()), axis)


def expand_ellipsis(parts: tuple[Any, ...], x: Node) -> list[Any]:
    if parts.count(...) > 1:
        raise UserError(f"a subscript may contain at most one ellipsis ('...'), got {parts.count(...)}")
    indexed_axis_count = sum(part is not None and part is not ... for part in parts)
    if indexed_axis_count > len(x.shape):
        raise UserError(f"{indexed_axis_count} indices are too many for {x.type}")
    ellipsis_index = parts.index(...) if ... in parts else len(parts)
    return [*parts[:ellipsis_index], *[slice(None)] * (len(x.shape) - indexed_axis_count), *parts[ellipsis_index + 1 :]]


def as_index_array(value: Any, length: int) -> Node:
    """Convert `value` to an index array. Validate literal indices against `length`; others are checked at run time."""
    pending = list(as_tuple(value))
    while pending:
        if isinstance(index := pending.pop(), tuple):
            pending += index
        elif type(index) is int:
            normalize_index(index, length)
    return _as_indices(value)


def _as_indices(value: Any) -> Node:
    indices = as_array(value)
    if indices.dtype == "u32":  # saturating keeps a large index out of range, where wrapping would make it negative
        indices = builders.cast(builders.elementwise(Op.MINIMUM, indices, builders.MAX_AXIS_LENGTH), "i32")
    return builders.validate_index_dtype(indices if indices.size else builders.cast(indices, "i32"))


def _gather_adjacent_axes(x: Node, indices: list[Node], axis: int) -> Node:
    """Gather along the adjacent axes of `x` from `axis` on, by merging them into one."""
    if len(indices) == 1:
        return builders.gather(x, indices[0], axis)
    lengths = x.shape[axis : axis + len(indices)]
    flat_index: Node | None = None
    for index, length in zip(indices, lengths, strict=True):
        normalized_index = _normalize_indices(index, length)
        flat_index = (
            builders.elementwise(Op.ADD, builders.elementwise(Op.MULTIPLY, flat_index, length), normalized_index)
            if flat_index
            else normalized_index
        )
    assert flat_index
    merged_shape = builders.validate_shape((*x.shape[:axis], math.prod(lengths), *x.shape[axis + len(indices) :]))
    return builders.gather(builders.reshape(x, merged_shape), flat_index, axis)


def _normalize_indices(indices: Node, length: int) -> Node:
    """Return `indices` checked against an axis of `length`, with negative indices made non-negative."""
    source = strip_reshapes(indices)
    if source.op is Op.IOTA and source.size == length:
        return indices
    # Clipping shows interval analysis that the flat index needs no second check.
    return as_array(clip(builders.wrap_negative_indices(require_indices(indices, length), length), 0, length - 1))
