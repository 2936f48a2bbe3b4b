"""Rules that arrange a reduction's memory accesses."""

import math

from planner.rules.pairwise import find_pairwise_values
from planner.rules.rewriter import Rewriter
from specs.builtins.scatter import scatter_add
from specs.ir import builders, loops
from specs.ir.attributes import LoopAttributes, ReductionAttributes, ReductionKind
from specs.ir.builders import elementwise
from specs.ir.elementwise import COMBINERS
from specs.ir.graph import Node, create_node, strip_reshapes
from specs.ir.opcodes import Op
from specs.support.integers import ceil_div

MIN_SPLIT_COLUMN_ELEMENTS = 1 << 19  # strided reads of fewer elements take less time than another dispatch
MAX_STEP_LENGTH = 16  # one thread computes a reduction of up to this length; see fusion/tiling.py
HOISTED_TILE_SIZE = 1020  # in path items; see kernels/general/segments.py


def hoist_segment_search(rewriter: Rewriter) -> None:
    """Compute each tile's first segment before a loop, if only the data of a segmented reduction changes in it.

    segment_reduce(offsets, data)  ->  segment_reduce(offsets, cumsum(bincount(the tile of each segment's end)), data)
    """
    if not any(node.op is Op.SEGMENT_REDUCE for node in rewriter.nodes):
        return
    scopes = loops.compute_loop_scopes(rewriter.nodes)
    loop_scopes = [node.get_attributes(LoopAttributes) for node in rewriter.nodes if node.op is Op.LOOP]

    def has_invariant_offsets(node: Node) -> bool:
        return node.op is Op.SEGMENT_REDUCE and any(
            scopes[node.args[0]] < loop.entry_scope <= scopes[node] < loop.exit_scope for loop in loop_scopes
        )

    def add_first_segments(node: Node, _original: Node) -> Node:
        (offsets, data), segment_count = node.args, node.shape[-1]
        ends = builders.slice_axis(offsets, 0, range(1, segment_count + 1))
        positions = elementwise(Op.ADD, ends, builders.iota(segment_count))
        next_tiles = elementwise(Op.ADD, elementwise(Op.FLOOR_DIVIDE, positions, HOISTED_TILE_SIZE), 1)
        shape = (ceil_div(data.shape[-1] + segment_count, HOISTED_TILE_SIZE) + 1,)
        counts = scatter_add(next_tiles, builders.full(ends.shape, 1, "i32"), shape, from_end=False)
        first_segments = create_node(Op.SCAN, (counts,), shape, "i32", ReductionAttributes(ReductionKind.SUM))
        return node.with_args((offsets, first_segments, data))

    rewriter.replace_nodes(has_invariant_offsets, add_first_segments)


def split_column_reductions(rewriter: Rewriter) -> None:
    """Reduce an axis that is not the last in steps of a few values, so that adjacent threads read adjacent elements.

    sum(x, axis=0)  ->  sum(sum(x.reshape(16, -1, columns), axis=0), axis=0)
    """
    inner_sizes = {node: size for node in rewriter.nodes if (size := _get_column_count(node))}
    if not inner_sizes:
        return
    pairwise_nodes = find_pairwise_values(rewriter.nodes, rewriter.graph.roots)

    def is_splittable(node: Node) -> bool:
        """Return whether to split `node`. A pairwise operand is excluded, as its partial results may exceed memory."""
        return (
            node in inner_sizes
            and node.args[0] not in pairwise_nodes
            and node.args[0].size <= 2 * rewriter.limits.binding_bytes  # at least 8 values give each f32 result
        )

    def reduce_in_steps(node: Node, original: Node) -> Node:
        x, kind, length = strip_reshapes(node.args[0]).args[0], node.reduction_kind, node.args[0].shape[-1]
        inner_size = inner_sizes[original]
        outer_size, identity = node.size // inner_size, builders.get_reduction_identity(kind, x.dtype)
        while length > 1:
            is_last_step = x.size < MIN_SPLIT_COLUMN_ELEMENTS
            next_length = 1 if is_last_step else ceil_div(length, MAX_STEP_LENGTH)
            rows = builders.reshape(x, (outer_size, length * inner_size))
            rows = builders.split_into_blocks(rows, next_length * inner_size, identity)
            x, length = builders.reduce(kind, builders.transpose(rows, (0, 2, 1))), next_length
        return builders.reshape(x, node.shape)

    rewriter.replace_nodes(is_splittable, reduce_in_steps)


def _get_column_count(node: Node) -> int:
    """Return the size of the axes after those that `node` reduces, if it is a large reduction of columns; else 0."""
    if node.op is not Op.REDUCE or node.reduction_kind not in COMBINERS:
        return 0
    x, length = strip_reshapes(node.args[0]), node.args[0].shape[-1]
    if x.op is not Op.TRANSPOSE or x.size < MIN_SPLIT_COLUMN_ELEMENTS or length <= MAX_STEP_LENGTH:
        return 0
    axes, end = list(range(len(x.shape))), x.permutation[-1] + 1
    for start in range(end):
        is_moved_last = list(x.permutation) == axes[:start] + axes[end:] + axes[start:end]
        if is_moved_last and math.prod(x.args[0].shape[start:end]) == length:
            return math.prod(x.args[0].shape[end:])
    return 0
