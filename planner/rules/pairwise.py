"""Finds pairwise values: outer products of two arrays, under any element-wise op, that are then reduced.

Materializing one makes a plan's memory quadratic in its input, so the search does so only if no kernel can avoid it.
"""

from collections.abc import Collection, Sequence

from specs.ir.graph import Node
from specs.ir.op_definitions import ELEMENTWISE_OPS, VIEW_OPS
from specs.ir.opcodes import Op

MIN_PAIRWISE_ELEMENTS = 1 << 16  # smaller values need negligible memory
_INLINABLE_OPS = frozenset({*ELEMENTWISE_OPS, *VIEW_OPS, Op.CONCATENATE, Op.REDUCE})


def find_pairwise_values(nodes: Sequence[Node], roots: Collection[Node]) -> set[Node]:
    """Return the pairwise values among `nodes`, which must be in topological order."""
    source_sizes: dict[Node, int] = {}  # the size of the largest array that each node is computed from
    pairwise_nodes = set()
    for node in nodes:
        source_size = node.size
        if node.op in _INLINABLE_OPS:
            combine = sum if node.op is Op.CONCATENATE else max
            source_size = min(source_size, combine([source_sizes[arg] for arg in node.args]))
            if node.size >= MIN_PAIRWISE_ELEMENTS and node.size > 2 * source_size:
                pairwise_nodes.add(node)
        source_sizes[node] = source_size
    if pairwise_nodes:
        materialized_nodes = pairwise_nodes.intersection(roots)
        for node in reversed(nodes):
            if node.op not in _INLINABLE_OPS or (node in materialized_nodes and node.op is not Op.REDUCE):
                materialized_nodes.update(pairwise_nodes.intersection(node.args))
        pairwise_nodes -= materialized_nodes
    return pairwise_nodes
