"""The semantics of the element-wise ops: their NumPy functions and dtype promotion."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, Literal, NamedTuple

import numpy as np

from specs.ir.attributes import ReductionKind
from specs.ir.op_definitions import COMPARISON_OPS
from specs.ir.opcodes import Op

THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))  # of the rounds between two key injections, alternately
THREEFRY_INJECTION_COUNT = 5
THREEFRY_KEY_PARITY = 0x1BD11BDA


class ElementwiseFunction(NamedTuple):
    numpy_function: Callable[..., Any]
    # The minimum dtype that the operands are promoted to. "bits" and "integer" reject floats.
    operand_kind: Literal["any", "bits", "integer", "i32", "f32"]


def _compute_erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.result_type(x, np.float32)])(x)


def _compute_erfinv(x: Any) -> Any:
    magnitudes = np.abs(np.asarray(x, np.float64))
    quantiles = np.vectorize(NormalDist().inv_cdf, otypes=[float])(np.where(magnitudes < 1, (1 - magnitudes) / 2, 0.5))
    # Near 0, where `1 - magnitudes` loses digits, the first term of the series is exact.
    results = np.where(magnitudes < 1e-7, magnitudes * math.sqrt(math.pi) / 2, quantiles / math.sqrt(2))
    return np.copysign(np.select([magnitudes < 1, magnitudes == 1], [results, np.inf], np.nan), x)


def _compute_threefry(*operands: Any) -> Any:
    key0, key1, counter0, counter1, word = (np.asarray(operand).astype(np.uint32) for operand in operands)
    keys = key0, key1, key0 ^ key1 ^ THREEFRY_KEY_PARITY
    x0: Any = counter0 + key0
    x1: Any = counter1 + key1
    for injection in range(1, THREEFRY_INJECTION_COUNT + 1):
        for rotation in THREEFRY_ROTATIONS[(injection - 1) % 2]:
            x0 = x0 + x1
            x1 = x0 ^ (x1 << rotation | x1 >> 32 - rotation)
        x0, x1 = x0 + keys[injection % 3], x1 + keys[(injection + 1) % 3] + injection
    return np.where(word, x1, x0)


def _convert_to_integer(x: Any, dtype: type[np.integer[Any]]) -> Any:
    """Wrap an integer. Truncate and saturate a float: NumPy leaves values out of range undefined."""
    values, limits = np.asarray(x), np.iinfo(dtype)
    if values.dtype.kind == "f":
        values = np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, limits.max)
    return values.astype(dtype)


def _map_to_numpy(operand_kind: Literal["bits", "integer", "i32", "f32"], *ops: Op) -> dict[Op, ElementwiseFunction]:
    """Map each of `ops` to the NumPy function of the same name."""
    return {op: ElementwiseFunction(getattr(np, str(op)), operand_kind) for op in ops}


ELEMENTWISE_FUNCTIONS: dict[Op, ElementwiseFunction] = {
    **_map_to_numpy("f32", Op.EXP, Op.LOG, Op.SQRT, Op.TANH, Op.SIN, Op.COS, Op.FLOOR, Op.CEIL, Op.DIVIDE, Op.POWER),
    **_map_to_numpy("i32", Op.ABS, Op.NEGATIVE, Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.FLOOR_DIVIDE, Op.REMAINDER),
    **_map_to_numpy("i32", Op.MAXIMUM, Op.MINIMUM, *COMPARISON_OPS),
    **_map_to_numpy("bits", Op.BITWISE_AND, Op.BITWISE_OR, Op.BITWISE_XOR, Op.INVERT),
    **_map_to_numpy("integer", Op.LEFT_SHIFT, Op.RIGHT_SHIFT),
    Op.THREEFRY: ElementwiseFunction(_compute_threefry, "integer"),
    Op.ARCTAN2: ElementwiseFunction(np.arctan2, "f32"),
    Op.ERFINV: ElementwiseFunction(_compute_erfinv, "f32"),
    Op.ERF: ElementwiseFunction(_compute_erf, "f32"),
    Op.WHERE: ElementwiseFunction(np.where, "any"),
    Op.CHECK: ElementwiseFunction(lambda value, _condition: value, "any"),
    Op.CHECK_RANGE: ElementwiseFunction(np.clip, "i32"),
    Op.COPY: ElementwiseFunction(np.asarray, "any"),
    Op.TO_F32: ElementwiseFunction(lambda x: np.asarray(x, np.float64), "any"),
    Op.TO_I32: ElementwiseFunction(lambda x: _convert_to_integer(x, np.int32), "any"),
    Op.TO_U32: ElementwiseFunction(lambda x: _convert_to_integer(x, np.uint32), "any"),
    Op.TO_BOOL: ElementwiseFunction(lambda x: np.asarray(x, np.bool_), "any"),
}
# The binary op that a reduction or a scan of each kind applies.
COMBINERS = {
    ReductionKind.SUM: Op.ADD,
    ReductionKind.PRODUCT: Op.MULTIPLY,
    ReductionKind.MAX: Op.MAXIMUM,
    ReductionKind.MIN: Op.MINIMUM,
}
