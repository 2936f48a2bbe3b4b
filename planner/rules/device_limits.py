"""Rules that keep kernels within device limits."""

from planner.layouts.storage import get_storage_bytes
from planner.rules.rewriter import Rewriter
from specs.ir import builders
from specs.ir.attributes import ReductionKind, WeightAttributes
from specs.ir.graph import Attributes, ConstantAttributes, Node, create_node
from specs.ir.op_definitions import UPLOADED_OPS
from specs.ir.opcodes import Op
from specs.support.integers import ceil_div, round_up

MAX_UNSPLIT_REDUCTION_LENGTH = 1 << 15  # above this, one workgroup per row leaves most of a GPU idle
REDUCTION_BLOCK_SIZE = 1 << 12
MAX_CONCAT_OPERANDS = 3  # an operand may need two bindings, and a kernel may have only 8
MAX_STRUCT_BYTES = 1 << 30  # the shader compiler's limit on a struct's bytes


def split_long_reductions(rewriter: Rewriter) -> None:
    """Reduce a long axis in two steps, so that many workgroups share it.

    sum(x)  ->  sum(sum(blocks of x))
    """

    def split_reduction(node: Node, _original: Node) -> Node:
        x, kind = node.args[0], node.reduction_kind
        if x.shape[-1] <= MAX_UNSPLIT_REDUCTION_LENGTH:
            return node
        blocks = builders.split_into_blocks(x, REDUCTION_BLOCK_SIZE, builders.get_reduction_identity(kind, x.dtype))
        if kind is not ReductionKind.ARGMAX:
            return split_reduction(builders.reduce(kind, builders.reduce(kind, blocks)), node)
        best_block = split_reduction(
            builders.reduce(ReductionKind.ARGMAX, builders.reduce(ReductionKind.MAX, blocks)), node
        )
        index_in_block = builders.reduce(ReductionKind.ARGMAX, blocks)
        first_block = builders.elementwise(
            Op.MULTIPLY, builders.reshape(builders.iota(node.size), node.shape), index_in_block.shape[-1]
        )
        offset = builders.gather(
            builders.reshape(index_in_block, (index_in_block.size,)),
            builders.elementwise(Op.ADD, first_block, best_block),
            0,
        )
        return builders.elementwise(Op.ADD, builders.elementwise(Op.MULTIPLY, best_block, REDUCTION_BLOCK_SIZE), offset)

    # With `MAX_UNSPLIT_REDUCTION_LENGTH` rows or more, one workgroup per row already fills the device.
    rewriter.replace_nodes(
        lambda node: (
            node.op is Op.REDUCE and (node.size < MAX_UNSPLIT_REDUCTION_LENGTH or node.args[0].shape[-1] > 1 << 20)
        ),
        split_reduction,
    )


def split_large_weights(rewriter: Rewriter) -> None:
    """Split a weight that exceeds the binding limit into shards of rows.

    x @ w.T  ->  concatenate([x @ top.T, x @ bottom.T], axis=1)
    """
    limit_bytes = min(rewriter.limits.binding_bytes, MAX_STRUCT_BYTES)
    large_weights = {
        node for node in rewriter.nodes if node.op in UPLOADED_OPS and get_storage_bytes(node) > limit_bytes
    }

    def split_weight(weight: Node) -> list[Node]:
        row_count = weight.shape[0]
        # 1% margin for rounding the row count up
        shard_count = ceil_div(get_storage_bytes(weight) * 101, limit_bytes * 100)
        shard_rows = ceil_div(row_count, shard_count)
        if shard_rows >= 3200:
            shard_rows = round_up(shard_rows, 32)
        shards = []
        for start_row in range(0, row_count, shard_rows):
            row_range = range(start_row, min(row_count, start_row + shard_rows))
            attributes: Attributes
            if isinstance(weight.attributes, ConstantAttributes):
                attributes = ConstantAttributes(builders.strided_slice(weight.attributes.expression, [row_range]))
            else:
                attributes = WeightAttributes(weight.tensor, start_row)
            shards.append(
                rewriter.copy_debug_info(
                    create_node(weight.op, (), (len(row_range), *weight.shape[1:]), weight.dtype, attributes), weight
                )
            )
        return shards

    def rewrite_node(node: Node, original: Node) -> Node:
        if original in large_weights:
            return builders.concatenate(split_weight(node), 0)
        if node.op is Op.MATMUL:
            return builders.concatenate(
                [builders.matmul(node.args[0], shard) for shard in split_weight(original.args[1])], 1
            )
        # Gather from each shard separately, so that no kernel binds all of them.
        indices = builders.wrap_negative_indices(node.args[1], original.args[0].shape[0])
        broadcast_indices = builders.reshape(indices, indices.shape + (1,) * (len(node.shape) - len(indices.shape)))
        first_shard, *other_shards = split_weight(original.args[0])
        result, start_row = (
            builders.gather(first_shard, builders.elementwise(Op.MAXIMUM, indices, 0), 0),
            first_shard.shape[0],
        )
        for shard in other_shards:
            rows = builders.gather(shard, builders.elementwise(Op.SUBTRACT, indices, start_row), 0)
            result = builders.elementwise(
                Op.WHERE, builders.elementwise(Op.LESS, broadcast_indices, start_row), result, rows
            )
            start_row += shard.shape[0]
        return result

    def uses_large_weight(node: Node) -> bool:
        if node.op is Op.GATHER and node.axis == 0:
            return node.args[0] in large_weights
        return node in large_weights or (
            node.op is Op.MATMUL and node.args[1] in large_weights and len(node.args[1].shape) == 2
        )

    if large_weights:
        rewriter.replace_nodes(uses_large_weight, rewrite_node)


def nest_wide_concatenations(rewriter: Rewriter) -> None:
    """Nest a concatenation of many arrays, so that the search can split it at the binding count limit.

    concatenate([a, b, c, d, e])  ->  concatenate([concatenate([a, b, c]), concatenate([d, e])])
    """

    def nest_concatenation(node: Node, _original: Node) -> Node:
        operands = list(node.args)
        while len(operands) > 1:
            starts = range(0, len(operands), MAX_CONCAT_OPERANDS)
            operands = [
                builders.concatenate(operands[start : start + MAX_CONCAT_OPERANDS], node.axis) for start in starts
            ]
        return operands[0]

    rewriter.replace_nodes(
        lambda node: node.op is Op.CONCATENATE and len(node.args) > MAX_CONCAT_OPERANDS, nest_concatenation
    )
