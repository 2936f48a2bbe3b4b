"""Axis rules: for each opcode, the axis of each operand that an axis of the result is computed from.

A *row* is all the elements that belong to one index of a chosen dimension, such as one token. An opcode without a
rule mixes every axis, and so does a rule that returns None.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from specs.ir.attributes import PadAttributes, SliceAttributes
from specs.ir.graph import AttentionAttributes, Node, Shape
from specs.ir.op_definitions import ELEMENTWISE_OPS, get_captured_arrays, get_operands
from specs.ir.opcodes import Op


class RowAxis(NamedTuple):
    """Index i of `axis` belongs to row `i // run_length % row_count`. Reshapes can merge other axes into it."""

    axis: int
    run_length: int = 1

    def is_leading(self, shape: Shape, row_count: int) -> bool:
        """Return whether the rows are contiguous and in order, so that the first rows are a prefix of the array."""
        return math.prod(shape[: self.axis + 1]) == self.run_length * row_count


# For each operand, the axis from which a row of the result reads the same row, or None if it reads the whole operand.
OperandAxes = list[RowAxis | None]
AxisRule = Callable[[Node, RowAxis, int], OperandAxes | None]


def get_leading_axis(node: Node, row_count: int) -> RowAxis | None:
    """Return the first axis of `node` as `row_count` contiguous rows, or None if it does not divide into them."""
    has_rows = node.size and node.shape and node.shape[0] % row_count == 0
    return RowAxis(0, node.shape[0] // row_count) if has_rows else None


def map_operand_axes(node: Node, row_axis: RowAxis, row_count: int) -> OperandAxes | None:
    """Apply the axis rule of `node`. Return None if a row of the result depends on other rows of an operand."""
    rule = _map_broadcast if node.op in ELEMENTWISE_OPS else _AXIS_RULES.get(node.op)
    return rule(node, row_axis, row_count) if rule else None


def _map_broadcast(node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes:
    axes = [row_axis.axis - len(node.shape) + len(operand.shape) for operand in node.args]
    return [
        row_axis._replace(axis=axis) if axis >= 0 and operand.shape[axis] == node.shape[row_axis.axis] else None
        for operand, axis in zip(node.args, axes, strict=True)
    ]


def _map_reshape(node: Node, row_axis: RowAxis, row_count: int) -> OperandAxes | None:
    row_stride, shape = row_axis.run_length * math.prod(node.shape[row_axis.axis + 1 :]), node.args[0].shape
    for axis, length in enumerate(shape):
        run_length, remainder = divmod(row_stride, math.prod(shape[axis + 1 :]))
        if not remainder and length % (run_length * row_count) == 0:
            return [RowAxis(axis, run_length)]
    return None


def _map_transpose(node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes:
    return [row_axis._replace(axis=node.permutation[row_axis.axis])]


def _map_slice(node: Node, row_axis: RowAxis, row_count: int) -> OperandAxes | None:
    starts, steps = node.get_attributes(SliceAttributes)
    start, step = starts[row_axis.axis], steps[row_axis.axis]
    period = row_axis.run_length * step * row_count
    is_aligned = step > 0 and node.args[0].shape[row_axis.axis] % period == 0 and start % period < step
    return [RowAxis(row_axis.axis, row_axis.run_length * step)] if is_aligned else None


def _map_pad(node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes | None:
    return None if row_axis.axis == node.get_attributes(PadAttributes).axis else [row_axis]


def _map_window(node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes | None:
    if row_axis.axis in (node.axis, node.axis + 1):
        return None
    return [row_axis._replace(axis=row_axis.axis - (row_axis.axis > node.axis))]


def _map_concatenate(node: Node, row_axis: RowAxis, row_count: int) -> OperandAxes | None:
    has_all_rows = all(part.shape[row_axis.axis] % (row_axis.run_length * row_count) == 0 for part in node.args)
    return [row_axis] * len(node.args) if has_all_rows else None


def _map_gather(node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes:
    index_axis, index_rank = row_axis.axis - node.axis, len(node.args[1].shape)
    if 0 <= index_axis < index_rank:
        return [None, row_axis._replace(axis=index_axis)]
    return [row_axis if index_axis < 0 else row_axis._replace(axis=row_axis.axis - index_rank + 1), None]


def _map_reduction(_node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes:
    return [row_axis]


def _map_last_axis_op(node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes | None:
    return [row_axis] if row_axis.axis < len(node.shape) - 1 else None


def _map_segment_reduction(node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes | None:
    return [*[None] * (len(node.args) - 1), row_axis] if row_axis.axis < len(node.shape) - 1 else None


def _map_fft(node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes | None:
    return [row_axis, row_axis] if row_axis.axis < len(node.shape) - 2 else None


def _map_matmul(node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes | None:
    weights = node.args[1]
    is_batched = len(weights.shape) == 3
    if row_axis.axis == 1:
        return [None, row_axis._replace(axis=int(is_batched))]
    if not is_batched:
        return [row_axis, None]
    return [row_axis, _map_to_batches(node, row_axis, weights.shape[0])]


def _map_to_batches(node: Node, row_axis: RowAxis, batch_count: int) -> RowAxis | None:
    """Return the row axis of a per-batch operand, or None unless each row consists of whole batches."""
    run_length, remainder = divmod(row_axis.run_length, node.shape[0] // batch_count)
    return None if remainder else RowAxis(0, run_length)


def _map_attention(node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes | None:
    (query, keys, *_), attributes = node.args, node.get_attributes(AttentionAttributes)
    if attributes.score_function:  # it may depend on the head and on the query's row
        return None
    if row_axis.axis == 1 and query.shape[1] == keys.shape[1]:
        return [row_axis, row_axis, row_axis]
    return None if row_axis.axis or attributes.causal else [row_axis, None, None]


def _map_batched_attention(node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes | None:
    _query, keys, _values, lengths, *captured_arrays = node.args
    sequence_axis = None if row_axis.axis else _map_to_batches(node, row_axis, lengths.size)
    if sequence_axis is None:
        return None
    key_axis = RowAxis(0, sequence_axis.run_length * keys.shape[0] // lengths.size)
    return [row_axis, key_axis, key_axis, sequence_axis, *[None] * len(captured_arrays)]


def _map_sequence_op(node: Node, row_axis: RowAxis, row_count: int) -> OperandAxes | None:
    """Map the token axis to each per-token operand. The batch metadata restricts a token to its sequence's past."""
    if row_axis != RowAxis(0) or node.shape[0] != row_count:
        return None
    operands = get_operands(node)
    shared_names = {"state", "page_table"}
    if node.op is Op.PAGED_ATTENTION:
        shared_names.update(get_captured_arrays(node, list(operands)))
    return [
        None if name in shared_names or operand.op is Op.ENCODER_CACHE else row_axis
        for name, operand in operands.items()
    ]


def _map_cache_write(_node: Node, row_axis: RowAxis, _row_count: int) -> OperandAxes | None:
    return None if row_axis.axis else [row_axis, row_axis]


_AXIS_RULES: Mapping[Op, AxisRule] = {
    Op.BROADCAST: _map_broadcast,
    Op.ELEMENTWISE_LOOP: _map_broadcast,
    Op.QUANTIZE_ACTIVATIONS: _map_last_axis_op,
    Op.RESHAPE: _map_reshape,
    Op.TRANSPOSE: _map_transpose,
    Op.SLICE: _map_slice,
    Op.PAD: _map_pad,
    Op.WINDOW: _map_window,
    Op.CONCATENATE: _map_concatenate,
    Op.GATHER: _map_gather,
    Op.REDUCE: _map_reduction,
    Op.SEGMENT_REDUCE: _map_segment_reduction,
    Op.SCAN: _map_last_axis_op,
    Op.SORT: _map_last_axis_op,
    Op.ARGSORT: _map_last_axis_op,
    Op.FFT: _map_fft,
    Op.MATMUL: _map_matmul,
    Op.ATTENTION: _map_attention,
    Op.BATCHED_ATTENTION: _map_batched_attention,
    Op.PAGED_ATTENTION: _map_sequence_op,
    Op.SELECT_KEYS: _map_sequence_op,
    Op.KV_CACHE: _map_cache_write,
    Op.RECENT: _map_sequence_op,
    Op.RECURRENCE: _map_sequence_op,
}
