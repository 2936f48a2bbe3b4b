"""Evaluates operators, subscripts and attributes for each kind of value."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from specs.builtins.arguments import as_array, normalize_index, require_integer
from specs.builtins.arithmetic import apply_elementwise
from specs.builtins.attention import CachedValue
from specs.builtins.complex_numbers import as_complex_array, imag, is_complex, real
from specs.builtins.indexing import apply_subscript, slice_to_range
from specs.builtins.registry import BUILTIN_FUNCTIONS
from specs.builtins.shapes import transpose
from specs.ir import builders
from specs.ir.complex_arrays import ComplexArray
from specs.ir.graph import COMPLEX_DTYPE_NAMES, Node
from specs.ir.opcodes import Op
from specs.support.errors import UserError
from specs.support.typos import suggest_typo_fix

_OPERATOR_OPS: Mapping[type, Op] = {
    ast.Add: Op.ADD,
    ast.Sub: Op.SUBTRACT,
    ast.Mult: Op.MULTIPLY,
    ast.Div: Op.DIVIDE,
    ast.FloorDiv: Op.FLOOR_DIVIDE,
    ast.Mod: Op.REMAINDER,
    ast.Pow: Op.POWER,
    ast.BitAnd: Op.BITWISE_AND,
    ast.BitOr: Op.BITWISE_OR,
    ast.BitXor: Op.BITWISE_XOR,
    ast.LShift: Op.LEFT_SHIFT,
    ast.RShift: Op.RIGHT_SHIFT,
    ast.USub: Op.NEGATIVE,
    ast.Invert: Op.INVERT,
    ast.Lt: Op.LESS,
    ast.LtE: Op.LESS_EQUAL,
    ast.Gt: Op.GREATER,
    ast.GtE: Op.GREATER_EQUAL,
    ast.Eq: Op.EQUAL,
    ast.NotEq: Op.NOT_EQUAL,
}
ARRAY_ATTRIBUTES: Mapping[str, Callable[[Node], Any]] = {
    "T": transpose,
    "shape": lambda x: x.shape,
    "size": lambda x: x.size,
    "ndim": lambda x: len(x.shape),
    "dtype": lambda x: x.dtype,
    "real": real,
    "imag": imag,
}


@dataclass(frozen=True, eq=False)
class IndexedWeight:
    """A weight that has one tensor for each index: an integer, or a string that is part of the tensor's name."""

    name: str
    resolve_index: Callable[[int | str], Any]

    def __repr__(self) -> str:
        return f"{self.name}, which needs an index: {self.name}[i]"


def as_static_bool(value: Any) -> bool:
    if isinstance(value, Node | ComplexArray):
        raise UserError(
            f"`if`, `and`, `or` and `not` require compile-time constants, got {value.type}; "
            "on arrays use where, &, | and ~"
        )
    return bool(value)


def evaluate_operator(operator: ast.AST, *values: Any) -> Any:
    if isinstance(operator, ast.MatMult):
        return BUILTIN_FUNCTIONS["matmul"](*values)
    if isinstance(operator, ast.Add) and isinstance(values[0], tuple) and isinstance(values[1], tuple):
        return values[0] + values[1]
    return apply_elementwise(_OPERATOR_OPS[type(operator)], *values)


def evaluate_comparison(operator: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(operator, ast.In | ast.NotIn):
        if not isinstance(right, tuple) or any(isinstance(operand, Node | ComplexArray) for operand in (left, *right)):
            raise UserError("`in` requires a number or a string on the left, and a list of constants on the right")
        return (left in right) == isinstance(operator, ast.In)
    if isinstance(operator, ast.Is | ast.IsNot):
        return (left == right) == isinstance(operator, ast.Is)
    has_string_or_null = any(operand is None or isinstance(operand, str) for operand in (left, right))
    if isinstance(operator, ast.Eq | ast.NotEq) and (
        has_string_or_null or (isinstance(left, tuple) and isinstance(right, tuple))
    ):
        return (left == right) == isinstance(operator, ast.Eq)
    return evaluate_operator(operator, left, right)


def evaluate_subscript(value: Any, parts: tuple[Any, ...]) -> Any:
    """Evaluate `value[parts]`, where `parts` are the comma-separated subscripts."""
    if isinstance(value, IndexedWeight):
        if len(parts) != 1:
            raise UserError(f"{value.name} takes one index per subscript, as in {value.name}[i], got {len(parts)}")
        index = parts[0] if isinstance(parts[0], str) else require_integer(parts[0], f"the index of {value.name}")
        return value.resolve_index(index)
    if isinstance(value, CachedValue):
        return value.slice_prefix(parts)
    if isinstance(value, tuple) and len(parts) == 1:
        if isinstance(parts[0], slice):
            return tuple(value[index] for index in slice_to_range(parts[0], len(value)))
        if isinstance(parts[0], int | float):
            return value[normalize_index(parts[0], len(value))]
    if not isinstance(value, Node | tuple):
        raise UserError(f"cannot index {builders.describe_value(value)}")
    return apply_subscript(as_array(value), parts)


def evaluate_attribute(value: Any, name: str) -> Any:
    if is_complex(value):
        z = as_complex_array(value)
        complex_attributes = {"T": z.map(transpose), "dtype": COMPLEX_DTYPE_NAMES[0], "real": z.real, "imag": z.imag}
        return complex_attributes[name] if name in complex_attributes else evaluate_attribute(z.real, name)
    x = as_array(value)
    if name not in ARRAY_ATTRIBUTES:
        raise UserError(f"an array has no attribute '{name}'.{suggest_typo_fix(name, ARRAY_ATTRIBUTES)}")
    return ARRAY_ATTRIBUTES[name](x)
