"""Adds a run-time check to each index and each integer operation that interval analysis cannot prove safe."""

from collections.abc import Mapping

from specs.ir import builders, loops
from specs.ir.attributes import UNCHECKED, Check, LoopAttributes, ReductionAttributes, ReductionKind, ScatterAttributes
from specs.ir.graph import Graph, Node, create_node, sort_topologically, transform_graph
from specs.ir.interval_analysis import Interval, IntervalAnalysis
from specs.ir.op_definitions import ELEMENTWISE_OPS
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import OVERFLOW_MESSAGE, get_check, mask_check, require, require_indices, require_range
from specs.support.errors import SourceLocation

_INVALID_CAST = (
    "a value that is NaN or outside the range of i32 is converted to i32; replace it first, with where or clip"
)


def insert_checks(graph: Graph, known_intervals: Mapping[Node, Interval] | None = None) -> Graph:
    """Return `graph` with run-time checks inserted. `known_intervals` bounds the host-validated values."""
    nodes = [*graph.inputs.values(), *graph.state_updates, *graph.list_nodes()]
    inserter = _CheckInserter(IntervalAnalysis(nodes, known_intervals or {}))

    def add_checks(node: Node, original: Node) -> Node:
        debug_info = graph.debug_info.get(original)
        return inserter.add_checks(node, original, debug_info.location) if debug_info else node

    graph = transform_graph(graph, add_checks)
    for node in nodes:
        if isinstance(node.attributes, LoopAttributes) and node.attributes.is_conditional:
            graph = _mask_stopped_iterations(graph, node.attributes)
    return graph


def _mask_stopped_iterations(graph: Graph, attributes: LoopAttributes) -> Graph:
    """Suppress the checks of a conditional loop's body in the iterations whose results the loop discards."""
    nodes = graph.list_nodes()
    is_stopped = next(node for node in nodes if node.op is Op.LOOP and node.attributes == attributes).args[-1]
    scopes, condition_nodes = loops.compute_loop_scopes(nodes), set(sort_topologically([is_stopped]))

    def mask_operand(operand: Node, fill_value: bool) -> Node:
        return builders.elementwise(Op.WHERE, is_stopped, builders.literal(fill_value, operand.dtype), operand)

    def mask_body_check(node: Node, original: Node) -> Node:
        is_in_body = attributes.entry_scope <= scopes.get(original, 0) < attributes.exit_scope
        is_masked = is_in_body and get_check(node) and original not in condition_nodes
        return mask_check(node, mask_operand) if is_masked else node

    return transform_graph(graph, mask_body_check)


class _CheckInserter:
    def __init__(self, intervals: IntervalAnalysis) -> None:
        self._intervals = intervals
        self._slots: dict[tuple[str, SourceLocation], int] = {}

    def add_checks(self, node: Node, original: Node, location: SourceLocation) -> Node:
        """Return `node` with the checks that it needs. `original` is the same node in the analyzed graph."""
        if node.op is Op.CHECK_RANGE and self._is_within(
            original.args[0], *(arg.literal_value for arg in node.args[1:])
        ):
            return node.args[0]
        if get_check(node):
            return self._assign_check_slot(node, location)
        if node.op is Op.GATHER:
            table, indices = node.args
            length = table.shape[node.axis]
            if node.size and not self._is_within(original.args[1], -length, length - 1):
                return node.with_args((table, self._assign_check_slot(require_indices(indices, length), location)))
        elif node.op is Op.SCATTER:
            node = self._add_bin_check(node, original, location)
        if node.dtype == "u32" and _is_accumulation(node):  # NumPy wraps only element-wise arithmetic
            return self._assign_check_slot(_add_accumulation_check(node), location)
        if node.dtype != "i32" or node.attributes is UNCHECKED or not self._intervals.may_overflow(original):
            return node
        if node.op in ELEMENTWISE_OPS:
            return self._assign_check_slot(
                node.with_attributes(Check(_INVALID_CAST if node.op is Op.TO_I32 else OVERFLOW_MESSAGE.format("i32"))),
                location,
            )
        return self._assign_check_slot(_add_accumulation_check(node), location)

    def _add_bin_check(self, scatter: Node, original: Node, location: SourceLocation) -> Node:
        (indices, updates), bin_count = scatter.args, scatter.shape[0]
        counts_from_end = scatter.get_attributes(ScatterAttributes).wraps_negative_indices
        if self._is_within(original.args[0], -bin_count if counts_from_end else 0, bin_count - 1):
            return scatter
        if counts_from_end:
            checked_indices = require_indices(indices, bin_count)
        else:
            message = f"bincount got the value {{value}}, and minlength={bin_count} has bins for 0 to {bin_count - 1}"
            checked_indices = require_range(indices, 0, bin_count - 1, message)
        return scatter.with_args((self._assign_check_slot(checked_indices, location), updates))

    def _is_within(self, node: Node, low: float, high: float) -> bool:
        return Interval(low, high).contains(self._intervals.get_interval(node))

    def _assign_check_slot(self, node: Node, location: SourceLocation) -> Node:
        """Set the location and slot of `node`'s check. Equal checks share a slot, so repeated blocks share shaders."""
        message = node.get_attributes(Check).message
        slot = self._slots.setdefault((message, location), len(self._slots))
        return node.with_attributes(Check(message, location, slot))


def _is_accumulation(node: Node) -> bool:
    if isinstance(node.attributes, ReductionAttributes):
        return node.reduction_kind in (ReductionKind.SUM, ReductionKind.PRODUCT)
    return node.op is Op.SCATTER


def _add_accumulation_check(node: Node) -> Node:
    """Return the integer accumulation `node`, checked against its f32 estimate. Overflow is off by at least 2**32."""
    *indices, operand = node.args
    estimate = create_node(node.op, (*indices, builders.cast(operand, "f32")), node.shape, "f32", node.attributes)
    difference = builders.elementwise(Op.ABS, builders.elementwise(Op.SUBTRACT, estimate, node))
    return require(node, builders.elementwise(Op.LESS, difference, 2.0**31), OVERFLOW_MESSAGE.format(node.dtype))
