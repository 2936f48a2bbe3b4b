"""`pad` and `sliding_window_view`. Both are views, so convolutions, pooling and stencils store no copy for them."""

from typing import Any, get_args

from specs.builtins.arguments import as_array, as_tuple, normalize_index, require_integer
from specs.ir import builders
from specs.ir.attributes import AxisAttributes, PadAttributes, PadMode
from specs.ir.graph import Node, create_node
from specs.ir.opcodes import Op
from specs.support.errors import UserError

PAD_MODES = get_args(PadMode)


def pad(array: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Node:
    """Pad each axis by `[before, after]`. The other modes are `edge`, `reflect`, `symmetric` and `wrap`."""
    x = as_array(array)
    if mode not in PAD_MODES:
        raise UserError(
            f"pad: mode must be one of {', '.join(map(repr, PAD_MODES))}, got {builders.describe_value(mode)}"
        )
    if isinstance(constant_values, tuple) or builders.as_node(constant_values).shape:
        raise UserError(f"constant_values must be a scalar, got {builders.describe_value(constant_values)}")
    if mode != "constant" and constant_values != 0:
        raise UserError(f"constant_values requires mode 'constant', got '{mode}'")
    is_interior = builders.full(x.shape, True, "bool")
    for axis, widths in enumerate(_normalize_pad_widths(pad_width, len(x.shape))):
        x, is_interior = pad_axis(x, axis, *widths, mode=mode), pad_axis(is_interior, axis, *widths)
    if constant_values == 0:
        return x
    return builders.elementwise(Op.WHERE, is_interior, x, builders.cast(builders.as_node(constant_values), x.dtype))


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Node:
    """Every window of `window_shape` along `axis`. The window axes come last."""
    result = as_array(x)
    rank, lengths = (
        len(result.shape),
        [require_integer(length, "each entry of window_shape") for length in as_tuple(window_shape)],
    )
    axes = [normalize_index(index, rank, "axis") for index in (range(rank) if axis is None else as_tuple(axis))]
    if len(axes) != len(lengths):
        raise UserError(
            f"window_shape {lengths} requires {len(lengths)} axes, got {len(axes)}; specify them with axis="
        )
    order = list(range(rank))  # for each axis of the result so far, its position in NumPy's result
    for window_axis, length in zip(axes, lengths, strict=True):
        position = order.index(window_axis)
        if not 0 <= length <= result.shape[position]:
            raise UserError(
                f"window length {length} does not fit axis {window_axis}, whose length is {result.shape[position]}"
            )
        result = _create_window_view(result, position, length)
        order.insert(position + 1, len(order))
    return builders.transpose(result, [order.index(index) for index in range(len(order))])


def pad_axis(x: Node, axis: int, before: int, after: int, *, mode: PadMode = "constant") -> Node:
    """Pad `axis` of `x` with `before` and `after` elements. The mode `constant` adds zeros."""
    if not before and not after:
        return x
    shape = builders.validate_shape((*x.shape[:axis], before + x.shape[axis] + after, *x.shape[axis + 1 :]))
    if mode != "constant" and not x.shape[axis]:
        raise UserError(f"mode '{mode}' cannot pad the empty axis {axis} of {x.type}")
    return (
        create_node(Op.PAD, (x,), shape, x.dtype, PadAttributes(axis, before, mode))
        if x.size
        else builders.full(shape, 0, x.dtype)
    )


def _create_window_view(x: Node, axis: int, length: int) -> Node:
    shape = builders.validate_shape((*x.shape[:axis], x.shape[axis] - length + 1, length, *x.shape[axis + 1 :]))
    if 0 in shape:
        return builders.full(shape, 0, x.dtype)
    return (
        builders.reshape(x, shape)
        if length in (1, x.shape[axis])
        else create_node(Op.WINDOW, (x,), shape, x.dtype, AxisAttributes(axis))
    )


def _normalize_pad_widths(pad_width: Any, rank: int) -> list[tuple[int, int]]:
    """Broadcast `pad_width` to a (before, after) pair per axis, as NumPy does."""
    is_nested = any(isinstance(entry, tuple) for entry in as_tuple(pad_width))
    pairs = [as_tuple(entry) for entry in pad_width] if is_nested else [as_tuple(pad_width)]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise UserError(
            f"pad_width must be an integer, a [before, after] pair, or one pair for each of the {rank} axes"
        )
    if any(require_integer(width, "each entry of pad_width") < 0 for pair in pairs for width in pair):
        raise UserError(f"pad_width cannot be negative, got {pad_width}; shorten an axis with a slice")
    return [(pair[0], pair[-1]) for pair in pairs] * (rank if len(pairs) == 1 else 1)
