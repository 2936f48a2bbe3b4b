"""Splits a graph into fusion nodes, the smallest units of the search.

A fusion node is a value that a plan may materialize, together with the expression that is always inlined into it:
views, and intermediate values that have no other consumer.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from planner.fusion.dependence import count_edge_partitions, count_work_items, preserves_index
from planner.layouts.quantization_formats import QUANT_FORMATS
from planner.layouts.storage import get_storage_format, is_matrix_gather
from specs.ir.attributes import KVCacheAttributes, LiteralAttributes
from specs.ir.graph import Attributes, DType, ElementwiseLoopAttributes, Node, Shape, find_users, sort_topologically
from specs.ir.op_definitions import ELEMENTWISE_OPS, MATERIALIZED_OPS, VIEW_OPS
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import get_check

_INLINABLE_OPS = frozenset({*ELEMENTWISE_OPS, Op.CONCATENATE, Op.GATHER})
# unroll factor of an elementwise loop, since driver compilers do not unroll the loops that naga emits
ELEMENTWISE_LOOP_UNROLL = 4
_MAX_INLINED_NODES = 24
_MAX_RECOMPUTED_NODES = 128  # half of a stage's inlining limit; the other half is for the consumer
_MAX_INLINED_SOURCES = 2  # so that a fusion node with three arguments fits in 8 bindings

# Instructions per element; the default is 1. A view's cost is its index arithmetic.
_INSTRUCTION_COUNTS = {
    Op.RESHAPE: 0,
    Op.LITERAL: 0,
    Op.COPY: 0,
    Op.BROADCAST: 1,
    Op.SLICE: 3,
    Op.TRANSPOSE: 3,
    Op.WINDOW: 3,
    Op.PAD: 4,
    Op.GATHER: 5,
    Op.CONCATENATE: 4,
    Op.QUANTIZE_ACTIVATIONS: 5,
    Op.KV_CACHE: 2,
    Op.RECENT: 4,
    Op.FLOOR_DIVIDE: 20,
    Op.REMAINDER: 20,
    Op.CHECK_RANGE: 5,
    Op.DIVIDE: 4,
    Op.SQRT: 4,
    Op.EXP: 4,
    Op.LOG: 4,
    Op.SIN: 20,
    Op.COS: 20,
    Op.TANH: 12,
    Op.ERF: 24,
    Op.ERFINV: 24,
    Op.POWER: 16,
    Op.ARCTAN2: 30,
    Op.LEFT_SHIFT: 2,
    Op.RIGHT_SHIFT: 2,
    Op.THREEFRY: 72,
}

AccessPath = tuple[tuple[Node, int], ...]


class ReadDependency(NamedTuple):
    source: Node  # another fusion node, or a materialized value
    partition_count: int  # see dependence.py
    path: AccessPath  # the edges that change the index; empty if the source is read at the consumer's index
    operand_index: int  # the argument of the fusion node's root through which the source is read
    memory_round_trips: int  # the length of the chain of dependent loads that reads the source


class StructuralKey(NamedTuple):
    """Equal for fusion nodes that differ only in their sources."""

    # Per member: its op, shape, dtype and attributes, and its operands as member indices or ~(source index).
    members: tuple[tuple[Op, Shape, DType, Attributes | str, tuple[int, ...]], ...]
    sources: tuple[tuple[Shape, DType, str], ...]  # with the storage format of each


@dataclass(frozen=True, eq=False)
class FusionNode:
    node: Node
    members: tuple[Node, ...]
    reads: tuple[ReadDependency, ...]
    instruction_count: int
    structural_key: StructuralKey

    @cached_property
    def has_checks(self) -> bool:
        body = (
            self.node.get_attributes(ElementwiseLoopAttributes).body.nodes
            if self.node.op is Op.ELEMENTWISE_LOOP
            else ()
        )
        return any(map(get_check, (*self.members, *body)))

    @property
    def iteration_count(self) -> int:
        """The number of loop iterations that compute one element."""
        if not isinstance(attributes := self.node.attributes, ElementwiseLoopAttributes):
            return 0
        return attributes.body.trip_count // ELEMENTWISE_LOOP_UNROLL + ELEMENTWISE_LOOP_UNROLL


def count_instructions(nodes: Iterable[Node]) -> int:
    """Return the instructions that compute one element of each of `nodes`."""
    return sum(_INSTRUCTION_COUNTS.get(node.op, 1) for node in nodes)


def build_fusion_nodes(
    roots: list[Node], cut_nodes: Collection[Node], oversized_nodes: Collection[Node]
) -> list[FusionNode]:
    """Return the fusion nodes in topological order. `roots` and `cut_nodes` are never inlined.

    Each consumer of one of `oversized_nodes` recomputes it, so that the consumers need not share a kernel.
    """
    nodes = sort_topologically(roots)
    users = find_users(nodes)
    boundary_nodes = {*roots, *cut_nodes}
    # the node count and the sources of each inlined expression
    inlined_expressions: dict[Node, tuple[int, frozenset[Node]]] = {}
    fusion_nodes = []
    for node in nodes:
        if node.op in MATERIALIZED_OPS:
            continue
        node_count, sources = 1, frozenset[Node]()
        for arg in set(node.args):
            arg_node_count, arg_sources = inlined_expressions.get(arg) or (0, frozenset([arg]))
            node_count, sources = node_count + arg_node_count, sources | arg_sources
        is_small = node_count <= _MAX_INLINED_NODES and len(sources) <= _MAX_INLINED_SOURCES
        is_recomputed = node in oversized_nodes and node.op is not Op.REDUCE and node_count <= _MAX_RECOMPUTED_NODES
        if node not in boundary_nodes and (
            is_recomputed or (is_small and _is_always_inlined(node, users, boundary_nodes))
        ):
            inlined_expressions[node] = node_count, sources
        else:
            fusion_nodes.append(_build_fusion_node(node, inlined_expressions))
    return fusion_nodes


def _is_always_inlined(node: Node, users: dict[Node, list[Node]], boundary_nodes: set[Node]) -> bool:
    """Return whether materializing `node` can never be faster than inlining it into its consumers."""
    if node.op in VIEW_OPS or not node.args or is_matrix_gather(node):
        return True
    if node.op not in _INLINABLE_OPS:
        return False
    size = node.size
    while len(users[node]) == 1:
        node = users[node][0]
        if node.op in (Op.REDUCE, Op.CONCATENATE):
            return True
        if node.size > size or node.op not in VIEW_OPS or node in boundary_nodes:
            return node.size <= size and node.op in ELEMENTWISE_OPS
    return False


def _build_fusion_node(root: Node, inlined_nodes: Collection[Node]) -> FusionNode:
    """Build the fusion node of `root`, whose members are the `inlined_nodes` that it reaches."""
    member_indices: dict[Node, int] = {}
    source_indices: dict[Node, int] = {}
    reads: dict[tuple[Node, AccessPath], ReadDependency] = {}
    member_keys = []
    visited: set[tuple[Node, AccessPath]] = set()

    def visit_node(
        node: Node, partition_count: int, path: AccessPath, operand_index: int | None, round_trips: int
    ) -> None:
        if (node, path) in visited:
            return
        visited.add((node, path))
        for arg_index, arg in enumerate(node.args):
            if preserves_index(node, arg_index):
                arg_partitions, arg_path = partition_count, path
            else:
                arg_partitions, arg_path = (
                    math.gcd(partition_count, count_edge_partitions(node, arg_index)),
                    (*path, (node, arg_index)),
                )
            arg_round_trips = round_trips + ((arg_index == 0 and node.op is Op.GATHER) or arg.op is Op.RECURRENT_STATE)
            root_operand_index = arg_index if operand_index is None else operand_index
            if arg in inlined_nodes:
                visit_node(arg, arg_partitions, arg_path, root_operand_index, arg_round_trips)
            else:
                source_indices.setdefault(arg, len(source_indices))
                reads[arg, arg_path] = ReadDependency(
                    arg, arg_partitions, arg_path, root_operand_index, arg_round_trips
                )
        if node not in member_indices:
            member_indices[node] = len(member_indices)
            arg_ids = tuple(
                [member_indices[arg] if arg in inlined_nodes else ~source_indices[arg] for arg in node.args]
            )
            member_keys.append((node.op, node.shape, node.dtype, _get_attribute_key(node.attributes), arg_ids))

    visit_node(root, count_work_items(root), (), None, 1)
    source_keys = [(source.shape, source.dtype, get_storage_format(source)) for source in source_indices]
    instruction_count = count_instructions(node for node, _ in visited)
    if root.op is Op.ELEMENTWISE_LOOP:
        body = root.get_attributes(ElementwiseLoopAttributes).body
        instruction_count += body.trip_count * (2 + count_instructions(body.nodes))
    # Reading one element of a quantized weight dequantizes its whole block.
    instruction_count += sum(
        quant_format.dequantize_cost + 20
        for source, _ in reads
        if (quant_format := QUANT_FORMATS.get(get_storage_format(source)))
    )
    key = StructuralKey(tuple(member_keys), tuple(source_keys))
    return FusionNode(root, tuple(member_indices), tuple(reads.values()), instruction_count, key)


def _get_attribute_key(attributes: Attributes) -> Attributes | str:
    """Return the part of `attributes` that affects a kernel. A literal's repr keeps 0.0 and -0.0 apart."""
    if type(attributes) is KVCacheAttributes:
        return attributes.format
    return repr(attributes.value) if type(attributes) is LiteralAttributes else attributes
