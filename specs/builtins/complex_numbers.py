"""Complex values: a `ComplexArray`, or a plain `complex` number. Their operations are lowered to real arithmetic."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from specs.builtins.arguments import as_array
from specs.ir import builders
from specs.ir.builders import elementwise
from specs.ir.complex_arrays import ComplexArray
from specs.ir.elementwise import ELEMENTWISE_FUNCTIONS
from specs.ir.graph import COMPLEX_DTYPE_NAMES, Node
from specs.ir.opcodes import Op
from specs.support.errors import UserError

MAX_UNROLLED_POWER = 64  # the largest constant exponent that is lowered to multiplications
F32_MIN_NORMAL = 2.0**-126


def is_complex(value: Any) -> bool:
    """Return whether `value` is complex, or a list with a complex element."""
    return isinstance(value, ComplexArray | complex) or (isinstance(value, tuple) and any(map(is_complex, value)))


def _get_part(value: Any, part_name: str) -> Any:
    """Return the "real" or "imag" part of an array, a number, or each element of a list."""
    if isinstance(value, tuple):
        return tuple(_get_part(element, part_name) for element in value)
    if isinstance(value, ComplexArray | complex):
        return getattr(value, part_name)
    x = as_array(value)
    if part_name == "real":
        return value
    return builders.full(x.shape, 0, x.dtype) if isinstance(value, Node) else 0


def as_complex_array(value: Any) -> ComplexArray:
    return ComplexArray.from_parts(as_array(real(value)), as_array(imag(value)))


def as_real_or_complex_array(value: Any) -> Node | ComplexArray:
    return as_complex_array(value) if is_complex(value) else as_array(value)


def real(val: Any) -> Any:
    """The real part. Also `val.real`."""
    return _get_part(val, "real")


def imag(val: Any) -> Any:
    """The imaginary part. Also `val.imag`."""
    return _get_part(val, "imag")


def conj(x: Any) -> Any:
    """The complex conjugate."""
    return as_complex_array(x).conjugate() if is_complex(x) else as_array(x)


def angle(z: Any) -> Node:
    """The argument of a complex value, in radians from -pi to pi."""
    x = as_complex_array(z)
    return elementwise(Op.ARCTAN2, x.imag, x.real)


def apply_complex_elementwise(op: Op, values: Sequence[Any]) -> Any:
    """Apply the element-wise `op` to `values`, of which at least one is complex."""
    if op not in _COMPLEX_OPERATIONS:
        raise UserError(f"{op} is not defined for complex values; apply it to real(z), imag(z) or abs(z)")
    if all(isinstance(value, int | float | complex) for value in values):
        with np.errstate(all="ignore"):
            return np.asarray(ELEMENTWISE_FUNCTIONS[op].numpy_function(*values)).item()
    return _COMPLEX_OPERATIONS[op](*values)


def _apply_to_parts(op: Op, *values: Any, condition: Sequence[Node] = ()) -> tuple[Node, Node]:
    operands = list(map(as_complex_array, values))
    return (
        elementwise(op, *condition, *(operand.real for operand in operands)),
        elementwise(op, *condition, *(operand.imag for operand in operands)),
    )


def _multiply_complex(x: Any, y: Any) -> ComplexArray:
    x, y = (x, y) if is_complex(x) else (y, x)
    return (
        as_complex_array(x).multiply(as_complex_array(y)) if is_complex(y) else as_complex_array(x).scale(as_array(y))
    )


def _normalize_magnitude(z: ComplexArray) -> tuple[ComplexArray, Node, Node]:
    """Return `z / scale`, its squared modulus and `scale`. The scale keeps the squares within the range of f32."""
    largest_part = elementwise(Op.MAXIMUM, elementwise(Op.ABS, z.real), elementwise(Op.ABS, z.imag))
    scale = elementwise(Op.MINIMUM, elementwise(Op.MAXIMUM, largest_part, F32_MIN_NORMAL), 1 / F32_MIN_NORMAL)
    scaled = z.map(lambda part: elementwise(Op.DIVIDE, part, scale))
    squares = scaled.map(lambda part: elementwise(Op.MULTIPLY, part, part))
    return scaled, elementwise(Op.ADD, squares.real, squares.imag), scale


def _compute_modulus(z: Any) -> Node:
    _, squared_modulus, scale = _normalize_magnitude(as_complex_array(z))
    return elementwise(Op.MULTIPLY, elementwise(Op.SQRT, squared_modulus), scale)


def _divide_complex(x: Any, y: Any) -> ComplexArray:
    if not is_complex(y):
        return as_complex_array(x).map(lambda part: elementwise(Op.DIVIDE, part, as_array(y)))
    scaled, squared_modulus, scale = _normalize_magnitude(as_complex_array(y))
    return _divide_complex(_multiply_complex(x, _divide_complex(scaled.conjugate(), squared_modulus)), scale)


def _compute_exp(value: Any) -> ComplexArray:
    z = as_complex_array(value)
    return ComplexArray.from_angle(z.imag).scale(elementwise(Op.EXP, z.real))


def _compute_log(z: Any) -> ComplexArray:
    return ComplexArray(elementwise(Op.LOG, _compute_modulus(z)), angle(z))


def _compute_sqrt(z: Any) -> ComplexArray:
    half_angle = elementwise(Op.MULTIPLY, angle(z), 0.5)
    return ComplexArray.from_angle(half_angle).scale(elementwise(Op.SQRT, _compute_modulus(z)))


def _compute_power(base: Any, exponent: Any) -> ComplexArray:
    z = as_complex_array(base)
    if not (isinstance(exponent, int | float) and exponent % 1 == 0 and abs(exponent) <= MAX_UNROLLED_POWER):
        # A finite logarithm of zero gives a power of zero, where an infinite one would give NaN.
        logarithm = _compute_log(z)
        finite_logarithm = ComplexArray(elementwise(Op.MAXIMUM, logarithm.real, -1e30), logarithm.imag)
        return _compute_exp(_multiply_complex(finite_logarithm, exponent))
    if exponent < 0:
        return _divide_complex(1, _compute_power(z, -exponent))
    if exponent < 2:
        return z if exponent else as_complex_array(builders.full(z.shape, 1, "f32"))
    half = _compute_power(z, exponent // 2)
    return half.multiply(half).multiply(z) if exponent % 2 else half.multiply(half)


_COMPLEX_OPERATIONS: Mapping[Op, Callable[..., Node | ComplexArray]] = {
    Op.ADD: lambda x, y: ComplexArray(*_apply_to_parts(Op.ADD, x, y)),
    Op.SUBTRACT: lambda x, y: ComplexArray(*_apply_to_parts(Op.SUBTRACT, x, y)),
    Op.NEGATIVE: lambda x: ComplexArray(*_apply_to_parts(Op.NEGATIVE, x)),
    Op.WHERE: lambda condition, x, y: ComplexArray(*_apply_to_parts(Op.WHERE, x, y, condition=[as_array(condition)])),
    Op.EQUAL: lambda x, y: elementwise(Op.BITWISE_AND, *_apply_to_parts(Op.EQUAL, x, y)),
    Op.NOT_EQUAL: lambda x, y: elementwise(Op.BITWISE_OR, *_apply_to_parts(Op.NOT_EQUAL, x, y)),
    Op.MULTIPLY: _multiply_complex,
    Op.DIVIDE: _divide_complex,
    Op.POWER: _compute_power,
    Op.ABS: _compute_modulus,
    Op.EXP: _compute_exp,
    Op.LOG: _compute_log,
    Op.SQRT: _compute_sqrt,
}


def extend_linear(function: Callable[..., Any], *parameter_names: str) -> Callable[..., Any]:
    """Extend `function`, which is linear in its `parameter_names` jointly, to complex arguments."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def apply_by_part(*values: Any, **keywords: Any) -> Any:
        if not is_complex((*values, *keywords.values())):
            return function(*values, **keywords)
        arguments = signature.bind(*values, **keywords).arguments
        linear_arguments = {name: arguments[name] for name in parameter_names if name in arguments}
        parts = (
            function(**arguments | {name: get_part(value) for name, value in linear_arguments.items()})
            for get_part in (real, imag)
        )
        return ComplexArray.from_parts(*parts)

    return apply_by_part


def extend_multilinear(function: Callable[..., Node]) -> Callable[..., Any]:
    """Extend `function`, which is linear in each of its positional array arguments, to complex ones."""

    @functools.wraps(function)
    def expand_products(*values: Any, **keywords: Any) -> Any:
        indices = [index for index, value in enumerate(values) if is_complex(value)]
        if not indices:
            return function(*values, **keywords)
        if len(indices) > 2:
            raise UserError(f"{function.__name__} takes at most 2 complex operands, got {len(indices)}")

        def apply_to_parts(*parts: Node) -> Node:
            replacements = dict(zip(indices, parts, strict=True))
            return function(*(replacements.get(index, value) for index, value in enumerate(values)), **keywords)

        x, *others = (as_complex_array(values[index]) for index in indices)
        return x.multiply(others[0], apply_to_parts) if others else x.map(apply_to_parts)

    return expand_products


def extend_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    """Extend `function`, which creates an array from one argument and a `dtype`, to the complex dtype."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def create_array(*values: Any, **keywords: Any) -> Any:
        argument, *dtype = signature.bind(*values, **keywords).args
        if not (dtype and dtype[0] in COMPLEX_DTYPE_NAMES):
            return function(*values, **keywords)
        return as_complex_array(argument if is_complex(argument) else function(argument, "f32"))

    return create_array
