"""Pads batches so that a multi-row tile never crosses a batch boundary."""

from planner.rules.rewriter import Rewriter
from specs.builtins.windows import pad_axis
from specs.ir import builders
from specs.ir.graph import Node
from specs.ir.op_definitions import get_operands
from specs.ir.opcodes import Op

BATCH_ROW_ALIGNMENT = 8  # the minimum row count of a matmul tile, and the maximum of an attention tile
MAX_PADDING_FRACTION = 1 / 6  # of a matmul's rows, to allow tiles with more rows


def pad_batches(rewriter: Rewriter) -> None:
    """Repeat the last row of each batch of a matmul or of attention, up to a multiple of the tile size.

    x[B, 197, K] @ w[B, K, N]  ->  (pad(x)[B, 224, K] @ w)[:, :197]
    """

    def pad_node(node: Node, _original: Node) -> Node:
        (x, *other_args), batch_count = node.args, _get_batch_count(node)
        row_count, padding_row_count = x.shape[0] // batch_count, _count_padding_rows(node)
        padded_x = pad_axis(
            builders.reshape(x, (batch_count, row_count, *x.shape[1:])), 1, 0, padding_row_count, mode="edge"
        )
        padded_row_count, trailing_shape = batch_count * (row_count + padding_row_count), node.shape[1:]
        result = node.with_args(
            (builders.reshape(padded_x, (padded_row_count, *x.shape[1:])), *other_args),
            (padded_row_count, *trailing_shape),
        )
        return builders.reshape(
            builders.slice_axis(
                builders.reshape(result, (batch_count, row_count + padding_row_count, *trailing_shape)),
                1,
                range(row_count),
            ),
            node.shape,
        )

    rewriter.replace_nodes(_count_padding_rows, pad_node)


def _get_batch_count(node: Node) -> int:
    if node.op is Op.MATMUL and len(node.args[1].shape) == 3:
        return node.args[1].shape[0]
    return get_operands(node)["lengths"].size if node.op is Op.BATCHED_ATTENTION else 1


def _count_padding_rows(node: Node) -> int:
    """Return the padding per batch for the largest tile within `MAX_PADDING_FRACTION`, or for the smallest tile."""
    batch_count = _get_batch_count(node)
    if batch_count <= 1 or (row_count := node.shape[0] // batch_count) < BATCH_ROW_ALIGNMENT:
        return 0
    large_tile_paddings = (
        [-row_count % (BATCH_ROW_ALIGNMENT << shift) for shift in (3, 2, 1)] if node.op is Op.MATMUL else []
    )
    return next(
        (padding for padding in large_tile_paddings if padding <= MAX_PADDING_FRACTION * row_count),
        -row_count % BATCH_ROW_ALIGNMENT,
    )
