"""Lowers a graph's loops to repeated ranges of dispatches.

Each loop variable has two dedicated buffers. An iteration reads one and writes the other, and then they are swapped.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence

from planner.plan.physical_plan import DispatchLoop
from planner.rules.rewriter import Rewriter
from specs.ir import loops
from specs.ir.attributes import LoopAttributes, LoopVariableAttributes
from specs.ir.graph import Node, create_node
from specs.ir.opcodes import Op
from specs.support.errors import UserError

MAX_DISPATCH_COUNT = 10_000_000  # per run
CONDITIONAL_TRIP_COUNT = 2  # iterations that repeat as a unit; an even count restores the swapped buffers


def insert_loop_copies(rewriter: Rewriter) -> None:
    """Insert a copy of each loop variable's initial value before its loop, and of its next value inside it."""

    def create_copies(values: Sequence[Node], scope: int) -> tuple[Node, ...]:
        copies = [
            create_node(Op.COPY, (value,), value.shape, value.dtype, LoopVariableAttributes(scope, index))
            for index, value in enumerate(values)
        ]
        return tuple(map(rewriter.copy_debug_info, copies, values))

    def copy_loop_operands(node: Node, _original: Node) -> Node:
        variables, initial_values, next_values = loops.get_loop_operands(node)
        entry_scope = node.get_attributes(LoopAttributes).entry_scope
        return loops.create_loop(
            loops.LoopOperands(
                variables, create_copies(initial_values, entry_scope - 1), create_copies(next_values, entry_scope)
            ),
            node.get_attributes(LoopAttributes),
        )

    rewriter.replace_nodes(lambda node: node.op is Op.LOOP, copy_loop_operands)


class LoopInfo:
    """The loops of a graph that `insert_loop_copies` has rewritten."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._loops = sorted(
            (node for node in nodes if node.op is Op.LOOP), key=lambda node: node.get_attributes(LoopAttributes)
        )
        self._scopes = loops.compute_loop_scopes(nodes) if self._loops else {}
        loop_attributes = [node.get_attributes(LoopAttributes) for node in self._loops]
        self._scope_ranges = [(attributes.entry_scope, attributes.exit_scope) for attributes in loop_attributes]
        self._scope_boundaries = sorted(scope for scopes in self._scope_ranges for scope in scopes)
        self.copy_nodes: list[Node] = []
        # maps each value stored in a loop variable's buffer to that variable
        self.buffer_aliases: dict[object, Node] = {}
        for node in self._loops:
            variables, initial_values, next_values = loops.get_loop_operands(node)
            self.copy_nodes += [*initial_values, *next_values]
            for values in (initial_values, loops.create_loop_results(node)):
                self.buffer_aliases |= zip(values, variables, strict=True)

    def get_scope_index(self, node: Node) -> int:
        """Return the number of loop entries and exits before `node`. All nodes of a kernel share this index."""
        return bisect_right(self._scope_boundaries, self._scopes.get(node, 0))

    def find_dispatch_ranges(self, dispatch_nodes: Sequence[Node]) -> list[range]:
        """Return each loop's dispatch range, outer loops first. `dispatch_nodes` has one node per dispatch."""
        scope_indices = [self.get_scope_index(node) for node in dispatch_nodes]
        return [
            range(*(bisect_right(scope_indices, self._scope_boundaries.index(scope)) for scope in scopes))
            for scopes in self._scope_ranges
        ]

    def build_dispatch_loops(
        self, dispatch_ranges: Sequence[range], buffer_indices: Mapping[object, int]
    ) -> tuple[DispatchLoop, ...]:
        dispatch_loops = []
        for node, dispatch_range in zip(self._loops, dispatch_ranges, strict=True):
            variables, _, next_values = loops.get_loop_operands(node)
            swaps = tuple(
                (buffer_indices[variable], buffer_indices[next_value])
                for variable, next_value in zip(variables, next_values, strict=True)
            )
            _, _, trip_count, is_conditional = node.get_attributes(LoopAttributes)
            dispatch_loops.append(
                DispatchLoop(dispatch_range, CONDITIONAL_TRIP_COUNT, swaps, buffer_indices[variables[-1]])
                if is_conditional
                else DispatchLoop(dispatch_range, trip_count, swaps)
            )
        return tuple(dispatch_loops)


def check_dispatch_count(dispatch_count: int) -> None:
    if dispatch_count > MAX_DISPATCH_COUNT:
        raise UserError(
            f"{dispatch_count:,} dispatches per run exceed the limit of {MAX_DISPATCH_COUNT:,}; "
            "iterate fewer times, and feed each call's result to the next"
        )
