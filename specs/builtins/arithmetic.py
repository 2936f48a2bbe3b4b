"""The element-wise functions. Operations on plain numbers are evaluated at bind time, in float64."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from specs.builtins.arguments import as_array, as_dtype
from specs.builtins.complex_numbers import MAX_UNROLLED_POWER, apply_complex_elementwise, is_complex
from specs.ir import builders
from specs.ir.attributes import UNCHECKED
from specs.ir.elementwise import ELEMENTWISE_FUNCTIONS
from specs.ir.graph import Node, create_node
from specs.ir.op_definitions import COMPARISON_OPS, OP_DEFINITIONS
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import OVERFLOW_MESSAGE, require
from specs.parser.expressions import MAX_EXACT_F64_INTEGER
from specs.support.errors import UserError

MAX_EXACT_INTEGER = 2**24  # of f32
# The ops of layer indices and sizes. Python's integer arithmetic gives NumPy's results, many times faster.
_INTEGER_FUNCTIONS: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.FLOOR_DIVIDE: operator.floordiv,
    Op.REMAINDER: operator.mod,
}
_BOOLEAN_EQUIVALENTS = {
    Op.ADD: Op.BITWISE_OR,
    Op.MAXIMUM: Op.BITWISE_OR,
    Op.MULTIPLY: Op.BITWISE_AND,
    Op.MINIMUM: Op.BITWISE_AND,
}


def apply_elementwise(op: Op, *values: Any) -> Any:
    """Apply the element-wise `op` to `values`, which are arrays or plain numbers."""
    is_integer_arithmetic = op in _INTEGER_FUNCTIONS and type(values[0]) is type(values[1]) is int and values[1]
    if is_integer_arithmetic and abs(result := _INTEGER_FUNCTIONS[op](*values)) < MAX_EXACT_F64_INTEGER:
        return result
    if is_complex(values):
        return apply_complex_elementwise(op, values)
    for value in values:
        if isinstance(value, Node | tuple):
            return _apply_to_arrays(
                op, [as_array(operand) if isinstance(operand, tuple) else operand for operand in values]
            )
    return _apply_to_numbers(op, values)


def _apply_to_arrays(op: Op, operands: list[Any]) -> Node:
    if op is Op.POWER:
        return _lower_power(*operands)
    dtype = builders.promote_dtypes(*operands)
    if (op in (Op.FLOOR, Op.CEIL) and dtype != "f32") or (op is Op.ABS and dtype == "bool"):
        return builders.as_node(operands[0])
    if op is Op.LEFT_SHIFT and dtype != "u32":
        return _shift_left_checked(*operands)
    if exact_result := _combine_integers_with_float(op, operands):
        return exact_result
    return builders.elementwise(_BOOLEAN_EQUIVALENTS.get(op, op) if dtype == "bool" else op, *operands)


def _shift_left_checked(x: builders.Operand, count: builders.Operand) -> Node:
    """Return the i32 `x << count`. It has overflowed unless shifting it back restores `x`."""
    result = builders.elementwise(Op.LEFT_SHIFT, x, count)
    is_exact = builders.elementwise(Op.EQUAL, builders.elementwise(Op.RIGHT_SHIFT, result, count), x)
    return require(result, is_exact, OVERFLOW_MESSAGE.format("i32"))


def _combine_integers_with_float(op: Op, operands: list[Any]) -> Node | None:
    """Lower `t - 1.7e9`, `t < 1.7e9` and `t % 60.0` to integer arithmetic, since f32 would round the i32 array t."""
    is_float_scalar = [type(operand) is float for operand in operands]
    if sorted(is_float_scalar) != [False, True]:
        return None
    scalar, x = operands if is_float_scalar[0] else operands[::-1]
    if x.dtype != "i32" or not 0 < abs(scalar) < 2**31:
        return None
    if op in (Op.REMAINDER, Op.FLOOR_DIVIDE) and is_float_scalar[1] and scalar.is_integer():
        return builders.cast(builders.elementwise(op, x, int(scalar)), "f32")
    if abs(scalar) < MAX_EXACT_INTEGER or not (op in (Op.ADD, Op.SUBTRACT) or op in COMPARISON_OPS):
        return None
    origin = -int(scalar) if op is Op.ADD else int(scalar)
    shifted_operands = [scalar - int(scalar), subtract_integers(x, builders.as_node(origin))]
    return builders.elementwise(op, *(shifted_operands if is_float_scalar[0] else shifted_operands[::-1]))


def subtract_integers(x: Node, y: Node) -> Node:
    """Return the difference of two i32 arrays as f32, with one rounding and no overflow."""
    high, low = (
        builders.elementwise(Op.SUBTRACT, builders.elementwise(op, x, 256), builders.elementwise(op, y, 256))
        for op in (Op.FLOOR_DIVIDE, Op.REMAINDER)
    )
    return builders.elementwise(Op.ADD, builders.elementwise(Op.MULTIPLY, high, 256.0), low)


def _apply_to_numbers(op: Op, values: tuple[Any, ...]) -> Any:
    function = ELEMENTWISE_FUNCTIONS[op]
    are_integers = builders.promote_dtypes(*values) != "f32"
    if op in (Op.DIVIDE, Op.FLOOR_DIVIDE, Op.REMAINDER) and values[1] == 0 and are_integers:
        raise UserError("division by zero")
    if function.operand_kind in ("bits", "integer") and not are_integers:
        builders.elementwise(op, *values)  # rejects floats
    if op in (Op.LEFT_SHIFT, Op.RIGHT_SHIFT):
        if values[1] < 0:
            raise UserError(f"a shift count must be 0 or more, got {values[1]}")
        return _apply_to_numbers(
            Op.MULTIPLY if op is Op.LEFT_SHIFT else Op.FLOOR_DIVIDE, (values[0], 2 ** min(values[1], 64))
        )
    if function.operand_kind in ("bits", "any"):
        return np.asarray(function.numpy_function(*values)).item()
    with np.errstate(all="ignore"):
        result = function.numpy_function(*map(np.float64, values)).item()
    has_integer_result = (
        function.operand_kind != "f32" or op in (Op.FLOOR, Op.CEIL) or (op is Op.POWER and values[1] >= 0)
    )
    if not (are_integers and has_integer_result) or isinstance(result, bool):
        return result
    if not abs(result) < MAX_EXACT_F64_INTEGER:
        raise UserError(f"integer result {result:g} is too large (the limit is 2**53); use a float operand")
    return int(result)


def _lower_power(base: builders.Operand, exponent: builders.Operand) -> Node:
    """Lower small integer and half-integer powers to multiplications, since WGSL's pow(-2, 2) is NaN."""
    dtype = builders.promote_dtypes(base, exponent, min_dtype="i32")
    if isinstance(exponent, Node) or not (abs(exponent) <= MAX_UNROLLED_POWER and exponent * 2 % 1 == 0):
        if dtype != "f32":
            raise UserError("integer power with a non-constant or large exponent may overflow; use astype(..., f32)")
        return builders.elementwise(Op.POWER, base, exponent)
    x = builders.cast(base, "f32" if exponent < 0 else dtype)
    if exponent < 0:
        return builders.elementwise(Op.DIVIDE, 1.0, _lower_power(x, -exponent))
    if exponent % 1:
        root = builders.elementwise(Op.SQRT, x)
        return root if exponent == 0.5 else builders.elementwise(Op.MULTIPLY, root, _lower_power(x, exponent - 0.5))
    if exponent < 2:
        return x if exponent else builders.full(x.shape, 1, x.dtype)
    half = _lower_power(x, exponent // 2)
    square = create_node(Op.MULTIPLY, (half, half), x.shape, x.dtype)
    return create_node(Op.MULTIPLY, (square, x), x.shape, x.dtype) if exponent % 2 else square


def create_elementwise_function(op: Op, summary: str) -> Callable[..., Any]:
    """Return `op` as a built-in function with NumPy's parameter names and the docstring `summary`."""
    functions_by_arity: dict[int, Callable[..., Any]] = {
        1: lambda x: apply_elementwise(op, x),
        2: lambda x1, x2: apply_elementwise(op, x1, x2),
        3: lambda condition, x, y: apply_elementwise(op, condition, x, y),
    }
    function = functions_by_arity[len(OP_DEFINITIONS[op].operand_names)]
    function.__name__, function.__doc__ = str(op), summary
    return function


def clip(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    """Limit to a range; either bound may be null."""
    a = a if a_min is None else apply_elementwise(Op.MAXIMUM, a, a_min)
    return a if a_max is None else apply_elementwise(Op.MINIMUM, a, a_max)


def wrapping_add(x1: Any, x2: Any) -> Node:
    """The sum of `i32` values modulo 2**32, where `+` would report an overflow."""
    return _apply_wrapping(Op.ADD, x1, x2)


def wrapping_multiply(x1: Any, x2: Any) -> Node:
    """The product of `i32` values modulo 2**32, as hashes and random generators need it."""
    return _apply_wrapping(Op.MULTIPLY, x1, x2)


def _apply_wrapping(op: Op, x1: Any, x2: Any) -> Node:
    result = builders.elementwise(op, as_array(x1), as_array(x2))
    if result.dtype != "i32":
        raise UserError(f"wrapping_{op} requires i32 operands, got {result.type}")
    return result.with_attributes(UNCHECKED)


def astype(x: Any, dtype: Any) -> Any:
    """Convert to another element type. Floats round toward zero, and `i32` and `u32` keep their bits."""
    target_dtype = as_dtype(dtype)
    if isinstance(x, int | float):
        constant = builders.literal(x, target_dtype)
        return constant if target_dtype == "u32" else constant.literal_value  # a plain integer would be an i32
    array = as_array(x)
    result = builders.cast(array, target_dtype)
    if (array.dtype, target_dtype) != ("f32", "u32"):
        return result
    bounds = builders.elementwise(Op.GREATER, array, -1.0), builders.elementwise(Op.LESS, array, 2.0**32)
    message = (
        "a value that is NaN or outside the range of u32 is converted to u32; replace it first, with where or clip"
    )
    return require(result, builders.elementwise(Op.BITWISE_AND, *bounds), message)
