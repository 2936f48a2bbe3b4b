"""Node constructors. Each infers the shape and dtype of its result, and raises UserError for invalid operands."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from specs.ir.attributes import (
    AxisAttributes,
    LiteralAttributes,
    ReductionAttributes,
    ReductionKind,
    SliceAttributes,
    TransposeAttributes,
    WeightAttributes,
)
from specs.ir.elementwise import ELEMENTWISE_FUNCTIONS
from specs.ir.graph import DType, Node, Shape, create_node
from specs.ir.op_definitions import COMPARISON_OPS
from specs.ir.opcodes import Op
from specs.support.errors import UserError
from specs.support.integers import ceil_div

Scalar = bool | int | float
Operand = Node | Scalar

MAX_RANK = 16
MAX_AXIS_LENGTH = 2**31 - 1
MAX_ELEMENTS = 2**48  # large, since a value inside a fused kernel is never materialized
_CAST_OPS = {"f32": Op.TO_F32, "i32": Op.TO_I32, "u32": Op.TO_U32, "bool": Op.TO_BOOL}
_DTYPE_RANKS = {"bool": 0, "i32": 1, "u32": 2, "f32": 3}
_MIN_DTYPES: Mapping[str, DType] = {"any": "bool", "bits": "bool", "integer": "i32", "i32": "i32", "f32": "f32"}
INTEGER_RANGES = {"i32": range(-(2**31), 2**31), "u32": range(2**32)}


def get_dtype(value: Operand) -> DType:
    if isinstance(value, Node):
        return value.dtype
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int | float):
        return "i32" if isinstance(value, int) else "f32"
    if hasattr(value, "imag"):
        raise UserError(f"expected real values, got {describe_value(value)}; use real(z), imag(z) or abs(z)")
    raise UserError(f"expected an array or a number, not {describe_value(value)}")


def describe_value(value: Any) -> str:
    if isinstance(value, Node):
        return value.type
    if isinstance(value, tuple):
        return "a list"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if callable(value):
        return f"the function {value.__name__.rstrip('_')}"
    return repr(value)[:80]


def promote_dtypes(*values: Operand, min_dtype: DType = "bool") -> DType:
    """Return the common dtype of `values`. An integer constant may be u32, but an i32 array may not."""
    common_dtype = max([min_dtype, *map(get_dtype, values)], key=_DTYPE_RANKS.__getitem__)
    if common_dtype == "u32":
        for value in values:
            if isinstance(value, Node) and value.dtype == "i32":
                if value.op is not Op.LITERAL:
                    raise UserError(f"cannot combine u32 with {value.type}; convert one operand with astype(...)")
                literal(value.literal_value, "u32")  # rejects a negative value
    return common_dtype


def literal(value: Scalar, dtype: DType) -> Node:
    if dtype == "i32" and not -(2**31) <= value < 2**31:
        raise UserError(f"{value} does not fit in an i32; use floats")
    if dtype == "u32" and not 0 <= value < 2**32:
        raise UserError(f"{value} does not fit in a u32, whose range is 0 to 2**32 - 1")
    convert = {"f32": float, "i32": int, "u32": int, "bool": bool}[dtype]
    return create_node(Op.LITERAL, (), (), dtype, LiteralAttributes(convert(value)))


def cast(value: Operand, dtype: DType) -> Node:
    if not isinstance(value, Node):
        get_dtype(value)
        return literal(value, dtype)
    return value if value.dtype == dtype else create_node(_CAST_OPS[dtype], (value,), value.shape, dtype)


def as_node(value: Operand) -> Node:
    return cast(value, get_dtype(value))


def validate_shape(shape: Sequence[int]) -> Shape:
    if len(shape) > MAX_RANK:
        raise UserError(f"an array may have at most {MAX_RANK} axes, got {len(shape)}")
    for length in shape:
        if type(length) is not int or not 0 <= length <= MAX_AXIS_LENGTH:
            raise UserError(
                f"a dimension must be an integer from 0 to {MAX_AXIS_LENGTH:,}, got {describe_value(length)}"
            )
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise UserError(f"an array of shape {list(shape)} is too large; the limit is {MAX_ELEMENTS:,} elements")
    return tuple(shape)


def flatten(x: Node) -> Node:
    """Reshape `x` to one axis, whose length must fit in an i32."""
    if x.size > MAX_AXIS_LENGTH:
        raise UserError(
            f"a flattened array may have at most {MAX_AXIS_LENGTH:,} elements, got {x.size:,}; use smaller sizes"
        )
    return reshape(x, (x.size,))


def validate_buffer_size(x: Node) -> Node:
    if x.size > MAX_AXIS_LENGTH:
        raise UserError(f"an input, output or state may have at most {MAX_AXIS_LENGTH:,} elements, got {x.type}")
    return x


@lru_cache(maxsize=4096)
def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for lengths in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        non_unit_lengths = set(lengths) - {1}
        if len(non_unit_lengths) > 1:
            raise UserError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(non_unit_lengths.pop() if non_unit_lengths else 1)
    if math.prod(filter(None, result)) > MAX_ELEMENTS:
        raise UserError(f"an array of shape {result} is too large; the limit is {MAX_ELEMENTS:,} elements")
    return tuple(result)


def elementwise(op: Op, *values: Operand) -> Node:
    operand_kind = ELEMENTWISE_FUNCTIONS[op].operand_kind
    condition = (cast(values[0], "bool"),) if op is Op.WHERE else ()
    operands = values[len(condition) :]
    dtype = promote_dtypes(*operands, min_dtype=_MIN_DTYPES[operand_kind])
    if operand_kind == "integer" and dtype == "f32":
        raise UserError("<< and >> require integer operands, got f32; multiply or divide by a power of 2")
    if operand_kind == "bits" and dtype == "f32":
        suggestion = "a power is written **" if op is Op.BITWISE_XOR else "put comparisons in parentheses"
        raise UserError(f"&, |, ^ and ~ require bool or integer operands, got f32; {suggestion}")
    args = (*condition, *[cast(value, dtype) for value in operands])
    shape = broadcast_shapes(*[arg.shape for arg in args])
    return create_node(op, args, shape, "bool" if op in COMPARISON_OPS else dtype)


def full(shape: Shape, value: Scalar, dtype: DType) -> Node:
    return broadcast(literal(value, dtype), shape)


def iota(length: int) -> Node:
    return create_node(Op.IOTA, (), validate_shape([length]), "i32")


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if math.prod(shape) != x.size:
        raise UserError(f"cannot reshape {x.type}, of {x.size} elements, to {list(shape)}")
    if x.op is Op.RESHAPE:
        x = x.args[0]
    return x if x.shape == shape else create_node(Op.RESHAPE, (x,), shape, x.dtype)


def broadcast(x: Node, shape: Shape) -> Node:
    if broadcast_shapes(x.shape, shape) != shape:
        raise UserError(f"cannot broadcast {x.type} to {list(shape)}")
    return x if x.shape == shape else create_node(Op.BROADCAST, (x,), shape, x.dtype)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    shape = tuple(x.shape[axis] for axis in axes)
    if x.op is Op.TRANSPOSE:
        x, axes = x.args[0], [x.permutation[axis] for axis in axes]
    non_unit_axes = [axis for axis in axes if x.shape[axis] != 1]
    if non_unit_axes == sorted(non_unit_axes):
        return reshape(x, shape)
    return create_node(Op.TRANSPOSE, (x,), shape, x.dtype, TransposeAttributes(tuple(axes)))


def move_axis(x: Node, source: int, destination: int) -> Node:
    """Return `numpy.moveaxis(x, source, destination)`."""
    axes = list(range(len(x.shape)))
    moved_axis = axes.pop(source)
    axes.insert(destination % len(x.shape), moved_axis)
    return transpose(x, axes)


def strided_slice(x: Node, ranges: Sequence[range]) -> Node:
    """Return the slice of `x` that `ranges` selects, with one range per leading axis."""
    ranges = [*ranges, *map(range, x.shape[len(ranges) :])]
    if all(indices == range(length) for indices, length in zip(ranges, x.shape, strict=True)):
        return x
    shape = tuple(map(len, ranges))
    if 0 in shape:
        return full(shape, 0, x.dtype)
    if x.op is Op.WEIGHT and math.prod(shape[:-1]) > 1 and (sliced_weight := _slice_weight_rows(x, ranges)):
        return sliced_weight
    starts = tuple(indices.start for indices in ranges)
    steps = tuple(indices.step if len(indices) > 1 else 1 for indices in ranges)
    return create_node(Op.SLICE, (x,), shape, x.dtype, SliceAttributes(starts, steps))


def _slice_weight_rows(weight: Node, ranges: Sequence[range]) -> Node | None:
    """Return whole rows of `weight` as a weight node, which kernels read directly in any format, or else None."""
    tensor = weight.tensor
    if (
        tensor.shape != weight.shape
        or ranges[-1] != range(weight.shape[-1])
        or any(indices.step != 1 for indices in ranges)
    ):
        return None
    for axis, indices in enumerate(ranges):
        if len(indices) < weight.shape[axis]:
            tensor = tensor.slice_axis(axis, indices)
    return create_node(Op.WEIGHT, (), tensor.shape, "f32", WeightAttributes(tensor))


def slice_axis(x: Node, axis: int, indices: range) -> Node:
    return strided_slice(x, [*map(range, x.shape[:axis]), indices])


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    first_shape = parts[0].shape
    for part in parts:
        if len(part.shape) != len(first_shape) or _remove_axis(part.shape, axis) != _remove_axis(first_shape, axis):
            raise UserError(f"cannot concatenate {parts[0].type} and {part.type} along axis {axis}")
    dtype = promote_dtypes(*parts)
    args = tuple(cast(part, dtype) for part in [part for part in parts if part.shape[axis]] or parts[:1])
    if len(args) == 1:
        return args[0]
    shape = (*first_shape[:axis], sum(part.shape[axis] for part in args), *first_shape[axis + 1 :])
    validate_shape(shape[axis : axis + 1])
    return create_node(Op.CONCATENATE, args, shape, dtype, AxisAttributes(axis))


def stack(parts: Sequence[Node], axis: int) -> Node:
    first_shape = parts[0].shape
    for part in parts:
        if part.shape != first_shape:
            raise UserError(f"cannot stack {parts[0].type} and {part.type}: their shapes differ")
    validate_shape((*first_shape, len(parts)))
    return concatenate([reshape(part, (*first_shape[:axis], 1, *first_shape[axis:])) for part in parts], axis)


def pad_last_axis(x: Node, length: int, fill_value: Scalar) -> Node:
    if length > MAX_AXIS_LENGTH:
        raise UserError(
            f"the last axis of {x.type}, padded to {length:,}, exceeds {MAX_AXIS_LENGTH:,} elements; split it"
        )
    padding = full((*x.shape[:-1], length - x.shape[-1]), fill_value, x.dtype)
    return concatenate([x, padding], len(x.shape) - 1)


def _remove_axis(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def validate_index_dtype(indices: Node) -> Node:
    if indices.dtype != "i32":
        suggestion = "select with where(...) instead of a mask" if indices.dtype == "bool" else "use astype(..., i32)"
        raise UserError(f"indices must be i32, not {indices.type}; {suggestion}")
    return indices


def wrap_negative_indices(indices: Node, length: int) -> Node:
    """Add `length` to the negative `indices`, which count from the end of the axis."""
    return elementwise(Op.WHERE, elementwise(Op.LESS, indices, 0), elementwise(Op.ADD, indices, length), indices)


def gather(table: Node, indices: Node, axis: int) -> Node:
    shape = validate_shape((*table.shape[:axis], *validate_index_dtype(indices).shape, *table.shape[axis + 1 :]))
    if table.shape[axis] == 0 and indices.size:
        raise UserError(f"cannot gather from the empty axis {axis} of {table.type}")
    return create_node(Op.GATHER, (table, indices), shape, table.dtype, AxisAttributes(axis))


def get_reduction_identity(kind: ReductionKind, dtype: DType) -> Scalar:
    """Return the identity element of the reduction `kind` for `dtype`."""
    if kind in (ReductionKind.SUM, ReductionKind.PRODUCT):
        return int(kind is ReductionKind.PRODUCT)
    if dtype == "f32":
        return math.inf if kind is ReductionKind.MIN else -math.inf
    return INTEGER_RANGES[dtype][-1 if kind is ReductionKind.MIN else 0]


def reduce(kind: ReductionKind, x: Node) -> Node:
    """Reduce `x` over its last axis."""
    if x.dtype == "bool":
        integer_result = reduce(kind, cast(x, "i32"))
        return cast(integer_result, "bool") if kind in (ReductionKind.MAX, ReductionKind.MIN) else integer_result
    shape = x.shape[:-1]
    if x.shape[-1] == 0:
        if kind not in (ReductionKind.SUM, ReductionKind.PRODUCT):
            raise UserError(f"{kind} of an empty axis is undefined")
        return full(shape, get_reduction_identity(kind, x.dtype), x.dtype)
    if x.shape[-1] == 1:
        return full(shape, 0, "i32") if kind is ReductionKind.ARGMAX else reshape(x, shape)
    return create_node(
        Op.REDUCE, (x,), shape, "i32" if kind is ReductionKind.ARGMAX else x.dtype, ReductionAttributes(kind)
    )


def split_into_blocks(x: Node, block_size: int, fill_value: Scalar) -> Node:
    """Split the last axis of `x` into blocks of `block_size`, padding the last block with `fill_value`."""
    block_count = ceil_div(x.shape[-1], block_size)
    padded = pad_last_axis(x, block_count * block_size, fill_value)
    return reshape(padded, (*x.shape[:-1], block_count, block_size))


def matmul(x: Node, w: Node) -> Node:
    shape = (x.shape[0], w.shape[-2])
    return create_node(Op.MATMUL, (x, w), shape, "f32") if x.shape[1] else full(shape, 0, "f32")
