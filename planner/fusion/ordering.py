"""Orders fusion nodes linearly, such that the useful kernels are contiguous ranges.

Matmuls that share an input are adjacent. Their dependents follow by ascending dependence width: a kernel fuses as many
as its tiles cover, and leaves the rest to the next kernel. A value that depends on no matmul directly precedes its
first consumer.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from planner.fusion.nodes import FusionNode
from specs.ir.graph import Node
from specs.ir.op_definitions import TEMPLATE_OPS
from specs.ir.opcodes import Op


class _Position(NamedTuple):
    level: int  # of the last template op that the node depends on
    dependence_width: int  # elements of that template op per partition of the node; 0 for the template op itself
    partition_count: int


def order_fusion_nodes(fusion_nodes: list[FusionNode]) -> list[tuple[FusionNode, int | None]]:
    """Return `fusion_nodes` in schedule order, each with its level if it is a template op.

    Only template ops of the same level can share a kernel.
    """
    positions: dict[Node, _Position] = {}
    levels: dict[object, int] = {}
    for fusion_node in fusion_nodes:
        node = fusion_node.node
        reads = [read for read in fusion_node.reads if read.source in positions]
        if node.op in TEMPLATE_OPS:
            # Matmuls share a level only if their weights depend on the same values, such as expert indices.
            weight_sources = frozenset(read.source for read in reads if read.operand_index)
            key = (node.args[0], weight_sources) if node.op is Op.MATMUL else node
            positions[node] = _Position(levels.setdefault(key, len(levels)), 0, node.size)
        elif reads:
            candidates = []
            for read in reads:
                level, dependence_width, partition_count = positions[read.source]
                common_partitions = math.gcd(partition_count, read.partition_count)
                candidates.append(
                    _Position(level, max(1, dependence_width) * partition_count // common_partitions, common_partitions)
                )
            positions[node] = max(candidates)

    def get_sort_key(fusion_node: FusionNode) -> tuple[int, int, bool]:
        # Activation quantization comes last, so that a cut directly before it lets the matmul skip it.
        return (
            positions[fusion_node.node].level,
            positions[fusion_node.node].dependence_width,
            fusion_node.node.op is Op.QUANTIZE_ACTIVATIONS,
        )

    unpositioned_nodes = {
        fusion_node.node: fusion_node for fusion_node in fusion_nodes if fusion_node.node not in positions
    }
    original_indices = {fusion_node.node: index for index, fusion_node in enumerate(fusion_nodes)}
    ordered_nodes: list[FusionNode] = []
    for fusion_node in sorted(
        (fusion_node for fusion_node in fusion_nodes if fusion_node.node in positions), key=get_sort_key
    ):
        dependencies, pending_nodes = [], [fusion_node]
        while pending_nodes:
            sources = [
                unpositioned_nodes.pop(read.source)
                for read in pending_nodes.pop().reads
                if read.source in unpositioned_nodes
            ]
            dependencies += sources
            pending_nodes += sources
        ordered_nodes += [
            *sorted(
                dependencies,
                key=lambda dependency: (
                    dependency.node.op is Op.QUANTIZE_ACTIVATIONS,
                    original_indices[dependency.node],
                ),
            ),
            fusion_node,
        ]
    ordered_nodes += unpositioned_nodes.values()
    return [
        (fusion_node, positions[fusion_node.node].level if fusion_node.node.op in TEMPLATE_OPS else None)
        for fusion_node in ordered_nodes
    ]


def cluster_scalars(fusion_nodes: Iterable[FusionNode]) -> list[FusionNode]:
    """Move each scalar up to the previous one if its operands allow that, so that the two can share a kernel."""
    ordered_nodes: list[FusionNode] = []
    cluster_end = 0
    for fusion_node in fusion_nodes:
        if fusion_node.node.size > 1 or fusion_node.node.op in TEMPLATE_OPS:
            ordered_nodes.append(fusion_node)
            continue
        sources = {read.source for read in fusion_node.reads}
        if not cluster_end or any(other.node in sources for other in ordered_nodes[cluster_end:]):
            cluster_end = len(ordered_nodes)
        ordered_nodes.insert(cluster_end, fusion_node)
        cluster_end += 1
    return ordered_nodes
