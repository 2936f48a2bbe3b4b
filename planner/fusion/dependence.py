"""Dependence analysis: how an operation's result depends on its argument. All fusion decisions use this measure.

An edge has P partitions if, with both arrays split into P equal contiguous ranges, range i of the result reads only
range i of the argument. An elementwise edge has one partition per element, a rotation of adjacent pairs has half as
many, and a norm has one per row. Any divisor of P is also valid, so a path's partition count is the gcd of its edges'
counts, and a consumer can fuse into a kernel whose tiles consist of whole partitions.
"""

import math

from planner.layouts.storage import ACTIVATION_BLOCK_SIZE, CACHE_VECTOR_WIDTH
from specs.ir.attributes import PadAttributes, RecurrentAttributes, SliceAttributes
from specs.ir.graph import Node, Shape
from specs.ir.op_definitions import ELEMENTWISE_OPS, REINDEXING_OPS, get_operand_names, get_operands
from specs.ir.opcodes import Op

_WORK_ITEM_SIZES = {Op.QUANTIZE_ACTIVATIONS: ACTIVATION_BLOCK_SIZE, Op.KV_CACHE: CACHE_VECTOR_WIDTH}


def count_work_items(node: Node) -> int:
    """Return the number of work items of `node`. One thread or one reduction group computes each."""
    if node.op is Op.RECENT:
        return node.args[0].size
    return node.size // _WORK_ITEM_SIZES.get(node.op, 1)


def preserves_index(node: Node, arg_index: int) -> bool:
    """Return whether argument `arg_index` is read at the index that the loop of `node` iterates over."""
    if node.op in REINDEXING_OPS:
        return node.op is Op.GATHER and arg_index == 1 and node.args[1].size == node.size
    return node.op is Op.REDUCE or node.args[arg_index].size == node.size


def count_edge_partitions(node: Node, arg_index: int) -> int:
    """Return the partition count of the edge from `node` to its argument `arg_index`."""
    arg = node.args[arg_index]
    if node.op in ELEMENTWISE_OPS:
        return _count_broadcast_partitions(node.shape, arg.shape)
    match node.op:
        case Op.RESHAPE | Op.REDUCE:
            return node.size
        case Op.QUANTIZE_ACTIVATIONS | Op.KV_CACHE:
            return count_work_items(node) if arg_index == 0 else node.shape[0]
        case Op.TRANSPOSE:
            return math.prod(
                node.shape[
                    : _count_leading_true([axis == source_axis for axis, source_axis in enumerate(node.permutation)])
                ]
            )
        case Op.SLICE:
            axes = zip(node.shape, arg.shape, node.get_attributes(SliceAttributes).steps, strict=True)
            return math.prod(
                node.shape[
                    : _count_leading_true(
                        [result_length == arg_length and step == 1 for result_length, arg_length, step in axes]
                    )
                ]
            )
        case Op.PAD:
            return math.prod(node.shape[: node.get_attributes(PadAttributes).axis])
        case Op.CONCATENATE | Op.WINDOW:
            return math.prod(node.shape[: node.axis])
        case Op.GATHER:
            outer_size = math.prod(node.shape[: node.axis])
            return outer_size if arg_index == 0 else arg.size if outer_size == 1 else 1
        case Op.MATMUL:
            return arg.shape[0] if arg_index == 0 or len(arg.shape) == 3 else 1
        case Op.BATCHED_ATTENTION if 1 <= arg_index <= 3:
            return get_operands(node)["lengths"].size
        case Op.ATTENTION | Op.BATCHED_ATTENTION | Op.PAGED_ATTENTION:
            return math.prod(arg.shape[:2]) if arg_index == 0 or arg.op is Op.KV_CACHE else 1
        case Op.RECENT:
            is_per_token = arg_index == 0 and node.get_attributes(RecurrentAttributes).has_one_token_per_sequence
            return count_work_items(node) if is_per_token else 1
        case Op.RECURRENCE:  # the kernel processes tokens in order, so earlier rows are read through the state
            name = get_operand_names(node.op, len(node.args))[arg_index]
            return (
                arg.size if name == "value" else 1 if name in ("state", "state_indices") else math.prod(arg.shape[:2])
            )
        case Op.SCAN | Op.SORT | Op.ARGSORT:
            return math.prod(node.shape[:-1])
        case Op.FFT:
            return math.prod(node.shape[:-2])
        case Op.SELECT_KEYS | Op.SAMPLE | Op.SCATTER | Op.SEGMENT_REDUCE:
            return 1
    return _count_broadcast_partitions(node.shape, arg.shape)


def _count_broadcast_partitions(result_shape: Shape, arg_shape: Shape) -> int:
    padded_shape = (1,) * (len(result_shape) - len(arg_shape)) + arg_shape
    return math.prod(
        result_shape[
            : _count_leading_true(
                [
                    result_length == arg_length
                    for result_length, arg_length in zip(result_shape, padded_shape, strict=True)
                ]
            )
        ]
    )


def _count_leading_true(flags: list[bool]) -> int:
    return flags.index(False) if False in flags else len(flags)
