"""The names that every spec can use. A function that NumPy has keeps its name, arguments and broadcasting."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from specs.builtins import (
    arithmetic,
    complex_numbers,
    contraction,
    fourier,
    indexing,
    random_numbers,
    reductions,
    scan_sort,
    scatter,
    shapes,
    windows,
)
from specs.builtins.attention import select_keys
from specs.builtins.histogram import histogram
from specs.ir import builders
from specs.ir.graph import COMPLEX_DTYPE_NAMES, NUMPY_DTYPES
from specs.ir.opcodes import Op
from specs.support.errors import UserError

BUILTIN_CONSTANTS: Mapping[str, Any] = {
    **dict.fromkeys(("true", "TRUE"), True),  # YAML's spellings; Python's parser knows True and False
    **dict.fromkeys(("false", "FALSE"), False),
    **dict.fromkeys(("null", "Null", "NULL", "newaxis"), None),
    "pi": math.pi,
    "inf": math.inf,
    "nan": math.nan,
    **{spelling: dtype for dtype, numpy_name in NUMPY_DTYPES.items() for spelling in (dtype, numpy_name)},
    **dict.fromkeys(COMPLEX_DTYPE_NAMES, COMPLEX_DTYPE_NAMES[0]),
}

_ELEMENTWISE_SUMMARIES = {
    Op.EXP: "e to the power x.",
    Op.LOG: "The natural logarithm.",
    Op.SQRT: "The square root.",
    Op.TANH: "The hyperbolic tangent.",
    Op.SIN: "The sine, of radians.",
    Op.COS: "The cosine, of radians.",
    Op.ARCTAN2: "The angle of the point (x2, x1), from -pi to pi.",
    Op.ERF: "The error function.",
    Op.ERFINV: "The inverse of `erf`.",
    Op.ABS: "The absolute value.",
    Op.FLOOR: "Round down.",
    Op.CEIL: "Round up.",
    Op.MAXIMUM: "The larger of each pair.",
    Op.MINIMUM: "The smaller of each pair.",
    Op.POWER: "Also `x1 ** x2`.",
    Op.WHERE: "x where the condition holds, and y elsewhere.",
}


def refuse(message: Any) -> Any:
    """Raise an error with `message`, as in `n if n > 0 else refuse('n must be positive')`."""
    raise UserError(message if isinstance(message, str) else "refuse: message must be a string")


_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    *(arithmetic.create_elementwise_function(op, summary) for op, summary in _ELEMENTWISE_SUMMARIES.items()),
    *(arithmetic.clip, arithmetic.astype, arithmetic.wrapping_add, arithmetic.wrapping_multiply),
    *(reductions.sum_, reductions.mean, reductions.max_, reductions.min_, reductions.argmax, reductions.argmin),
    *(reductions.prod, reductions.segment_reduce),
    *(shapes.arange, shapes.zeros, shapes.ones, shapes.len_, shapes.reshape, shapes.transpose),
    *(shapes.broadcast_to, shapes.concatenate, shapes.stack, indexing.take, indexing.take_along_axis),
    *(windows.pad, windows.sliding_window_view),
    *(scan_sort.cumsum, scan_sort.cumprod, scan_sort.cummax, scan_sort.cummin),
    *(scan_sort.sort, scan_sort.argsort, scan_sort.top_k, scan_sort.quantile),
    *(scatter.bincount, histogram, scatter.add_at),
    *(contraction.matmul, contraction.einsum, select_keys),
    *(complex_numbers.real, complex_numbers.imag, complex_numbers.conj, complex_numbers.angle),
    *(fourier.fft, fourier.ifft, fourier.rfft, fourier.irfft),
    *(fourier.fft2, fourier.ifft2, fourier.rfft2, fourier.irfft2),
    *(random_numbers.uniform, random_numbers.normal, random_numbers.integers, random_numbers.threefry2x32),
    refuse,
)
# The real functions that are linear in these parameters, and so apply to each part of complex values.
_LINEAR_PARAMETERS = {
    **dict.fromkeys(("sum", "mean", "cumsum", "reshape", "transpose", "take"), ("a",)),
    **dict.fromkeys(("concatenate", "stack"), ("arrays",)),
    "take_along_axis": ("arr",),
    "broadcast_to": ("array",),
    "pad": ("array", "constant_values"),
    "sliding_window_view": ("x",),
    "add_at": ("a", "b"),
}


def _extend_to_complex(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if name in _LINEAR_PARAMETERS:
        return complex_numbers.extend_linear(function, *_LINEAR_PARAMETERS[name])
    if name in ("matmul", "einsum"):
        return complex_numbers.extend_multilinear(function)
    return complex_numbers.extend_dtype(function) if name in ("astype", "zeros", "ones") else function


BUILTIN_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    name: _extend_to_complex(name, function) for function in _FUNCTIONS for name in [function.__name__.rstrip("_")]
}
ARRAY_METHODS = (
    *("astype", "reshape", "transpose", "take", "clip", "conj"),
    *("sum", "prod", "mean", "max", "min", "argmax", "argmin", "cumsum", "cumprod", "argsort"),
)


def format_signature(function: Callable[..., Any]) -> str:
    def format_parameter(parameter: inspect.Parameter) -> str:
        default = "" if parameter.default is parameter.empty else f"={builders.describe_value(parameter.default)}"
        prefix = "*" * (parameter.kind is parameter.VAR_POSITIONAL) + "**" * (parameter.kind is parameter.VAR_KEYWORD)
        return prefix + parameter.name + default

    parameters = inspect.signature(function).parameters.values()
    return f"{function.__name__.rstrip('_')}({', '.join(map(format_parameter, parameters))})"


def check_call_arguments(function: Callable[..., Any], positional_count: int, keyword_names: tuple[str, ...]) -> None:
    # The cache key is the unbound function, so that the cache keeps no evaluator alive.
    unbound = getattr(function, "__func__", function)
    if mismatch := _find_signature_mismatch(unbound, positional_count + (unbound is not function), keyword_names):
        raise UserError(f"{format_signature(function)}: {mismatch}")


@lru_cache(maxsize=1024)
def _find_signature_mismatch(
    function: Callable[..., Any], positional_count: int, keyword_names: tuple[str, ...]
) -> str | None:
    try:
        inspect.signature(function).bind(*range(positional_count), **dict.fromkeys(keyword_names))
    except TypeError as error:
        return str(error)
    return None
