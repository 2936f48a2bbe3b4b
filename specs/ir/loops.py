"""Loops that run on the device instead of being unrolled.

A loop's body is part of the graph like any other nodes, so rules rewrite it too. Loop scopes identify it: they are
integers that increase at each loop entry and exit. A variable has its loop's entry scope, a loop's results have its
exit scope, and any other node has the maximum scope of its operands. A node runs in each iteration if its scope lies
between the loop's entry and exit scopes, so loop-invariant nodes are computed once, before the loop.

The last variable of a *conditional* loop is a stop flag. An iteration that sets it leaves the other variables
unchanged, and so does every later one. An executor may therefore stop at any time after that, and must not stop before.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from specs.ir import builders
from specs.ir.attributes import LoopAttributes, LoopResultAttributes, LoopVariableAttributes
from specs.ir.graph import Node, create_node, sort_topologically
from specs.ir.opcodes import Op
from specs.support.errors import UserError

MAX_LOOP_TRIP_COUNT = 2**31 - 1


class LoopOperands(NamedTuple):
    variables: tuple[Node, ...]
    initial_values: tuple[Node, ...]
    next_values: tuple[Node, ...]


def create_loop_variables(initial_values: Sequence[Node], entry_scope: int) -> list[Node]:
    return [
        create_node(Op.LOOP_VARIABLE, (), value.shape, value.dtype, LoopVariableAttributes(entry_scope, index))
        for index, value in enumerate(initial_values)
    ]


def create_loop(operands: LoopOperands, attributes: LoopAttributes) -> Node:
    return create_node(
        Op.LOOP, (*operands.variables, *operands.initial_values, *operands.next_values), (), "i32", attributes
    )


def get_loop_operands(loop: Node) -> LoopOperands:
    variable_count = len(loop.args) // 3
    return LoopOperands(
        loop.args[:variable_count], loop.args[variable_count : 2 * variable_count], loop.args[2 * variable_count :]
    )


def create_loop_results(loop: Node) -> list[Node]:
    return [
        create_node(Op.LOOP_RESULT, (loop,), variable.shape, variable.dtype, LoopResultAttributes(index))
        for index, variable in enumerate(get_loop_operands(loop).variables)
    ]


def promote_to_common_type(x: Node, other: Node) -> Node:
    """Return `x` broadcast and cast to the common shape and dtype of `x` and `other`."""
    try:
        shape = builders.broadcast_shapes(x.shape, other.shape)
    except UserError:
        raise UserError(f"iterate: the block must preserve the shape, but maps {x.type} to {other.type}") from None
    return builders.broadcast(builders.cast(x, builders.promote_dtypes(x, other)), shape)


def compute_loop_scopes(nodes: Iterable[Node]) -> dict[Node, int]:
    """Return the loop scope of each of `nodes`, which must be in topological order."""
    scopes: dict[Node, int] = {}
    for node in nodes:
        if node.op is Op.LOOP:
            scopes[node] = node.get_attributes(LoopAttributes).exit_scope
        else:
            pinned_scope = node.attributes.loop_scope if isinstance(node.attributes, LoopVariableAttributes) else 0
            scopes[node] = max([pinned_scope, *[scopes[arg] for arg in node.args]])
    return scopes


@lru_cache(maxsize=64)
def find_captured_values(loop: Node) -> tuple[Node, ...]:
    """Return the values that are computed before `loop` and read by its body."""
    next_values, entry_scope = get_loop_operands(loop).next_values, loop.get_attributes(LoopAttributes).entry_scope
    scopes = compute_loop_scopes(sort_topologically(next_values))
    body = sort_topologically(next_values, lambda node: scopes[node] < entry_scope)
    operands = [*next_values, *(arg for node in body for arg in node.args)]
    return tuple(dict.fromkeys(node for node in operands if scopes[node] < entry_scope))


def get_node_dependencies(node: Node) -> tuple[Node, ...]:
    """Return the nodes that must be computed before `node`. A loop's body is not among them."""
    return (*get_loop_operands(node).initial_values, *find_captured_values(node)) if node.op is Op.LOOP else node.args
