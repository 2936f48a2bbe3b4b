"""Random numbers from Threefry-2x32-20, a counter-based generator (Salmon et al., 2011).

A value is a pure function of its seed, stream and flat index, so it fuses into its consumer, and no plan changes it.
The key is (seed, distribution), and the counter is (index of the pair of words, stream).
"""

import math
from typing import Any

from specs.builtins.arguments import as_array, as_shape
from specs.builtins.arithmetic import apply_elementwise
from specs.ir import builders
from specs.ir.builders import elementwise
from specs.ir.graph import Node, Shape, create_node
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import require
from specs.support.errors import UserError
from specs.support.integers import ceil_div

SIGNIFICAND_BITS = 24  # of f32
# Part of the key, so that draws of different distributions from one seed are independent.
_UNIFORM_KEY, _NORMAL_KEY, _INTEGERS_KEY = range(3)


def threefry2x32(key: Any, counter: Any) -> tuple[Node, Node]:
    """The generator's two `u32` words for a `key` and a `counter`, which are lists of two integer arrays each."""
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in (key, counter)):
        raise UserError("threefry2x32: key and counter must be lists of 2 integers or integer arrays each")
    words = [_as_word(value, "each entry of key and counter") for value in (*key, *counter)]
    return elementwise(Op.THREEFRY, *words, 0), elementwise(Op.THREEFRY, *words, 1)


def uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None, *, seed: Any, stream: Any = 0) -> Any:
    """[Random](arrays.md#random-numbers) floats, uniform from `low` up to `high`."""
    bits = _generate_significands(_get_shape(size, low, high, seed, stream), seed, _UNIFORM_KEY, stream)
    fractions = elementwise(Op.MULTIPLY, bits, 2.0**-SIGNIFICAND_BITS)
    width = apply_elementwise(Op.SUBTRACT, apply_elementwise(Op.MULTIPLY, high, 1.0), low)
    return _scale_and_shift(fractions, width, low)


def normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None, *, seed: Any, stream: Any = 0) -> Any:
    """Random floats from a normal distribution with mean `loc` and standard deviation `scale`."""
    if isinstance(scale, int | float) and scale < 0:
        raise UserError(f"normal: scale must be 0 or more, got {scale}")
    bits = _generate_significands(_get_shape(size, loc, scale, seed, stream), seed, _NORMAL_KEY, stream)
    # The midpoints of equal intervals from -1 to 1, each exact in f32.
    midpoints = elementwise(
        Op.ADD, elementwise(Op.MULTIPLY, bits, 2.0 ** (1 - SIGNIFICAND_BITS)), 2.0**-SIGNIFICAND_BITS - 1
    )
    return _scale_and_shift(elementwise(Op.MULTIPLY, elementwise(Op.ERFINV, midpoints), math.sqrt(2)), scale, loc)


def integers(low: Any, high: Any = None, size: Any = None, *, seed: Any, stream: Any = 0) -> Node:
    """Random `i32` values from `low` up to `high`, or from 0 up to `low`."""
    start, stop = map(as_array, (0, low) if high is None else (low, high))
    if (start.dtype, stop.dtype) != ("i32", "i32"):
        raise UserError(f"integers: low and high must be i32, got {start.type} and {stop.type}")
    shape = _get_shape(size, start, stop, seed, stream)
    width = elementwise(Op.SUBTRACT, builders.cast(stop, "u32"), builders.cast(start, "u32"))
    message = "integers: low must be less than high"
    if not start.op is stop.op is Op.LITERAL:
        width = require(width, elementwise(Op.LESS, start, stop), message)
    elif start.literal_value >= stop.literal_value:
        raise UserError(f"{message}, got {start.literal_value} and {stop.literal_value}")
    indices = builders.reshape(_create_counters(math.prod(shape)), shape)
    upper, lower = threefry2x32((_as_word(seed, "seed"), _INTEGERS_KEY), (indices, _as_word(stream, "stream")))
    # The integer part of `width` times a 64-bit fraction, which is biased by less than 2**-32.
    middle = elementwise(Op.MULTIPLY, upper, width)
    carry = elementwise(Op.LESS, elementwise(Op.ADD, middle, _multiply_high(lower, width)), middle)
    offsets = elementwise(Op.ADD, _multiply_high(upper, width), carry)
    return builders.cast(elementwise(Op.ADD, builders.cast(start, "u32"), offsets), "i32")


def _as_word(value: Any, description: str) -> Node:
    word = builders.literal(value, "u32") if type(value) is int else as_array(value)
    if word.dtype not in ("i32", "u32"):
        raise UserError(f"{description} must be an integer or an integer array, got {word.type}")
    return builders.cast(word, "u32")


def _get_shape(size: Any, *parameters: Any) -> Shape:
    """Return the shape of a draw: `size`, to which `parameters` must broadcast, or else their common shape."""
    shapes = [() if type(value) is int else as_array(value).shape for value in parameters]
    shape = builders.broadcast_shapes(*shapes) if size is None else as_shape(size)
    if builders.broadcast_shapes(shape, *shapes) != shape:
        raise UserError(
            f"the parameters, of shape {list(builders.broadcast_shapes(*shapes))}, exceed size={list(shape)}"
        )
    if math.prod(shape) > builders.MAX_AXIS_LENGTH:
        raise UserError(
            f"a draw may have at most {builders.MAX_AXIS_LENGTH:,} values, got {math.prod(shape):,}; add streams"
        )
    return shape


def _create_counters(length: int) -> Node:
    return create_node(Op.IOTA, (), (length,), "u32")


def _generate_significands(shape: Shape, seed: Any, distribution_key: int, stream: Any) -> Node:
    """Return random integers below `2**SIGNIFICAND_BITS`, as f32. Adjacent elements take the two words of a counter."""
    size = math.prod(shape)
    pair_count = ceil_div(size, 2)

    def broadcast_to_elements(indices: Node) -> Node:
        # Views, unlike a division, let a kernel see that two of its elements share an evaluation of the generator.
        flat_indices = builders.reshape(builders.broadcast(indices, (pair_count, 2)), (2 * pair_count,))
        return builders.reshape(builders.slice_axis(flat_indices, 0, range(size)), shape)

    words = elementwise(
        Op.THREEFRY,
        _as_word(seed, "seed"),
        distribution_key,
        broadcast_to_elements(builders.reshape(_create_counters(pair_count), (pair_count, 1))),
        _as_word(stream, "stream"),
        broadcast_to_elements(_create_counters(2)),
    )
    return builders.cast(elementwise(Op.RIGHT_SHIFT, words, 32 - SIGNIFICAND_BITS), "f32")


def _scale_and_shift(x: Node, factor: Any, offset: Any) -> Any:
    scaled = x if factor == 1 else apply_elementwise(Op.MULTIPLY, x, factor)
    return scaled if offset == 0 else apply_elementwise(Op.ADD, scaled, offset)


def _multiply_high(x: Node, y: Node) -> Node:
    """Return the upper 32 bits of the 64-bit product of two u32 arrays."""

    def split_halves(word: Node) -> tuple[Node, Node]:
        return elementwise(Op.RIGHT_SHIFT, word, 16), elementwise(Op.BITWISE_AND, word, 0xFFFF)

    def multiply_add(left: Node, right: Node, addend: Node) -> Node:
        return elementwise(Op.ADD, elementwise(Op.MULTIPLY, left, right), addend)

    (x_upper, x_lower), (y_upper, y_lower) = split_halves(x), split_halves(y)
    lowest_carry, _ = split_halves(elementwise(Op.MULTIPLY, x_lower, y_lower))
    first_carry, middle = split_halves(multiply_add(x_upper, y_lower, lowest_carry))
    second_carry, _ = split_halves(multiply_add(x_lower, y_upper, middle))
    return multiply_add(x_upper, y_upper, elementwise(Op.ADD, first_carry, second_carry))
